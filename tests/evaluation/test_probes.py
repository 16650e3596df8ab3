from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import linear_model, svm
from sklearn.kernel_ridge import KernelRidge
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.preprocessing import StandardScaler

from sslkit.data.labels.targets import Targets
from sslkit.evaluation.label_curve import compute_label_curve
from sslkit.evaluation.metrics import compute_metric
from sslkit.evaluation.probes import feature_dataset as examples_module
from sslkit.evaluation.probes import kernel_ridge
from sslkit.evaluation.probes.feature_dataset import FeatureDataset
from sslkit.evaluation.probes.fitting import PROBES, choose_strength, fit_probe, get_probe
from sslkit.evaluation.probes.knn import predict_knn
from sslkit.evaluation.splits import assign_folds, assign_stratified_folds
from support import build_blobs

STRENGTH = 0.003
EXACT = {"tol": 1e-10, "max_iter": 100_000}
VOTES = {"weights": lambda distance: np.exp((1 - distance) / 0.07), "metric": "cosine"}


def fit_column_with_sklearn(name, task, train, truth, test):
    """`truth` is a quantity or 0 and 1."""
    if name == "knn":
        return KNeighborsRegressor(min(20, len(train)), **VOTES).fit(train, truth).predict(test)
    train, test = map(StandardScaler().fit(train).transform, (train, test))
    ridge = len(train) * STRENGTH
    mean = truth.mean()
    unit = truth.std() if task == "regression" else 1
    if (name, task) == ("linear", "multi-label"):
        return linear_model.LogisticRegression(alpha=ridge, **EXACT).fit(train, truth).predict_proba(test)[:, 1]
    free_bias = {"C": 1 / ridge, "intercept_scaling": 100, "dual": False, **EXACT}
    if name == "svm" and task != "regression":
        return (svm.LinearSVC(**free_bias).fit(train, truth).decision_function(test) + 1) / 2
    peer = {
        "linear": linear_model.Ridge(ridge),
        "ridge": linear_model.Ridge(ridge),
        "lasso": linear_model.Lasso(STRENGTH, **EXACT),
        "elastic-net": linear_model.ElasticNet(STRENGTH, **EXACT),
        "svm": svm.LinearSVR(epsilon=0.1, loss="squared_epsilon_insensitive", **free_bias),
        "kernel-ridge": KernelRidge(ridge, kernel="rbf"),
    }[name]
    return peer.fit(train, (truth - mean) / unit).predict(test) * unit + mean


def fit_with_sklearn(name, train, test):
    features = train.matrix[train.rows].double().numpy()
    truth = train.targets.values.numpy()
    task = train.targets.task
    if (name, task) == ("linear", "classification"):
        scaler = StandardScaler().fit(features)
        peer = linear_model.LogisticRegression(alpha=len(train) * STRENGTH, **EXACT)
        return peer.fit(scaler.transform(features), truth).predict_proba(scaler.transform(test))
    columns = (np.eye(4)[truth] if truth.ndim == 1 else truth).T
    return np.column_stack(
        [
            fit_column_with_sklearn(name, task, features[column == column], column[column == column], test)
            for column in columns
        ]
    )


def predictions(name, train, test):
    return fit_probe(replace(get_probe(name, train.targets.task), strengths=(STRENGTH,)), train).predict(test).numpy()


@pytest.mark.parametrize("task", ["classification", "multi-label", "regression"])
@pytest.mark.parametrize("name", [name for name in PROBES if name not in ("forest", "extra-trees")])
def test_each_probe_matches_scikit_learn_at_any_scale_and_block_size(name, task, monkeypatch):
    dataset = build_blobs(700, task)
    if task != "classification":
        dataset.targets.values[::3, 1] = dataset.targets.values[::7, 2] = torch.nan
    train = dataset[torch.arange(600)]
    tolerance = 0.05 if task == "regression" else 5e-3
    expected = fit_with_sklearn(name, train, dataset.matrix[600:].double().numpy())
    assert np.abs(predictions(name, train, dataset.matrix[600:]) - expected).max() < tolerance

    monkeypatch.setitem(examples_module._VALUES_PER_CHUNK, "cpu", 1)
    monkeypatch.setattr("sslkit.evaluation.probes.linear._MAX_CACHED_BYTES", 0)
    monkeypatch.setattr(kernel_ridge, "CHOLESKY_ROWS", 100)
    monkeypatch.setattr(kernel_ridge, "_MAX_CACHED_VALUES", 256 * 600)
    changed = 1e4 * dataset.matrix if name == "knn" else (dataset.matrix + 20) * torch.logspace(-4, 4, 12)
    assert np.abs(predictions(name, replace(train, matrix=changed), changed[600:]) - expected).max() < tolerance


@pytest.mark.parametrize("name", ["linear", "ridge"])
def test_fewer_rows_than_features_some_of_them_constant(name):
    dataset = build_blobs(60, width=40)
    dataset.matrix[:, :2] = torch.tensor([0, 0.3])
    train = dataset[torch.arange(20)]
    test = dataset.matrix[20:]
    assert np.abs(predictions(name, train, test) - fit_with_sklearn(name, train, test.double().numpy())).max() < 0.01


def test_a_feature_that_was_rarely_active_in_training_does_not_dominate_a_prediction():
    dataset = build_blobs(40, "regression")
    dataset.matrix[:, 0] = torch.tensor([1e-4] + [0] * 9 + [1] * 30)
    predicted = fit_probe(PROBES["ridge"], dataset[torch.arange(10)], tuned=False).predict(dataset.matrix[10:])
    assert (predicted - dataset.targets.values[10:]).abs().max() < 200


def test_validation_picks_weak_regularisation_when_the_signal_is_faint():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(400) % 2
    nuisance = torch.randn(400, 1, generator=generator)
    features = torch.cat([nuisance, nuisance + 0.02 * labels[:, None], nuisance.square()], dim=1)
    dataset = FeatureDataset.from_matrix(features, Targets("classification", ["a", "b"], labels))
    assert choose_strength(PROBES["linear"], dataset)[0] <= 1e-4


def test_a_strength_tuned_on_a_part_is_scaled_to_the_whole():
    train = build_blobs(400)
    train.targets.values[train.targets.values == 3] = torch.tensor([3] + [0] * 99)
    fit = fit_probe(replace(PROBES["linear"], strengths=(0.12, 0.12), max_tuning_rows=10), train)
    assert fit.strengths[0] == pytest.approx(0.003, rel=0.35)
    exact = fit_probe(replace(PROBES["linear"], strengths=tuple(fit.strengths)), train)
    torch.testing.assert_close(fit.predict(train.matrix), exact.predict(train.matrix), atol=5e-3, rtol=0)


def test_knn_votes_as_scikit_learn_does():
    dataset = build_blobs(600)
    features = dataset.matrix
    labels = dataset.targets.values
    expected = KNeighborsClassifier(20, **VOTES).fit(features[:400], labels[:400]).predict(features[400:])
    assert predict_knn(features[:400], labels[:400], features[400:]).tolist() == expected.tolist()


@pytest.mark.parametrize("train_size", [4, 5, 12])
@pytest.mark.parametrize("name", PROBES)
def test_very_few_labels(name, train_size):
    dataset = build_blobs(100, separation=20)
    fit = fit_probe(PROBES[name], dataset[torch.arange(train_size)])
    assert compute_metric("top1", fit.evaluate(dataset[torch.arange(50, 100)])) == 1


@pytest.mark.parametrize("name", ["knn", "ridge"])
def test_a_class_that_did_not_train_is_not_among_the_likeliest(name):
    dataset = build_blobs(100)
    absent = dataset.targets.values == 1
    assert compute_metric("top5", fit_probe(PROBES[name], dataset[~absent]).evaluate(dataset[absent])) == 0


def test_the_label_curve_rises_and_stops_at_the_labels_that_there_are():
    dataset = build_blobs(400)
    curve = compute_label_curve([(dataset[torch.arange(200)], dataset[torch.arange(200, 400)])])
    assert [point["labels_per_class"] for point in curve] == [1, 5, 10]
    assert curve[0]["mean"] + 0.1 < curve[2]["mean"] and curve[0]["deviation"] > 0


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 20)), min_size=1, max_size=80))
def test_folds_keep_groups_whole_and_test_no_class_that_they_do_not_train(rows):
    labels, groups = torch.tensor(rows).T
    grouped = assign_folds(Targets("classification", [], labels), groups)
    for fold in range(5):
        assert not torch.isin(groups[grouped == fold], groups[(grouped != fold) & (grouped >= 0)]).any()
        for folds in (grouped, assign_stratified_folds(labels)):
            assert torch.isin(labels[folds == fold], labels[folds != fold]).all()
