"""Scores of predictions. Each takes (N, B) weights of the samples and gives B values, so that it can be resampled."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from sslkit.data.labels.targets import Targets, respect_bounds

CALIBRATION_BINS = 15


@dataclass(frozen=True)
class Predictions:
    """On the host. For segmentation, the truth is each image's pixels per class."""

    truth: Targets
    # Classes: the (N, 5) most likely, with -1 for those without a vote. Labels and quantities: (N, targets).
    # Segmentation: (N, 2, classes) counts of predicted and of correctly predicted pixels.
    predicted: Tensor
    confidence: Tensor | None = None  # the probability of the likeliest class, or of each label
    fits: Tensor | None = None  # the index of the fold whose model made each prediction

    @staticmethod
    def from_scores(truth: Targets, outputs: Iterable[Tensor], are_probabilities: bool = False) -> "Predictions":
        if truth.task != "classification":
            predicted = torch.cat([output.cpu().double() for output in outputs])
            predicted = respect_bounds(predicted, truth.values, truth.censoring)
            return Predictions(
                truth, predicted, predicted if are_probabilities and truth.task == "multi-label" else None
            )
        best = [output.topk(min(5, output.shape[1])) for output in outputs]
        scores, classes = (torch.cat(chunks).cpu() for chunks in zip(*best, strict=True))
        predicted = classes.where(scores > (0 if are_probabilities else -torch.inf), -1)
        return Predictions(truth, predicted, scores[:, 0].double() if are_probabilities else None)

    @staticmethod
    def concatenate(parts: list["Predictions"]) -> "Predictions":
        confidences = [part.confidence for part in parts if part.confidence is not None]
        return Predictions(
            replace(parts[0].truth, values=torch.cat([part.truth.values for part in parts]), censoring=None),
            torch.cat([part.predicted for part in parts]),
            torch.cat(confidences) if confidences else None,
            torch.cat([torch.full((len(part),), number) for number, part in enumerate(parts)]),
        )

    def __len__(self) -> int:
        return len(self.truth)

    def __getitem__(self, rows: Tensor) -> "Predictions":
        confidence = None if self.confidence is None else self.confidence[rows]
        fits = None if self.fits is None else self.fits[rows]
        return Predictions(self.truth[rows], self.predicted[rows], confidence, fits)


def _compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """(N, T) values with NaN for missing, to (T, B)."""
    return values.nan_to_num(0).T @ weights / ((~values.isnan()).T.double() @ weights)


def _sum_by_class(classes: Tensor, weights: Tensor, count: int) -> Tensor:
    return weights.new_zeros(count, weights.shape[1]).index_add_(0, classes, weights)


def _build_top_k_accuracy(count: int) -> Callable[[Predictions, Tensor], Tensor]:
    def compute(predictions: Predictions, weights: Tensor) -> Tensor:
        is_correct = (predictions.predicted[:, :count] == predictions.truth.values[:, None]).any(1, keepdim=True)
        return _compute_weighted_mean(is_correct.double(), weights)

    return compute


def compute_recall(predictions: Predictions, weights: Tensor) -> Tensor:
    classes = predictions.truth.values
    count = len(predictions.truth.names)
    is_correct = predictions.predicted[:, 0] == classes
    return _sum_by_class(classes[is_correct], weights[is_correct], count) / _sum_by_class(classes, weights, count)


def compute_precision(predictions: Predictions, weights: Tensor) -> Tensor:
    return compute_recall(
        Predictions(replace(predictions.truth, values=predictions.predicted[:, 0]), predictions.truth.values[:, None]),
        weights,
    )


def compute_auroc(predictions: Predictions, weights: Tensor) -> Tensor:
    """Only the scores of one fit are ranked against each other, since two fits may differ in scale."""
    fits = torch.zeros(len(predictions)) if predictions.fits is None else predictions.fits
    areas = []
    for truth, scores in zip(predictions.truth.values.T, predictions.predicted.T, strict=True):
        ordered = pairs = weights.new_zeros(weights.shape[1])
        for fit in fits.unique():
            rows = ((fits == fit) & ~truth.isnan()).nonzero()[:, 0]
            levels, ranks = scores[rows].unique(return_inverse=True)
            tallies = _sum_by_class(ranks + len(levels) * truth[rows].long(), weights[rows], 2 * len(levels))
            negatives = tallies[: len(levels)]
            positives = tallies[len(levels) :]
            ordered = ordered + (positives * (negatives.cumsum(0) - negatives / 2)).sum(0)
            pairs = pairs + positives.sum(0) * negatives.sum(0)
        areas.append(ordered / pairs)
    return torch.stack(areas)


def _compute_squared_error(predictions: Predictions, weights: Tensor) -> Tensor:
    return _compute_weighted_mean((predictions.predicted - predictions.truth.values) ** 2, weights)


def _compute_r2(predictions: Predictions, weights: Tensor) -> Tensor:
    centred = predictions.truth.values - predictions.truth.values.nanmean(0)
    power = _compute_weighted_mean(centred**2, weights)
    variance = power - _compute_weighted_mean(centred, weights) ** 2
    return 1 - _compute_squared_error(predictions, weights) / variance.where(variance > 1e-12 * power, torch.nan)


def _sum_pixel_counts(predictions: Predictions, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Per class, the count of correct pixels, and the sum of the true and the predicted counts."""
    return predictions.predicted[:, 1].T @ weights, (predictions.truth.values + predictions.predicted[:, 0]).T @ weights


def _compute_iou(predictions: Predictions, weights: Tensor) -> Tensor:
    intersection, total = _sum_pixel_counts(predictions, weights)
    return intersection / (total - intersection)


def _compute_dice(predictions: Predictions, weights: Tensor) -> Tensor:
    return 2 * torch.div(*_sum_pixel_counts(predictions, weights))


def _compute_pixel_accuracy(predictions: Predictions, weights: Tensor) -> Tensor:
    return 2 * torch.div(*(part.sum(0, keepdim=True) for part in _sum_pixel_counts(predictions, weights)))


@dataclass(frozen=True)
class Metric:
    title: str
    parts: Callable[[Predictions, Tensor], Tensor]  # (classes or targets, B), NaN where one is undefined
    scale: Literal["proportion", "error", "explained"] = "proportion"

    def __call__(self, predictions: Predictions, weights: Tensor) -> Tensor:
        return self.parts(predictions, weights).nanmean(0)


METRICS = {
    "top1": Metric("accuracy", _build_top_k_accuracy(1)),
    "top5": Metric("top-5 accuracy", _build_top_k_accuracy(5)),
    "balanced": Metric("balanced accuracy", compute_recall),
    "recall": Metric("recall", compute_recall),
    "precision": Metric("precision", compute_precision),
    "auroc": Metric("AUROC", compute_auroc),
    "rmse": Metric("RMSE", lambda predictions, weights: _compute_squared_error(predictions, weights).sqrt(), "error"),
    "mae": Metric(
        "MAE",
        lambda predictions, weights: _compute_weighted_mean(
            (predictions.predicted - predictions.truth.values).abs(), weights
        ),
        "error",
    ),
    "r2": Metric("R²", _compute_r2, "explained"),
    "miou": Metric("mIoU", _compute_iou),
    "dice": Metric("Dice", _compute_dice),
    "pixel_accuracy": Metric("pixel accuracy", _compute_pixel_accuracy),
}
PRIMARY_METRICS = {"classification": "top1", "multi-label": "auroc", "regression": "rmse", "segmentation": "miou"}


def compute_metric_parts(name: str, predictions: Predictions) -> list[float | None]:
    values = METRICS[name].parts(predictions, torch.ones(len(predictions), 1, dtype=torch.float64))[:, 0]
    return [None if value != value else value for value in values.tolist()]


def compute_metric(name: str, predictions: Predictions) -> float | None:
    defined = [value for value in compute_metric_parts(name, predictions) if value is not None]
    return sum(defined) / len(defined) if defined else None


def compute_calibration_error(predictions: Predictions) -> float | None:
    """The mean gap between confidence and outcome, in equal bins of confidence."""
    if predictions.confidence is None:
        return None
    truth = predictions.truth.values
    outcomes = (predictions.predicted[:, 0] == truth).double() if truth.ndim == 1 else truth
    known = ~outcomes.isnan()
    confidence = predictions.confidence[known]
    outcomes = outcomes[known]
    bins = (confidence * CALIBRATION_BINS).long().clamp(0, CALIBRATION_BINS - 1)
    return float(bins.bincount(confidence - outcomes).abs().sum() / len(bins))
