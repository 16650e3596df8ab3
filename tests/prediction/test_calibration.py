from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sslkit.encoders.readout import Readout
from sslkit.evaluation.probes.fitting import PROBES, fit_probe, get_probe
from sslkit.files import write_files
from sslkit.prediction.calibration import Calibration
from sslkit.prediction.columns import build_prediction_columns, compute_outputs
from sslkit.prediction.head import fit_head
from sslkit.prediction.storage import read_head, serialise_head
from support import build_blobs

CPU = torch.device("cpu")
TASKS = ["classification", "multi-label", "regression"]


def measure_coverage(head, dataset, coverage):
    columns = build_prediction_columns(head, compute_outputs(head, dataset.matrix[dataset.rows], CPU), coverage)
    truth = dataset.targets.values
    if head.task == "classification":
        hits = [
            str(number) in members.split("|") for number, members in zip(truth.tolist(), columns["set"], strict=True)
        ]
    elif head.task == "multi-label":
        hits = [
            ("no", "yes")[int(label)] in members
            for name in head.names
            for label, members in zip(truth[:, int(name)].tolist(), columns[f"set {name}"], strict=True)
        ]
    else:
        lows, highs = (torch.tensor([columns[f"{end} {name}"] for name in head.names]).T for end in ("low", "high"))
        hits = ((lows <= truth) & (truth <= highs)).flatten().tolist()
    return sum(hits) / len(hits)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("probe", ["linear", "knn", "svm"])
def test_conformal_coverage_is_within_two_points_of_nominal(task, probe):
    dataset = build_blobs(9000, task)
    head = fit_head(get_probe(probe, task), dataset[torch.arange(3000)], Readout())
    for coverage in (0.8, 0.9, 0.95):
        assert measure_coverage(head, dataset[torch.arange(3000, 9000)], coverage) == pytest.approx(coverage, abs=0.02)


@given(st.integers(1, 60), st.floats(0.05, 0.99))
def test_the_bound_covers_a_new_error_of_any_rank_often_enough(count, coverage):
    errors = torch.arange(count + 1.0).double()[:, None]
    hits = 0
    for new in range(count + 1):
        others = errors[errors[:, 0] != new]
        calibration = Calibration.fit("regression", others, torch.zeros_like(others))
        hits += new <= calibration.compute_error_bound(coverage).item()
    assert coverage - 1e-6 <= hits / (count + 1) < coverage + 1 / (count + 1)


@pytest.mark.parametrize("task", TASKS[:2])
def test_calibration_undoes_overconfidence(task):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(5000, 4, generator=generator).double()
    if task == "classification":
        truth = logits.softmax(1).multinomial(1, generator=generator)[:, 0]
    else:
        truth = logits.sigmoid().bernoulli(generator=generator)
    distorted = 3 * logits + 1
    calibrated = Calibration.fit(task, distorted, truth).apply(distorted)
    error = calibrated - logits
    assert (error - error.mean(1, keepdim=True) * (task == "classification")).abs().mean() < 0.1


def test_one_percent_of_familiar_samples_are_novel_and_all_shifted_ones():
    dataset = build_blobs(9000)
    head = fit_head(PROBES["linear"], dataset[torch.arange(5000)], Readout())
    familiar = dataset.matrix[5000:]
    assert 0.003 < (head.novelty.compute_novelty(familiar) > 1).double().mean() < 0.02
    assert (head.novelty.compute_novelty(familiar + 4 * familiar.std(0)) > 1).all()


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("name", [*PROBES, "auto"])
def test_a_stored_head_ranks_as_its_probe_does(task, name, tmp_path):
    dataset = build_blobs(200, task)
    if task == "multi-label":
        dataset.targets.values[::3, 1] = torch.nan
    probe = get_probe(name, task)
    probe = replace(probe, strengths=probe.strengths[-2:][:1])
    write_files(tmp_path, serialise_head(fit_head(probe, dataset, Readout())))
    features = build_blobs(200, task).matrix * 1.1
    actual = read_head(tmp_path, CPU).predict(features)
    expected = fit_probe(probe, dataset).predict(features)
    if task == "classification":
        assert torch.equal(actual.argmax(1), expected.argmax(1))
    elif task == "multi-label":
        assert (actual.gather(0, expected.argsort(0)).diff(dim=0) > -1e-6).all()
    else:
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)
