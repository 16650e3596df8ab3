"""Logistic regression and linear support vector machines.

The objective is the mean loss plus strength / 2 times the squared weights of the standardised features.
Its curvature is close to the features' covariance times the loss's own, so L-BFGS works along the axes of those two.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from sslkit.evaluation.probes.feature_dataset import (
    FeatureDataset,
    FeatureScaler,
    LinearModel,
    Link,
    ScoreFunction,
    compute_principal_axes,
)
from sslkit.evaluation.probes.lbfgs import minimise_lbfgs
from sslkit.evaluation.splits import build_permutation

# Relative tolerances by the maximum row count. A small problem is cheap to solve exactly.
_COARSE_TOLERANCE = 3e-4
_TOLERANCES = {5_000: 1e-7, 200_000: 1e-5, math.inf: _COARSE_TOLERANCE}
_ROWS_PER_AXIS = 16  # enough for the curvature, which only sets the speed
_MAX_CACHED_BYTES = 2**30  # more features than this are standardised anew on each pass, instead of being held twice
_SVR_EPSILON = 0.1  # the insensitive margin, in standard deviations of a regression's target


def _compute_scores(block: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """(targets, N). For a few targets, the product is fastest one way round and the softmax the other."""
    scores = F.linear(block, weight, bias).T
    return scores.contiguous() if len(scores) < 100 else scores


class Logistic:
    """Multinomial for classes. Each label has its own sigmoid."""

    def __init__(self, dataset: FeatureDataset) -> None:
        self.task = dataset.targets.task
        self.width = len(dataset.targets.names)
        like = dataset.matrix
        dataset = dataset[build_permutation(len(dataset))]  # so that the first rows are a random sample
        self.scaling = FeatureScaler.fit(dataset)
        sample = dataset[torch.arange(min(len(dataset), _ROWS_PER_AXIS * like.shape[1]))]
        self.axes, self.variances = compute_principal_axes(sample, self.scaling)
        self.dataset = dataset
        self.count = len(dataset)
        self._cache = list(self._iterate_standardised()) if len(dataset) * like[0].nbytes <= _MAX_CACHED_BYTES else None

    def _iterate_standardised(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Blocks of features, each with its (1, N) classes or (targets, N) values."""
        values = self.dataset.targets.values
        start = 0
        for block in self.dataset.iterate_chunks():
            truth = values[start : (start := start + len(block))].to(block.device)
            yield self.scaling(block), truth[None] if truth.ndim == 1 else truth.T.to(block)

    def compute_curvature(self, scores: Tensor, truth: Tensor) -> Tensor:
        """The loss's mean (targets, targets) second derivative."""
        if self.task != "classification":
            return (scores.sigmoid() * (-scores).sigmoid()).mean(1).diag()
        probabilities = scores.softmax(0).clamp_min(1e-12)
        return probabilities.mean(1).diag() - probabilities @ probabilities.T / scores.shape[1]

    def compute_loss(self, scores: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
        """The sum over (targets, N) scores, and its gradient."""
        if self.task != "classification":
            loss = F.binary_cross_entropy_with_logits(scores, truth, reduction="none").sum(dtype=torch.float64)
            return loss, scores.clamp_(-30, 30).sigmoid_().sub_(truth)
        log_probabilities = scores.log_softmax(0) if scores.is_contiguous() else scores.T.log_softmax(1).T
        loss = -log_probabilities.gather(0, truth).sum(dtype=torch.float64)
        errors = log_probabilities.clamp_min_(-30).exp_()  # denormals would slow the product that follows
        return loss, errors.scatter_add_(0, truth, scores.new_full(truth.shape, -1))

    def fit(self, strength: float, start: ScoreFunction | None = None, roughly: bool = False) -> LinearModel:
        weight = self.axes.new_zeros(self.width, len(self.axes))
        bias = self.axes.new_zeros(self.width)
        if isinstance(start, LinearModel):
            weight = start.weight.T @ self.axes @ self.axes.T
            bias = start.bias
        block, truth = next(self._iterate_standardised())
        penalty = self.axes.new_full((len(self.variances),), strength)
        curvatures, directions = torch.linalg.eigh(
            self.compute_curvature(_compute_scores(block, weight, bias), truth).double()
        )
        curvatures = curvatures.clamp_min(1e-4 / self.width + curvatures.mean() / 20).to(block)
        directions = directions.to(block)
        # The bias is one more axis, of variance 1 and without a penalty.
        scale = (curvatures[:, None] * F.pad(self.variances, (0, 1), value=1) + F.pad(penalty, (0, 1))).rsqrt()

        def to_parameters(point: Tensor) -> tuple[Tensor, Tensor]:
            change = directions @ (point.view_as(scale) * scale)
            return torch.addmm(weight, change[:, :-1], self.axes.T), bias + change[:, -1]

        def compute_objective(point: Tensor) -> tuple[float, Tensor]:
            weight, bias = to_parameters(point)
            total = weight.square().sum(dtype=torch.float64) * (strength / 2)
            weight_gradient = strength * weight
            bias_gradient = torch.zeros_like(bias)
            for block, truth in self._cache or self._iterate_standardised():
                loss, errors = self.compute_loss(_compute_scores(block, weight, bias), truth)
                total.add_(loss, alpha=1 / self.count)
                weight_gradient.addmm_(errors, block, alpha=1 / self.count)
                bias_gradient.add_(errors.sum(1), alpha=1 / self.count)
            return float(total), (
                directions.T @ torch.column_stack([weight_gradient @ self.axes, bias_gradient]) * scale
            ).flatten()

        tolerance = (
            _COARSE_TOLERANCE
            if roughly
            else next(fraction for maximum, fraction in _TOLERANCES.items() if self.count <= maximum)
        )
        found = to_parameters(minimise_lbfgs(compute_objective, scale.new_zeros(scale.numel()), tolerance))
        return LinearModel(self.scaling, found[0].T, found[1], self._get_link())

    def _get_link(self) -> Link:
        return "softmax" if self.task == "classification" else "sigmoid"


class SVM(Logistic):
    """The squared hinge, each class against the rest. For regression, the squared excess over a tube."""

    def compute_curvature(self, scores: Tensor, truth: Tensor) -> Tensor:
        return 2 * (self.compute_loss(scores, truth)[1] != 0).float().mean(1).diag()

    def compute_loss(self, scores: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
        if self.task == "regression":
            errors = F.softshrink(scores - truth, _SVR_EPSILON)
        else:
            if self.task == "classification":
                truth = torch.zeros_like(scores).scatter_(0, truth, 1)
            sign = 2 * truth - 1
            errors = scores.mul_(sign).sub_(1).clamp_max_(0).mul_(sign)
        return errors.square().sum(dtype=torch.float64), errors.mul_(2)

    def _get_link(self) -> Link:
        return "identity" if self.task == "regression" else "margin"
