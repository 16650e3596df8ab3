"""All that is reported of one probe's predictions, as JSON."""

from typing import Any

import torch
from torch import Tensor

from sslkit.data.labels.targets import Targets
from sslkit.evaluation.intervals import Estimate, estimate_metric
from sslkit.evaluation.metrics import (
    PRIMARY_METRICS,
    Predictions,
    compute_calibration_error,
    compute_metric,
    compute_metric_parts,
)
from sslkit.evaluation.splits import build_permutation

_MAX_PAIRS = 400  # of measured and predicted values, for a chart
_MAX_PAIRED_TARGETS = 4
Json = dict[str, Any]
_SECONDARY_METRICS = {
    "classification": ["balanced"],
    "regression": ["mae", "r2"],
    "segmentation": ["dice", "pixel_accuracy"],
}
_PER_TARGET_METRICS = {
    "classification": ["recall", "precision"],
    "multi-label": ["auroc"],
    "regression": ["rmse", "mae", "r2"],
    "segmentation": ["miou", "dice"],
}


def summarise_predictions(
    predictions: Predictions, primary: Estimate, groups: Tensor | None, group_names: list[str]
) -> Json:
    task = predictions.truth.task
    names = predictions.truth.names
    further = _SECONDARY_METRICS.get(task, []) + ["top5"] * (task == "classification" and len(names) > 10)
    estimates = {name: value for name in further if (value := estimate_metric(name, predictions, groups))}
    result: Json = {PRIMARY_METRICS[task]: primary.value, "interval": primary.interval}
    result |= {name: estimate.value for name, estimate in estimates.items()}
    result["intervals"] = {name: estimate.interval for name, estimate in estimates.items()}
    error = compute_calibration_error(predictions)
    if error is not None:
        result["calibration_error"] = error
    columns = {
        name.replace("miou", "iou"): compute_metric_parts(name, predictions) for name in _PER_TARGET_METRICS[task]
    }
    columns["images"] = _count_samples_per_target(predictions.truth).tolist()
    result["per_class"] = {name: {key: columns[key][index] for key in columns} for index, name in enumerate(names)}
    if task == "classification":
        pairs, counts = (predictions.truth.values * len(names) + predictions.predicted[:, 0]).unique(return_counts=True)
        result["confusion"] = torch.column_stack([pairs // len(names), pairs % len(names), counts]).tolist()
    if task == "regression":
        pairs = torch.stack([predictions.truth.values, predictions.predicted], dim=2)[
            build_permutation(len(predictions))
        ]
        result["pairs"] = {
            name: column[~column[:, 0].isnan()][:_MAX_PAIRS].tolist()
            for name, column in zip(names[:_MAX_PAIRED_TARGETS], pairs.unbind(1), strict=False)
        }
    if groups is not None:
        numbers, sizes = groups.unique(return_counts=True)
        members = zip(numbers.tolist(), groups.argsort(stable=True).split(sizes.tolist()), strict=True)
        result["by_group"] = {
            group_names[number]: {
                PRIMARY_METRICS[task]: compute_metric(PRIMARY_METRICS[task], predictions[rows]),
                "images": len(rows),
            }
            for number, rows in members
            if number < len(group_names)  # the others are single images without a group
        }
    return result


def _count_samples_per_target(truth: Targets) -> Tensor:
    if truth.task == "classification":
        return truth.values.bincount(minlength=len(truth.names))
    return (truth.values > 0 if truth.task == "segmentation" else ~truth.values.isnan()).sum(0)
