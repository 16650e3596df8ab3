"""Models from features to logits or quantities."""

from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from sslkit.data.labels.targets import Task
from sslkit.evaluation.probes.feature_dataset import LinearModel
from sslkit.evaluation.probes.fitting import FittedProbe

_PROBABILITY_FLOOR = 1e-3  # a class without a vote is not impossible


class FeatureModel(Protocol):
    def compute_logits(self, features: Tensor) -> Tensor:
        """(N, D) to (N, targets), in float64. For regression, these are the quantities."""


@dataclass(frozen=True)
class LayerStack:
    """Linear layers with ReLU between them."""

    weights: list[Tensor]  # (inputs, outputs) each
    biases: list[Tensor]
    feature_range: Tensor | None = None  # (2, D), to which features are clamped first

    def compute_logits(self, features: Tensor) -> Tensor:
        values = features.to(self.weights[0].dtype)
        if self.feature_range is not None:
            values = values.clamp(self.feature_range[0], self.feature_range[1])
        for index, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = torch.addmm(bias, values.relu() if index else values, weight)
        return values

    def scale_outputs(self, scale: Tensor | float, shift: Tensor | float) -> "LayerStack":
        weights = [*self.weights[:-1], self.weights[-1] * scale]
        return replace(self, weights=weights, biases=[*self.biases[:-1], self.biases[-1] * scale + shift])

    def to_float32(self) -> "LayerStack":
        """On the host, for an export."""
        bounds = None if self.feature_range is None else self.feature_range.float().cpu()
        weights = [weight.float().cpu() for weight in self.weights]
        return LayerStack(weights, [bias.float().cpu() for bias in self.biases], bounds)


@dataclass(frozen=True)
class ProbeModel:
    """A probe that is not one linear layer."""

    probe: FittedProbe
    task: Task

    def compute_logits(self, features: Tensor) -> Tensor:
        scores = self.probe.predict(features)
        if self.task == "regression" or not self.probe.has_probabilities:
            return scores
        logits = (scores + _PROBABILITY_FLOOR).log()
        return logits - (1 - scores + _PROBABILITY_FLOOR).log() if self.task == "multi-label" else logits


@dataclass(frozen=True)
class Ensemble:
    """Each member reads its own equal part of the features."""

    members: list[LayerStack]

    def compute_member_logits(self, features: Tensor) -> list[Tensor]:
        return [
            member.compute_logits(part)
            for member, part in zip(self.members, features.chunk(len(self.members), 1), strict=True)
        ]

    def compute_logits(self, features: Tensor) -> Tensor:
        return torch.stack(self.compute_member_logits(features)).mean(0)


def convert_probe(probe: FittedProbe, task: Task) -> LayerStack | ProbeModel:
    """A linear probe becomes one layer, with its standardisation folded in, which other libraries can load."""
    part = probe.parts[0]
    model = part.model
    if not isinstance(model, LinearModel) or len(part.columns) < probe.target_count:
        return ProbeModel(probe, task)
    mean = model.scaling.mean.double()
    inverse_std = model.scaling.inverse_std.double()
    weight = model.weight.double() * inverse_std[:, None]
    radius = (model.scaling.clip_limit / inverse_std).clamp_max(1e30)
    layer = LayerStack([weight], [model.bias.double() - mean @ weight], torch.stack([mean - radius, mean + radius]))
    return (layer.scale_outputs(0.5, 0.5) if model.link == "margin" else layer).scale_outputs(part.scale, part.shift)
