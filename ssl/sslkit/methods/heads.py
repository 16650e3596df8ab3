"""Layers that several methods put on top of a backbone."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class MLP(nn.Sequential):
    """Linear layers of the given widths, over the last axis. BatchNorm pools all the other axes."""

    def __init__(
        self,
        *widths: int,
        batch_norm: bool = False,
        last_batch_norm: bool = False,
        activation: type[nn.Module] = nn.ReLU,
    ) -> None:
        """`last_batch_norm` standardizes the outputs, without a gain or a bias."""
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(widths[:-1]):
            layers.append(nn.Linear(inputs, outputs, bias=not batch_norm))
            layers += [nn.BatchNorm1d(outputs), activation()] if batch_norm else [activation()]
        layers.append(nn.Linear(widths[-2], widths[-1], bias=not last_batch_norm))
        if last_batch_norm:
            layers.append(nn.BatchNorm1d(widths[-1], affine=False))
        super().__init__(*layers)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.flatten(0, -2)).unflatten(0, features.shape[:-1])


class Prototypes(nn.Module):
    """Unit vectors that embeddings are scored against."""

    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(F.normalize(torch.randn(count, width), dim=1))

    def forward(self, frozen: bool = False) -> Tensor:
        """Frozen, they get no gradient, and so no weight decay either."""
        return self.weight.detach() if frozen else self.weight
