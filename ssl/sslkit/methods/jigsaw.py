"""Jigsaw puzzles (Noroozi and Favaro, 2016): given an image's patches in a shuffled order, say which order it is."""

from math import factorial
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from sslkit.methods import Backbone, Batch, Method, Outputs, View, Views, Workload
from sslkit.methods.heads import MLP
from sslkit.methods.losses import classification_loss, precise
from sslkit.methods.tiling import TilingSettings, encode_patches, fit_tiling_settings

_CANDIDATES_PER_PERMUTATION = 20


class JigsawSettings(TilingSettings):
    patch_share: float = Field(64 / 75, gt=0, le=1)
    permutations: int = Field(1000, ge=2, le=10_000)
    puzzles: PositiveInt = 1  # per view; its patches are encoded once for all
    patch_width: PositiveInt = 512
    hidden_widths: tuple[PositiveInt, ...] = (4096,)


def build_distant_permutations(length: int, count: int) -> Tensor:
    """(count, length), or all that exist. Each is the drawn candidate that lies farthest from any before it."""
    count = min(count, factorial(length))
    shuffled = np.random.default_rng(0).random((_CANDIDATES_PER_PERMUTATION * max(count, 100), length)).argsort(1)
    candidates = np.unique(shuffled.astype(np.uint8), axis=0).T.copy()
    nearest = np.full(candidates.shape[1], length + 1, np.uint8)
    chosen = []
    for _ in range(count):
        chosen.append(candidates[:, nearest.argmax()])
        np.minimum(nearest, (candidates != chosen[-1][:, None]).sum(0, dtype=np.uint8), out=nearest)
    return torch.from_numpy(np.stack(chosen)).long()


class Jigsaw(Method):
    settings_type = JigsawSettings
    settings: JigsawSettings
    views: ClassVar = {"global": View(size=225 / 224, scale=(0.5, 1.0), flip=(0.0,))}  # 64 px patches in 75 px cells
    view_counts: ClassVar = {"global": (1, None)}
    couples_samples = False
    is_static = True
    orders: Tensor

    def __init__(self, settings: JigsawSettings, backbone: Backbone, samples: int) -> None:
        super().__init__(settings, backbone, samples)
        self.couples_samples = settings.strangers
        patches = settings.grid**2
        self.register_buffer("orders", build_distant_permutations(patches, settings.permutations))
        self.reduce = nn.Sequential(nn.Linear(backbone.width, settings.patch_width), nn.ReLU())
        answers = len(self.orders) + settings.strangers * patches
        self.head = MLP(patches * settings.patch_width, *settings.hidden_widths, answers)

    @classmethod
    def fit(cls, workload: Workload) -> dict[str, Any]:
        fitted = fit_tiling_settings(workload)
        if workload.is_short:
            fitted["method"] |= {"puzzles": 8, "patch_width": 128}
        return fitted

    def encode(self, views: Views) -> Outputs:
        group = views["global"]
        draws = group.by_sample(group.keys.fork("puzzles").uniform(self.settings.puzzles))
        return {
            "features": encode_patches(self.backbone, group, self.settings),  # (N, V, patches, width)
            "answers": (draws * len(self.orders)).long(),  # (N, V, puzzles)
        }

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        pieces = self.reduce(outputs["features"])[:, :, None]
        answers = outputs["answers"]
        orders = self.orders[answers][..., None]
        puzzles = pieces.take_along_dim(orders, dim=3)  # (N, V, puzzles, patches, patch_width)
        if self.settings.strangers:  # repeat each puzzle with one patch from the previous sample, and predict which
            patches = puzzles.shape[3]
            indices = (torch.arange(answers.shape[2], device=answers.device) + answers[..., :1]) % patches
            is_replaced = (indices[..., None] == torch.arange(patches, device=indices.device))[..., None]
            puzzles = torch.cat([puzzles, puzzles.roll(1, dims=0).where(is_replaced, puzzles)], dim=2)
            answers = torch.cat([answers, len(self.orders) + indices], dim=2)
        return classification_loss(precise(self.head(puzzles.flatten(3))), answers, batch)
