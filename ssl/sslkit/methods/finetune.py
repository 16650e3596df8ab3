"""Supervised training of a backbone and a head, on classes, labels, quantities or masks."""

from typing import Any, ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from sslkit.data.labels.targets import respect_bounds
from sslkit.methods import Backbone, Batch, GraphView, Method, Outputs, Settings, View, Views, Workload
from sslkit.methods.heads import MLP
from sslkit.methods.losses import precise
from sslkit.methods.unet import UNet, get_map_shapes, segmentation_loss
from sslkit.randomness import Keys
from sslkit.views.crops import compute_cell_centres
from sslkit.views.view import ViewBatch

_UNET_WIDTH = 48


class FinetuneSettings(Settings):
    hidden_widths: tuple[PositiveInt, ...] = ()
    error: Literal["absolute", "squared"] = "absolute"  # of a quantity
    # The rest comes from the labels.
    task: Literal["classification", "multi-label", "regression", "segmentation"] = "classification"
    names: tuple[str, ...] = ()
    mean: tuple[float, ...] = ()
    spread: tuple[PositiveFloat, ...] = ()
    log: bool = False

    @model_validator(mode="after")
    def _check_settings_apply(self) -> Self:
        if self.task == "segmentation" and (self.hidden_widths or self.error != "absolute"):
            raise ValueError("hidden_widths and error do not apply to masks")
        return self


class Finetune(Method):
    settings_type = FinetuneSettings
    settings: FinetuneSettings
    views: ClassVar = {"global": View(scale=(0.5, 1.0))}
    graph_views: ClassVar = {"global": GraphView()}
    couples_samples = False
    is_static = True

    def __init__(self, settings: FinetuneSettings, backbone: Backbone, samples: int) -> None:
        super().__init__(settings, backbone, samples)
        self.couples_samples = settings.task == "segmentation"  # Dice is over the batch
        is_dense = settings.task == "segmentation"
        self.head = (
            self._build_unet() if is_dense else MLP(backbone.width, *settings.hidden_widths, len(settings.names))
        )

    @torch.no_grad()
    def _build_unet(self) -> UNet:
        backbone = self.backbone
        blank = torch.zeros(1, backbone.channels, backbone.image_size, backbone.image_size)
        maps = backbone.eval().extract_unet_maps(ViewBatch(blank, 1, Keys.at(0, 0, range(1))))
        backbone.train()
        return UNet(get_map_shapes(maps), backbone.image_size, len(self.settings.names), _UNET_WIDTH, False)

    @classmethod
    def fit(cls, workload: Workload) -> dict[str, Any]:
        return (
            {"batch_size": min(workload.batch_size, 32 if workload.samples < 5000 else 64)} if workload.is_short else {}
        )

    def encode(self, views: Views) -> Outputs:
        if self.settings.task == "segmentation":
            return {"logits": self.head(self.backbone.extract_unet_maps(views["global"]))}
        return {"features": self.backbone(views["global"])[:, 0]}

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        """Regression targets are standardised. Missing labels contribute no loss, nor do respected bounds."""
        labels = batch.targets["labels"]
        if self.settings.task == "segmentation":
            logits = outputs["logits"]
            return segmentation_loss(logits, crop_masks(labels, batch.geometry["global"][:, 0], 2 * logits.shape[2]))
        predicted = precise(self.head(outputs["features"]))
        if self.settings.task == "classification":
            return F.cross_entropy(predicted, labels)
        if labels.ndim == 3:  # the values, and their censoring
            labels, censoring = labels.to(predicted.dtype).unbind(2)
            predicted = respect_bounds(predicted, labels, censoring)
        error = F.l1_loss if self.settings.error == "absolute" else F.mse_loss
        measure = error if self.settings.task == "regression" else F.binary_cross_entropy_with_logits
        return (measure(predicted, labels.nan_to_num(0).to(predicted.dtype), reduction="none") * ~labels.isnan()).mean()


def crop_masks(masks: Tensor, geometry: Tensor, size: int) -> Tensor:
    """(N, size, size) classes, from whole samples' `masks`: cropped, flipped and turned as their views were."""
    grid = 2 * compute_cell_centres(geometry.float(), size) - 1
    return F.grid_sample(masks[:, None].float(), grid, "nearest", "border", align_corners=False)[:, 0].long()
