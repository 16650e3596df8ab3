"""Feature distillation: from a crop, predict a frozen teacher's pooled and patch features of the whole image.

The teacher sees each image once, before the first step. A crop's patch targets are sampled from its stored map, as in
ReLabel (Yun et al., 2021).
"""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from sslkit.methods import Backbone, Batch, Lesson, Method, Outputs, Settings, View, Views, Workload
from sslkit.methods.heads import MLP
from sslkit.methods.losses import precise
from sslkit.views.crops import compute_cell_centres


class DistillSettings(Settings):
    pooled_width: PositiveInt = 1024
    patch_width: PositiveInt = 128
    patch_grid: int = Field(4, ge=1, le=64)
    patch_weight: NonNegativeFloat = 1.0
    hidden_widths: tuple[PositiveInt, ...] = (2048,)


class Distill(Method):
    settings_type = DistillSettings
    settings: DistillSettings
    views: ClassVar = {"global": View(scale=(0.4, 1.0))}
    view_counts: ClassVar = {"global": (1, None)}
    couples_samples = False
    is_static = True

    def __init__(self, settings: DistillSettings, backbone: Backbone, samples: int) -> None:
        super().__init__(settings, backbone, samples)
        self.head = MLP(backbone.width, *settings.hidden_widths, settings.pooled_width, activation=nn.GELU)
        if settings.patch_weight:
            self.patch_head = nn.Linear(backbone.get_map_width(), settings.patch_width)

    @classmethod
    def lesson(cls, settings: DistillSettings) -> Lesson:
        return Lesson(settings.pooled_width, settings.patch_width, settings.patch_grid if settings.patch_weight else 0)

    @classmethod
    def fit(cls, workload: Workload) -> dict[str, Any]:
        if not workload.is_short:
            return {}
        method = {"pooled_width": 512, "patch_width": 64, "hidden_widths": [workload.head_width]}
        return {"method": method, "views": {"global": workload.crops(1, 0.6, 1)}}

    def encode(self, views: Views) -> Outputs:
        group = views["global"]
        if not self.settings.patch_weight:
            return {"pooled": self.backbone(group)}
        pooled, maps = self.backbone.with_map(group)
        cells = F.adaptive_avg_pool2d(maps, min(self.settings.patch_grid, maps.shape[2]))
        return {"pooled": group.by_sample(pooled), "cells": group.by_sample(cells.movedim(1, -1))}

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        """Mean squared errors. The targets are centred, with a mean square of 1."""
        predicted = precise(self.head(outputs["pooled"]))  # (N, V, pooled_width)
        loss = (predicted - batch.targets["pooled"][:, None]).square().mean()
        batch.report("pooled_loss", loss)
        if not self.settings.patch_weight:
            return loss
        predicted = precise(self.patch_head(outputs["cells"])).flatten(1, 2)  # (N, V * size, size, patch_width)
        with torch.no_grad():
            geometry = batch.geometry["global"].to(predicted.dtype)
            centres = compute_cell_centres(geometry, predicted.shape[2]).flatten(1, 2)
            maps = batch.targets["patches"].to(predicted.dtype)
            targets = F.grid_sample(maps, 2 * centres - 1, padding_mode="border", align_corners=False)
        return loss + self.settings.patch_weight * F.mse_loss(predicted, targets.movedim(1, -1))
