"""Fitted models from a backbone's feature maps to (N, classes, rows, columns) logits."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from sslkit.evaluation.probes.fitting import FittedProbe
from sslkit.methods.unet import UNet, resize_maps


class MaskDecoder(Protocol):
    @property
    def levels(self) -> list[int]:
        """The blocks or stages whose maps it takes."""

    def compute_logits(self, maps: list[Tensor]) -> Tensor: ...


def concatenate_maps(maps: list[Tensor]) -> Tensor:
    return torch.cat([resize_maps(feature_map, maps[0].shape[2:]) for feature_map in maps], dim=1)


@dataclass(frozen=True)
class LinearDecoder:
    levels: list[int]
    probe: FittedProbe

    def compute_logits(self, maps: list[Tensor]) -> Tensor:
        """Log-probabilities differ from logits by a constant per pixel, so either may be interpolated."""
        features = concatenate_maps(maps).movedim(1, 3)
        probabilities = self.probe.predict(features.flatten(0, 2))
        return probabilities.clamp_min(1e-38).log().float().unflatten(0, features.shape[:3]).movedim(3, 1)


@dataclass(frozen=True)
class UNetDecoder:
    levels: list[int]
    map_shapes: list[list[int]]
    input_size: int
    is_backbone_frozen: bool
    weights: dict[str, Tensor]

    @cached_property
    def _network(self) -> UNet:
        classes, width, *_ = self.weights["classify.weight"].shape
        with torch.device("meta"):
            network = UNet(self.map_shapes, self.input_size, classes, width, self.is_backbone_frozen)
        network.load_state_dict(self.weights, assign=True)
        return network.float().requires_grad_(False).eval()

    def compute_logits(self, maps: list[Tensor]) -> Tensor:
        return self._network(maps)
