"""The linear probe's score with only a few of the labels."""

from statistics import fmean, stdev

import torch
from torch import Tensor

from sslkit.data.labels.targets import Targets
from sslkit.evaluation.metrics import PRIMARY_METRICS, compute_metric
from sslkit.evaluation.probes.feature_dataset import FeatureDataset
from sslkit.evaluation.probes.fitting import fit_probe, get_probe
from sslkit.evaluation.scores import Json
from sslkit.evaluation.splits import build_permutation, order_by_stratum

LABELS_PER_CLASS = (1, 5, 10, 100)
TOTAL_LABEL_COUNTS = (10, 30, 100, 1000)  # where there are no classes
REPEAT_COUNT = 5


def compute_label_curve(
    splits: list[tuple[FeatureDataset, FeatureDataset]], sizes: tuple[int, ...] = (), draws: int = REPEAT_COUNT
) -> list[Json]:
    """Repeats cycle through `splits`. So few labels cannot tune the regularization strength, so it is fixed."""
    targets = splits[0][0].targets
    points = []
    has_classes = targets.task == "classification"
    available = int(targets.values.unique(return_counts=True)[1].median()) if has_classes else len(targets)
    for size in sizes or (LABELS_PER_CLASS if has_classes else TOTAL_LABEL_COUNTS):
        values = []
        for draw in range(draws if size <= available else 0):
            train, test = splits[draw % len(splits)]
            fit = fit_probe(
                get_probe("linear", targets.task), train[_sample_rows(train.targets, size, draw)], tuned=False
            )
            values.append(compute_metric(PRIMARY_METRICS[targets.task], fit.evaluate(test)))
        scores = [value for value in values if value is not None]
        if len(scores) > 1:
            count = {"labels_per_class" if has_classes else "labels": size}
            points.append(count | {"mean": fmean(scores), "deviation": stdev(scores), "draws": scores})
    return points


def _sample_rows(targets: Targets, size: int, seed: int) -> Tensor:
    if targets.task != "classification":
        return build_permutation(len(targets), seed)[:size]
    order = order_by_stratum(targets.values, seed)
    classes = targets.values[order]
    return order[torch.arange(len(order)) - torch.searchsorted(classes, classes) < size]
