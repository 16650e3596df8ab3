"""Context prediction (Doersch et al., 2015): given two patches, say which of eight neighbours the second one is."""

from itertools import product
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from sslkit.methods import Backbone, Batch, Method, Outputs, View, Views, Workload
from sslkit.methods.heads import MLP
from sslkit.methods.losses import classification_loss, precise
from sslkit.methods.tiling import TilingSettings, encode_patches, fit_tiling_settings

DIRECTIONS = [(down, right) for down, right in product((-1, 0, 1), repeat=2) if down or right]


class ContextSettings(TilingSettings):
    hidden_widths: tuple[PositiveInt, ...] = (4096, 4096)


class ContextPrediction(Method):
    settings_type = ContextSettings
    settings: ContextSettings
    views: ClassVar = {"global": View(size=432 / 224, scale=(0.5, 1.0), flip=(0.0,))}  # 96 px patches, 48 px gaps
    view_counts: ClassVar = {"global": (1, None)}
    couples_samples = False
    is_static = True
    pairs: Tensor

    def __init__(self, settings: ContextSettings, backbone: Backbone, samples: int) -> None:
        super().__init__(settings, backbone, samples)
        self.couples_samples = settings.strangers
        self.head = MLP(2 * backbone.width, *settings.hidden_widths, len(DIRECTIONS) + settings.strangers)
        # Every patch is encoded once and asked about each of its neighbours.
        grid = settings.grid
        pairs = [
            (row * grid + column, (row + down) * grid + column + right, direction)
            for row, column in product(range(grid), repeat=2)
            for direction, (down, right) in enumerate(DIRECTIONS)
            if 0 <= row + down < grid and 0 <= column + right < grid
        ]
        self.register_buffer("pairs", torch.tensor(pairs), persistent=False)

    @classmethod
    def fit(cls, workload: Workload) -> dict[str, Any]:
        return fit_tiling_settings(workload)

    def encode(self, views: Views) -> Outputs:
        return {"features": encode_patches(self.backbone, views["global"], self.settings)}  # (N, V, patches, width)

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        first, second, answers = self.pairs.T
        features = outputs["features"]
        pairs = torch.cat([features[:, :, first], features[:, :, second]], dim=3)  # (N, V, pairs, 2 * width)
        if self.settings.strangers:  # each patch, beside the same one of the sample before, with a ninth answer
            pairs = torch.cat([pairs, torch.cat([features, features.roll(1, dims=0)], dim=3)], dim=2)
            answers = F.pad(answers, (0, features.shape[2]), value=len(DIRECTIONS))
        return classification_loss(precise(self.head(pairs)), answers, batch)
