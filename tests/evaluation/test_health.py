import os
import shutil
import signal

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import KNeighborsClassifier
from torch.utils.data import TensorDataset

import sslkit
from sslkit.curation.duplicates import number_copies
from sslkit.data.opening import open_source
from sslkit.data.sources import DatasetSource
from sslkit.evaluation import monitors
from sslkit.evaluation.monitors import Validation
from sslkit.methods import Batch, Progress
from sslkit.methods.losses import prototypes_used, report_prototype_use
from sslkit.methods.simclr import SimCLR
from sslkit.training.collapse import compute_feature_health
from sslkit.training.run_directory import RunDirectory
from support import (
    METHODS,
    assert_identical,
    build_tiny_settings,
    get_newest_step,
    read_metrics,
    read_saved_tensors,
    write_stripes,
)


@given(st.integers(2, 12), st.floats(1e-3, 1e3))
def test_rank_and_spread_of_orthogonal_clusters(clusters, scale):
    measured = compute_feature_health(scale * torch.eye(16)[:clusters].repeat(5, 1))
    assert measured == pytest.approx({"feature_rank": clusters - 1, "feature_spread": (1 - 1 / clusters) ** 0.5})


@pytest.mark.parametrize(
    ("assignments", "expected"),
    [(torch.eye(8)[:5].repeat(3, 1), 5), (torch.eye(8)[:1].repeat(9, 1), 1), (torch.full((9, 8), 1 / 8), 1)],
)
def test_prototype_use_is_one_in_both_kinds_of_collapse(assignments, expected):
    batch = Batch(torch.arange(len(assignments)), {}, Progress(0, 1, 0))
    report_prototype_use(batch, assignments)
    assert prototypes_used(batch.reports) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.slow
def test_a_healthy_run_is_measured_from_step_0_and_detects_no_collapse(name, images, test_images, tmp_path):
    has_prototypes = name in ("swav", "deepcluster", "dino", "dinov2")
    steps = 240 if has_prototypes else 40  # prototypes are checked from step 200
    settings = build_tiny_settings(name, steps=steps, runtime__evaluations=4, runtime__checkpoint_every=0.2)
    rows = read_metrics(sslkit.pretrain(name, images, tmp_path, val=test_images, set=settings))
    for measure in ("val_knn", "feature_rank", "feature_spread"):
        assert {row["step"] for row in rows if measure in row} >= set(range(0, steps + 1, steps // 4))
    assert rows[-1]["gradient_norm"] > 0 and 0 < max(row.get("data_wait_share", 0) for row in rows) < 1
    assert ("prototypes_used" in rows[-1]) == has_prototypes


def test_validation_is_scikit_learns_knn_and_changes_no_weight(images, tmp_path):
    val = write_stripes(tmp_path / "val", per_class=60, seed=2)
    settings = build_tiny_settings("dino", "resnet")
    run = sslkit.pretrain("dino", images, tmp_path / "with", val=val, set=settings)
    assert_identical(
        read_saved_tensors(run), read_saved_tensors(sslkit.pretrain("dino", images, tmp_path / "no", set=settings))
    )

    features = sslkit.embed(run, val).features
    validation = Validation(
        open_source(val), number_copies=lambda source: number_copies([source], torch.device("cpu"))[0]
    )
    requested = validation.is_query.numpy()
    labels = np.repeat([0, 1], 60)
    peer = KNeighborsClassifier(20, metric="cosine", weights=lambda distances: np.exp((1 - distances) / 0.07))
    expected = peer.fit(features[~requested], labels[~requested]).score(features[requested], labels[requested])
    assert read_metrics(run)[-1]["val_knn"] == pytest.approx(expected)


@given(st.lists(st.integers(0, 5), min_size=8, max_size=60).filter(lambda labels: len(set(labels)) > 1))
def test_every_queried_class_has_a_reference(labels):
    validation = Validation(open_source(TensorDataset(torch.zeros(len(labels), 2, 2), torch.tensor(labels))))
    assert set(validation.labels[validation.is_query].tolist()) <= set(validation.labels[~validation.is_query].tolist())


def test_validation_is_capped(images, monkeypatch):
    monkeypatch.setattr(monitors, "MAX_VALIDATION_IMAGES", 10)
    assert len(Validation(open_source(images)).indices) == 10


def test_bad_validation_data_is_refused_before_anything_is_written(images, tmp_path):
    one_class = shutil.copytree(images / "down", tmp_path / "one/down").parent
    for val, message in ((images / "down", "has no label"), (one_class, "needs 2 classes")):
        with pytest.raises(sslkit.InputError, match=message):
            sslkit.pretrain("simclr", images, tmp_path / "run", val=val)
    assert not (tmp_path / "run").exists()


def test_a_stop_request_cuts_an_evaluation_short(images, tmp_path, monkeypatch):
    read = DatasetSource.read
    evaluated_indices = []

    def signal_and_read(source, index, min_size=None):
        if (tmp_path / "config.yaml").exists():
            evaluated_indices.append(index)
            os.kill(os.getpid(), signal.SIGUSR1)
        return read(source, index, min_size)

    monkeypatch.setattr(DatasetSource, "read", signal_and_read)
    val = TensorDataset(torch.rand(1500, 16, 16), torch.arange(1500) % 2)
    with pytest.raises(sslkit.Stopped, match="at step 1"):
        sslkit.pretrain("simclr", images, tmp_path, val=val, set=build_tiny_settings("simclr"))
    assert 0 < len(evaluated_indices) < len(val)
    assert not any("val_knn" in row for row in read_metrics(tmp_path))


class Attraction(SimCLR):
    """SimCLR without its negatives, which a constant solves."""

    def loss(self, outputs, batch):
        first, second = torch.nn.functional.normalize(outputs["features"], dim=2).unbind(1)
        return (first - second).norm(dim=1).mean()


@pytest.mark.parametrize(
    ("recipe", "settings", "sign"),
    [
        (f"{__name__}:Attraction", build_tiny_settings("simclr", optimizer__lr=0.3), "feature_"),
        (
            "dino",
            build_tiny_settings("dino", method__teacher_temperature=9, method__final_teacher_temperature=9),
            "same prototypes",
        ),
    ],
    ids=["constant features", "no sharpening"],
)
@pytest.mark.slow
def test_collapse_is_named_and_never_saved(recipe, settings, sign, images, tmp_path):
    settings = settings | {"steps": 260, "runtime.checkpoint_every": 0.05}
    with pytest.raises(sslkit.TrainingError, match=f"collapsed by step .*{sign}") as detector:
        sslkit.pretrain(recipe, images, tmp_path, set=settings)
    assert get_newest_step(RunDirectory(tmp_path)) < int(str(detector.value).split("step ")[1].split(":")[0])
    assert (
        read_metrics(sslkit.pretrain(recipe, images, tmp_path, set={"runtime.stop_on_collapse": False}))[-1]["step"]
        == 260
    )
