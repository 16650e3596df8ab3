import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as peer

from sslkit.data.labels.targets import Targets
from sslkit.evaluation import intervals
from sslkit.evaluation.intervals import compute_wilson_interval, estimate_difference, estimate_metric
from sslkit.evaluation.metrics import METRICS, Predictions, compute_calibration_error, compute_metric

CLASSES = list("abcdefg")


def sample_predictions(task, count, generator, signal_strength=2.0, groups=1):
    """Two predictors' outputs for the same samples, whose accuracy varies from one group of `groups` to the next."""
    signal_strengths = (
        signal_strength * (1 + (groups > 1) * 0.4 * generator.normal(size=count // groups)).repeat(groups)[:, None]
    )
    if task == "classification":
        truth = generator.choice(3, count, p=[0.6, 0.25, 0.15])
        signal = signal_strengths * np.eye(3)[truth]
    else:
        truth = (
            generator.normal(size=(count, 1)) if task == "regression" else 1.0 * (generator.random((count, 1)) < 0.3)
        )
        signal = truth if task == "regression" else signal_strengths * truth
    shared = generator.normal(size=signal.shape)
    targets = Targets(task, CLASSES[: signal.shape[1]], torch.tensor(truth))
    outputs = (signal + noise * (0.9 * shared + 0.4 * generator.normal(size=signal.shape)) for noise in (1, 1.2))
    return [Predictions.from_scores(targets, [torch.tensor(output)]) for output in outputs]


@pytest.mark.parametrize(
    ("task", "name", "oracle"),
    [
        ("classification", "top1", peer.accuracy_score),
        ("classification", "balanced", peer.balanced_accuracy_score),
        ("classification", "precision", lambda *both, **more: peer.precision_score(*both, average="macro", **more)),
        ("multi-label", "auroc", peer.roc_auc_score),
        ("regression", "rmse", peer.root_mean_squared_error),
        ("regression", "mae", peer.mean_absolute_error),
        ("regression", "r2", peer.r2_score),
    ],
)
def test_each_metric_matches_scikit_learn_with_weights_ties_and_missing_values(task, name, oracle):
    generator = np.random.default_rng(0)
    predictions = sample_predictions(task, 90, generator)[0]
    weights = generator.integers(0, 4, 90)
    known = slice(None)
    if task != "classification":
        predictions.predicted.round_()
        predictions.truth.values[:9] = torch.nan
        known = slice(9, None)
    expected = oracle(
        predictions.truth.values[known].ravel(), predictions.predicted[known, 0], sample_weight=weights[known]
    )
    assert METRICS[name](predictions, torch.tensor(weights).double()[:, None]).item() == pytest.approx(expected)


def test_pixel_metrics_match_scikit_learn():
    truth, predicted = np.random.default_rng(0).integers(0, 3, (2, 4, 50))
    counts = torch.tensor(
        np.array(
            [
                [np.bincount(labels, minlength=3) for labels in (t, g, t[t == g])]
                for t, g in zip(truth, predicted, strict=True)
            ]
        )
    ).double()
    by_image = Predictions(Targets("segmentation", CLASSES[:3], counts[:, 0]), counts[:, 1:])
    flat = (truth.ravel(), predicted.ravel())
    assert compute_metric("miou", by_image) == pytest.approx(peer.jaccard_score(*flat, average="macro"))
    assert compute_metric("dice", by_image) == pytest.approx(peer.f1_score(*flat, average="macro"))
    assert compute_metric("pixel_accuracy", by_image) == pytest.approx(peer.accuracy_score(*flat))


def test_auroc_ranks_only_within_a_fit():
    truth = Targets("multi-label", ["a"], torch.tensor([[0.0], [1.0]], dtype=torch.float64))
    parts = [Predictions.from_scores(truth, [torch.tensor([[0.0], [1.0]]) + shift]) for shift in (0, 5)]
    assert compute_metric("auroc", Predictions.concatenate(parts)) == 1


def test_calibration_error_by_hand():
    probabilities = torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7], [0.3, 0.7]])
    predictions = Predictions.from_scores(
        Targets("classification", CLASSES[:2], torch.tensor([0, 1, 1, 1])), [probabilities], True
    )
    assert compute_calibration_error(predictions) == pytest.approx((0.4 + 0.3) / 2)


@given(st.integers(1, 5000), st.floats(0, 1))
def test_the_interval_matches_scipy(total, accuracy):
    correct = round(accuracy * total)
    expected = stats.binomtest(correct, total).proportion_ci(method="wilson")
    assert compute_wilson_interval(correct / total, total) == pytest.approx(tuple(expected), abs=1e-6)


def measure_coverage(task, name, count, signal_strength, groups, repeats):
    """How often the intervals of a score and of a difference hold the value that a very large sample gives."""
    generator = np.random.default_rng(0)
    first, second = (
        compute_metric(name, prediction)
        for prediction in sample_predictions(task, 600_000, generator, signal_strength, groups)
    )
    units = torch.arange(count) // groups if groups > 1 else None
    covered = []
    for _ in range(repeats):
        one, other = (
            estimate_metric(name, prediction, units)
            for prediction in sample_predictions(task, count, generator, signal_strength, groups)
        )
        gap = estimate_difference(one, other)
        covered.append([one.low <= first <= one.high, gap.low <= first - second <= gap.high])
    return np.mean(covered, 0)


@pytest.mark.parametrize(
    ("task", "name", "count", "signal_strength", "groups"),
    [
        ("classification", "top1", 200, 2, 1),
        ("classification", "top1", 30, 3, 1),
        ("classification", "top1", 300, 2, 20),
        ("classification", "balanced", 100, 2, 1),
        ("multi-label", "auroc", 100, 1.5, 1),
        ("regression", "rmse", 60, 1, 1),
        ("regression", "r2", 60, 1, 1),
    ],
)
def test_the_intervals_cover_about_95_percent(task, name, count, signal_strength, groups, monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLE_COUNT", 100)
    score, gap = measure_coverage(
        task, name, count, signal_strength, groups, int(os.environ.get("SSLKIT_TEST_SIMULATIONS", 600))
    )
    print(f"{name} on {count} in groups of {groups}: {score:.1%}, and its differences {gap:.1%}")
    assert 0.91 <= score <= 0.985 and gap >= 0.91 and (gap <= 0.99 or count < 50)
