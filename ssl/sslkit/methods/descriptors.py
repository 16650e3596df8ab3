"""Descriptor regression (CheMeleon; Burns et al., 2025): predict a molecule's computed descriptors from its graph."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from sslkit.methods import Batch, GraphBackbone, GraphMethod, GraphView, Outputs, Settings, Views, Workload
from sslkit.methods.heads import MLP
from sslkit.methods.losses import precise

DESCRIPTOR_COUNT = 237
BIT_COUNT = 1024


class DescriptorsSettings(Settings):
    hidden_widths: tuple[PositiveInt, ...] = ()
    bit_weight: NonNegativeFloat = 5.0  # of the Morgan bits' cross-entropy


class Descriptors(GraphMethod):
    settings_type = DescriptorsSettings
    settings: DescriptorsSettings
    graph_views: ClassVar = {"global": GraphView()}
    couples_samples = False

    def __init__(self, settings: DescriptorsSettings, backbone: GraphBackbone, samples: int) -> None:
        super().__init__(settings, backbone, samples)
        self.head = MLP(backbone.width, *settings.hidden_widths, DESCRIPTOR_COUNT)
        if settings.bit_weight:
            self.bit_head = nn.Linear(backbone.width, BIT_COUNT)
            nn.init.constant_(self.bit_head.bias, -3)  # about 1 bit in 20 is set

    @property
    def chemical_targets(self) -> list[str]:
        return ["descriptors", "bits"] if self.settings.bit_weight else ["descriptors"]

    @classmethod
    def fit(cls, workload: Workload) -> dict[str, Any]:
        return {"batch_size": max(workload.batch_size, 256)}  # at 128, Muon takes a third of a step on a CPU

    def encode(self, views: Views) -> Outputs:
        return {"features": self.backbone(views["global"])[:, 0]}

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        predicted = precise(self.head(outputs["features"]))
        loss = F.mse_loss(predicted, batch.targets["descriptors"].to(predicted.dtype))
        batch.report("descriptor_error", loss)
        if not self.settings.bit_weight:
            return loss
        packed = batch.targets["bits"]  # (N, BIT_COUNT / 8) bytes, the highest bit first
        bits = (packed[..., None] >> torch.arange(7, -1, -1, device=packed.device) & 1).flatten(1)
        logits = precise(self.bit_head(outputs["features"]))
        return loss + self.settings.bit_weight * F.binary_cross_entropy_with_logits(logits, bits.to(logits.dtype))
