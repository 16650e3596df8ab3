"""Motif prediction (GROVER; Rong et al., 2020): tell which functional groups a molecule has."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor

from sslkit.methods import Batch, GraphBackbone, GraphMethod, GraphView, Outputs, Settings, Views, Workload
from sslkit.methods.heads import MLP
from sslkit.methods.losses import precise

GROUPS = 85


class MotifSettings(Settings):
    at_least: tuple[PositiveInt, ...] = Field((1,), min_length=1)  # a label for each group and each of these counts
    hidden_widths: tuple[PositiveInt, ...] = ()


class Motif(GraphMethod):
    settings_type = MotifSettings
    settings: MotifSettings
    graph_views: ClassVar = {"global": GraphView()}
    couples_samples = False

    def __init__(self, settings: MotifSettings, backbone: GraphBackbone, samples: int) -> None:
        super().__init__(settings, backbone, samples)
        self.head = MLP(backbone.width, *settings.hidden_widths, GROUPS * len(settings.at_least))

    @property
    def chemical_targets(self) -> list[str]:
        return ["motifs"]

    @classmethod
    def fit(cls, workload: Workload) -> dict[str, Any]:
        # Spotting a group in a whole molecule is soon solved.
        return {"method": {"at_least": [1, 2, 3], "hidden_widths": [512]}, "views": {"global": {"mask_atoms": 0.15}}}

    def encode(self, views: Views) -> Outputs:
        return {"features": self.backbone(views["global"])[:, 0]}

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        logits = precise(self.head(outputs["features"]))
        labels = torch.cat([batch.targets["motifs"] >= count for count in self.settings.at_least], dim=1)
        return F.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype))
