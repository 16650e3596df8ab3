"""Calibrated probabilities, and split conformal sets and intervals, from held-out predictions."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from sslkit.data.labels.targets import Task

DEFAULT_COVERAGE = 0.9
_LOG_SLOPE_PRIOR_STD = 1.5  # keeps the slope finite where no held-out label is mispredicted
_OFFSET_PRIOR_STD = 5.0


@dataclass(frozen=True)
class Calibration:
    """Temperature scaling for classes, and Platt scaling for each label. Neither changes a ranking."""

    slope: Tensor  # (1,) or (targets,)
    offset: Tensor
    errors: Tensor  # (rows, 1 or targets) ascending nonconformity scores, then NaN for missing labels
    mean_spread: Tensor | None = None  # of an ensemble's quantities. Errors are then relative to `compute_error_scale`

    @staticmethod
    def fit(task: Task, logits: Tensor, truth: Tensor, spread: Tensor | None = None) -> "Calibration":
        """From held-out (N, targets) `logits` or quantities, and an ensemble's `spread` of them."""
        spread = spread.cpu() if spread is not None and task == "regression" else None
        logits = logits.double().cpu()
        slope, offset = torch.tensor([[1.0], [0.0]], dtype=torch.float64)
        if task == "multi-label":
            fits = [_fit_platt_scaling(*pair) for pair in zip(logits.T, truth.T, strict=True)]
            slope, offset = torch.tensor(fits, dtype=torch.float64).T
        elif task != "regression":
            slope = slope * _fit_inverse_temperature(logits, truth)
        calibration = Calibration(slope, offset, logits[:0], None if spread is None else spread.mean(0) + 1e-12)
        scale = calibration.compute_error_scale(spread)
        values = to_values(task, calibration.apply(logits))
        errors = 1 - values.gather(1, truth[:, None]) if truth.ndim == 1 else (values - truth).abs() / scale
        return replace(calibration, errors=errors.sort(0).values)

    def apply(self, logits: Tensor) -> Tensor:
        return logits * self.slope.to(logits) + self.offset.to(logits)

    def compute_error_scale(self, spread: Tensor | None) -> Tensor | float:
        """An interval widens where an ensemble's members disagree."""
        return 1.0 if spread is None or self.mean_spread is None else spread + self.mean_spread.to(spread)

    def compute_error_bound(self, coverage: float) -> Tensor:
        """(1 or targets,): a new sample's error is at most this, with probability `coverage`.

        It is infinite where there are too few held-out labels for that coverage.
        """
        errors = self.errors.cpu()
        counts = (~errors.isnan()).sum(0)
        ranks = ((counts + 1).double() * coverage - 1e-9).ceil().long()
        bounds = errors.gather(0, (ranks - 1).clamp(0, len(errors) - 1)[None])[0]
        return bounds.where(ranks <= counts, torch.inf)


def to_values(task: Task, logits: Tensor) -> Tensor:
    """Probabilities, or quantities as they are."""
    if task == "regression":
        return logits
    return logits.sigmoid() if task == "multi-label" else logits.softmax(1)


def _fit_inverse_temperature(logits: Tensor, classes: Tensor) -> float:
    from scipy.optimize import minimize_scalar

    is_possible = logits.gather(1, classes[:, None])[:, 0].isfinite()

    def compute_objective(log_slope: float) -> float:
        scaled = logits[is_possible] * torch.e**log_slope
        loss = F.cross_entropy(scaled, classes[is_possible], reduction="sum")
        return float(loss) + (log_slope / _LOG_SLOPE_PRIOR_STD) ** 2 / 2

    return float(torch.e ** minimize_scalar(compute_objective, bounds=(-8, 8), method="bounded").x)


def _fit_platt_scaling(logits: Tensor, labels: Tensor) -> tuple[float, float]:
    """A positive slope, and an offset."""
    from scipy.optimize import minimize

    is_known = ~labels.isnan()

    def compute_objective(parameters: list[float]) -> float:
        log_slope, offset = map(float, parameters)
        scaled = logits[is_known] * torch.e**log_slope + offset
        loss = F.binary_cross_entropy_with_logits(scaled, labels[is_known], reduction="sum")
        return float(loss) + ((log_slope / _LOG_SLOPE_PRIOR_STD) ** 2 + (offset / _OFFSET_PRIOR_STD) ** 2) / 2

    log_slope, offset = minimize(compute_objective, [0.0, 0.0], bounds=[(-8, 8), (-100, 100)]).x.tolist()
    return torch.e**log_slope, offset
