"""95% intervals from a bootstrap of the test images, or of whole groups of them.

The resamples give only the variance. Their percentiles would be too narrow on few images, and have no width at 100%.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

from sslkit.evaluation.metrics import METRICS, Predictions, compute_metric

RESAMPLE_COUNT = 500
_WEIGHTS_PER_CHUNK = 2**23
_Z_SCORE = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float
    resampled: Tensor  # the same draws for any predictions of the same images

    @property
    def interval(self) -> list[float]:
        return [self.low, self.high]


def compute_wilson_interval(fraction: float, trials: float, quantile: float = _Z_SCORE) -> tuple[float, float]:
    shrinkage = quantile**2 / trials
    margin = quantile * math.sqrt(fraction * (1 - fraction) / trials + shrinkage / trials / 4)
    low, high = ((fraction + shrinkage / 2 + sign * margin) / (1 + shrinkage) for sign in (-1, 1))
    return (low if fraction > 0 else 0.0), (high if fraction < 1 else 1.0)


def estimate_metric(name: str, predictions: Predictions, groups: Tensor | None = None) -> Estimate | None:
    """None where the metric is undefined. Fewer than two groups cannot be resampled, so their images are."""
    from scipy.special import stdtrit

    value = compute_metric(name, predictions)
    if value is None:
        return None
    units = torch.arange(len(predictions))
    is_grouped = groups is not None and len(groups.unique()) > 1
    if groups is not None and is_grouped:
        units = groups.unique(return_inverse=True)[1]
    count = int(units.max()) + 1
    scale = METRICS[name].scale
    resampled = _bootstrap_metric(name, predictions, units)
    quantile = float(stdtrit(max(1, count - 1), 0.975))
    finite = resampled[resampled.isfinite()]

    def compute_variance(values: Tensor) -> float:
        return float(values.var()) * count / max(1, count - 1) if len(values) > 1 else 0

    if scale != "proportion":  # an error is skewed, and its logarithm is not
        error, errors = (value, finite) if scale == "error" else (1 - value, 1 - finite)
        factor = math.exp(quantile * math.sqrt(compute_variance(errors[errors > 0].log())))
        bounds = (error / factor, error * factor)
        return Estimate(value, *(bounds if scale == "error" else (1 - bounds[1], 1 - bounds[0])), resampled)
    if name in ("top1", "top5") and not is_grouped:  # the variance is known exactly
        return Estimate(value, *compute_wilson_interval(value, count), resampled)
    # Wilson's interval, for as many independent trials as would have this variance (Korn and Graubard, 1998).
    minimum, maximum = _count_trials(name, predictions)
    spread = compute_variance(finite)
    trials = value * (1 - value) / spread if spread > 1e-20 else min(count, minimum)
    return Estimate(value, *compute_wilson_interval(value, max(1, min(trials, maximum)), quantile), resampled)


def _count_trials(name: str, predictions: Predictions) -> tuple[float, float]:
    """The effective number of trials for a score without variance, and the maximum for any score."""
    truth = predictions.truth.values
    if name == "auroc":
        scarcer = torch.minimum((truth == 0).sum(0), (truth == 1).sum(0))
        return float(scarcer.sum()), math.inf
    if name == "balanced":  # as if every class had the same recall
        sizes = truth.unique(return_counts=True)[1]
        trials = float(len(sizes) ** 2 / (1 / sizes).sum())
        return trials, trials
    return len(truth), len(truth) if truth.ndim == 1 else math.inf


def _bootstrap_metric(name: str, predictions: Predictions, units: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    count = int(units.max()) + 1
    values = []
    for part in torch.arange(RESAMPLE_COUNT).split(max(1, _WEIGHTS_PER_CHUNK // len(units))):
        draws = torch.randint(count, (len(part), count), generator=generator)
        weights = torch.zeros(draws.shape).scatter_add_(1, draws, torch.ones(1).expand(draws.shape))
        values.append(METRICS[name](predictions, weights.T[units].double()))
    return torch.cat(values)


def estimate_difference(first: Estimate, second: Estimate) -> Estimate:
    """`first - second` on the same images: both intervals, joined by their correlation (Zou and Donner, 2008)."""
    both = torch.stack([first.resampled, second.resampled])
    both = both[:, both.isfinite().all(0)]
    correlation = float(both.corrcoef()[0, 1].nan_to_num(0)) if both.shape[1] > 1 else 0

    def combine_margins(one: float, other: float) -> float:
        return math.sqrt(max(0, one**2 + other**2 - 2 * correlation * one * other))

    difference = first.value - second.value
    below = combine_margins(first.value - first.low, second.high - second.value)
    above = combine_margins(first.high - first.value, second.value - second.low)
    return Estimate(difference, difference - below, difference + above, first.resampled - second.resampled)
