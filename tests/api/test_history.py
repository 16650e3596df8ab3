"""Snapshots, extended runs, sweeps and TensorBoard."""

import csv
import shutil
from contextlib import suppress

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sslkit
from processes import run_pretraining, run_to_completion
from sslkit.training.run_directory import RunDirectory
from sslkit.training.snapshots import list_snapshot_steps
from support import (
    assert_identical,
    build_tiny_settings,
    read_metrics,
    read_saved_tensors,
    snapshot_directory,
)

CONSTANT_RATE = {
    "optimizer__warmup": 0,
    "optimizer__lr": 1e-3,
    "optimizer__final_lr": 1e-3,
    "optimizer__lr_scaling": "none",
    "resolution_ramp": 1,
}


def test_a_snapshot_is_the_encoder_of_its_step(images, tmp_path, stop_after):
    settings = build_tiny_settings("dino", steps=7, runtime__keep_every=3)
    stop_after.add(3)
    with pytest.raises(sslkit.Stopped):
        sslkit.pretrain("dino", images, tmp_path, set=settings)
    at_step_3 = sslkit.load_encoder(tmp_path).state_dict()
    shutil.copy(tmp_path / "snapshots/step-000000003.safetensors", tmp_path / "snapshots/step-000000009.safetensors")
    sslkit.pretrain("dino", images, tmp_path, set=settings)
    assert list_snapshot_steps(RunDirectory(tmp_path)) == [0, 3, 6, 7]
    assert_identical(sslkit.load_encoder(f"{tmp_path}@step=3").state_dict(), at_step_3)
    assert_identical(sslkit.load_encoder(f"{tmp_path}@step=7").state_dict(), sslkit.load_encoder(tmp_path).state_dict())
    assert sslkit.load_encoder(f"{tmp_path}@step=3@32px").spec.preprocessing.size == 32
    with pytest.raises(sslkit.InputError, match=r"nearest steps are \[0, 3, 6, 7\]"):
        sslkit.load_encoder(f"{tmp_path}@step=5")


def test_compare_and_the_report_plot_scores_against_steps(images, test_images, tmp_path):
    settings = build_tiny_settings("simclr", runtime__keep_every=2, runtime__report=True)
    run = sslkit.pretrain("simclr", images, tmp_path / "run", val=test_images, set=settings)
    assert "Snapshots: linear" in (run / "report.html").read_text()
    result = sslkit.compare(f"{run}@steps", train=images, test=test_images, out=tmp_path / "steps.html")
    assert [snapshot["step"] for snapshot in result["steps"].values()] == [0, 2, 4]
    alone = sslkit.probe(f"{run}@step=2", images, test_images, curve=False)
    assert result["data"][str(test_images)]["scores"][f"{run}@step=2"]["linear"] == alone["linear"]
    assert (tmp_path / "steps.html").read_text().count("<circle") == 3


def test_sharded_runs_keep_whole_snapshots(images, tmp_path):
    settings = build_tiny_settings("mae", "dinov3", runtime__keep_every=2, runtime__parallelism="fsdp")
    assert run_to_completion(2, run_pretraining("mae", images, tmp_path, settings))[0] == [0, 0]
    assert_identical(sslkit.load_encoder(f"{tmp_path}@step=4").state_dict(), sslkit.load_encoder(tmp_path).state_dict())


@pytest.mark.parametrize("method", ["simclr", "exemplar"])
def test_at_a_constant_rate_an_extended_run_equals_a_longer_one(method, images, tmp_path):
    settings = build_tiny_settings(method, "resnet", optimizer__name="adamw", **CONSTANT_RATE)
    short = sslkit.pretrain(method, images, tmp_path / "short", set=settings)
    before = snapshot_directory(short)
    extended = sslkit.pretrain(method, images, tmp_path / "extended", extend=short, steps=9)
    long = sslkit.pretrain(method, images, tmp_path / "long", set=settings | {"steps": 9})
    assert_identical(read_saved_tensors(extended), read_saved_tensors(long))
    assert [record["step"] for record in read_metrics(extended)] == [0, 1, 4, 9]
    assert snapshot_directory(short) == before


def test_an_extension_resumes_without_its_parent(molecules, molecule_run, tmp_path, stop_after):
    parent = shutil.copytree(molecule_run, tmp_path / "parent")
    whole = sslkit.pretrain("motif", molecules, tmp_path / "whole", extend=parent, epochs=1)
    stop_after.add(6)
    with pytest.raises(sslkit.Stopped):
        sslkit.pretrain("motif", molecules, tmp_path / "stopped", extend=parent, epochs=1)
    shutil.rmtree(parent)
    sslkit.pretrain("motif", molecules, tmp_path / "stopped", extend=parent, epochs=1)
    assert_identical(read_saved_tensors(tmp_path / "stopped"), read_saved_tensors(whole))


def test_an_extension_by_time_counts_the_parents_time(images, tmp_path, step_clock):
    parent = sslkit.pretrain("mae", images, tmp_path / "parent", set=build_tiny_settings("mae", duration=1))
    extended = sslkit.pretrain("mae", images, tmp_path / "extended", extend=parent, duration=3)
    assert read_metrics(extended)[-1]["step"] == pytest.approx(30, abs=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "new total length"), ({"steps": 4}, "give a larger one"), ({"steps": 9, "batch_size": 4}, "changes only")],
)
def test_an_extension_refuses_what_it_cannot_apply(options, message, run, images, tmp_path):
    with pytest.raises(sslkit.InputError, match=message):
        sslkit.pretrain("simclr", images, tmp_path / "new", extend=run, **options)
    assert not (tmp_path / "new").exists()


def test_a_sweep_resumes_survives_a_diverging_run_and_is_ranked(images, test_images, tmp_path, stop_after):
    settings = build_tiny_settings("simclr", optimizer__name="sgd", runtime__report=True)
    options = {"val": test_images, "sweep": ["optimizer.lr=1e30,1e-3,0.3"], "set": settings}
    stop_after.add(3)
    for _ in range(2):
        with suppress(sslkit.Stopped):
            sslkit.pretrain("simclr", images, tmp_path / "sweep", **options)
    rows = list(csv.DictReader((tmp_path / "sweep/ranking.csv").read_text("utf-8-sig").splitlines()))
    assert [row["status"] for row in rows] == ["finished", "finished", "failed"]
    scores = [read_metrics(tmp_path / "sweep" / row["run"])[-1]["val_knn"] for row in rows[:2]]
    assert [float(row["val_knn"]) for row in rows[:2]] == scores == sorted(scores, reverse=True)
    differences = (
        (tmp_path / "sweep/report.html").read_text().partition("Settings that differ")[2].partition("</table>")[0]
    )
    assert "optimizer.lr" in differences and differences.count("<tr>") == 2
    alone = sslkit.pretrain("simclr", images, tmp_path / "alone", set=settings | {"optimizer.lr": 1e-3})
    assert_identical(read_saved_tensors(tmp_path / "sweep/optimizer.lr=0.001"), read_saved_tensors(alone))
    with pytest.raises(sslkit.InputError, match="another --val"):
        sslkit.pretrain("simclr", images, tmp_path / "sweep", **options | {"val": images})


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        (["seed=1,1"], "each value once"),
        (["steps=1,2"], "both swept and set"),
        (["seed"], "a name and values"),
        (["seed=0,-1"], "Bad setting seed"),
        ({"seed": range(50), "optimizer.lr": range(1, 50)}, "limit of 1,000"),
    ],
)
def test_a_bad_sweep_trains_nothing(sweep, message, images, tmp_path):
    with pytest.raises(sslkit.InputError, match=message):
        sslkit.pretrain("simclr", images, tmp_path / "sweep", sweep=sweep, set=build_tiny_settings("simclr"))
    assert not (tmp_path / "sweep").exists()


def test_tensorboard_has_each_step_once_after_a_crash(images, tmp_path, stop_after):
    settings = build_tiny_settings("mae", steps=6, runtime__log_every=1)
    stop_after.add(2)
    with pytest.raises(sslkit.Stopped):
        sslkit.pretrain("mae", images, tmp_path, tensorboard=True, set=settings)
    sslkit.pretrain("mae", images, tmp_path, set=settings)
    RunDirectory(tmp_path).checkpoints.list_paths()[-1].unlink()  # as if it had been killed before that save
    sslkit.pretrain("mae", images, tmp_path, set=settings)
    events = EventAccumulator(str(tmp_path / "tensorboard"), purge_orphaned_data=False).Reload().Scalars("loss")
    assert [event.step for event in events] == list(range(7))
    assert [event.value for event in events] == pytest.approx([record["loss"] for record in read_metrics(tmp_path)])
