"""Ridge, lasso and elastic net on standardised features. Classes are fitted as their 0/1 indicators."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sslkit.evaluation.probes.feature_dataset import (
    FeatureDataset,
    FeatureScaler,
    LinearModel,
    ScoreFunction,
    compute_covariance,
    compute_principal_axes,
)

_MAX_ITERATIONS = 10_000
_TOLERANCE = 1e-5  # of the optimality condition, in the units of the strength


def _compute_moments(scaling: FeatureScaler, dataset: FeatureDataset) -> tuple[Tensor, Tensor]:
    """The covariance of the standardised features with the targets, and the targets' mean."""
    products = sums = torch.tensor(0.0)
    for block, expected in dataset.iterate_with_targets():
        products = products + scaling(block).T @ expected
        sums = sums + expected.sum(0)
    return products / len(dataset), sums / len(dataset)


class Ridge:
    """Half the mean squared error, plus strength / 2 times the squared weights."""

    def __init__(self, dataset: FeatureDataset) -> None:
        self.scaling = FeatureScaler.fit(dataset)
        self.axes, self.variances = compute_principal_axes(dataset, self.scaling)
        self.cross, self.mean = _compute_moments(self.scaling, dataset)

    def fit(self, strength: float, start: ScoreFunction | None = None, roughly: bool = False) -> LinearModel:
        weight = self.axes @ (self.axes.T @ self.cross / (self.variances[:, None] + strength))
        return LinearModel(self.scaling, weight, self.mean)


class Lasso:
    """Half the mean squared error, plus strength times the absolute weights.

    Accelerated proximal gradients on the covariance take all targets at once, and coordinate descent each alone.
    """

    l1_ratio = 1.0  # the rest of the strength is the L2 penalty

    def __init__(self, dataset: FeatureDataset) -> None:
        self.scaling = FeatureScaler.fit(dataset)
        self.cross, self.mean = _compute_moments(self.scaling, dataset)
        matrix = compute_covariance(map(self.scaling, dataset.iterate_chunks()), len(dataset))
        self.lipschitz_constant = float(torch.linalg.eigvalsh(matrix)[-1])
        self.covariance = matrix

    def fit(self, strength: float, start: ScoreFunction | None = None, roughly: bool = False) -> LinearModel:
        l1 = strength * self.l1_ratio
        l2 = strength * (1 - self.l1_ratio)
        cross = self.cross.double()
        step = 1 / max(self.lipschitz_constant + l2, 1e-12)
        weight = lookahead = start.weight.double() if isinstance(start, LinearModel) else torch.zeros_like(cross)
        age = torch.zeros_like(cross[0])
        for iteration in range(_MAX_ITERATIONS):
            gradient = torch.addmm(cross, self.covariance, lookahead, beta=-1).add_(lookahead, alpha=l2)
            before = weight
            weight = F.softshrink(lookahead - step * gradient, step * l1)
            correction = weight - lookahead
            movement = weight - before
            if iteration % 10 == 0 and correction.abs().max() < step * (l1 / 30 if roughly else _TOLERANCE):
                break
            age = (age + 1) * ((correction * movement).sum(0) >= 0)  # restart the momentum where it overshot
            lookahead = weight + age / (age + 3) * movement
        return LinearModel(self.scaling, weight.to(self.mean.dtype), self.mean)


class ElasticNet(Lasso):
    l1_ratio = 0.5
