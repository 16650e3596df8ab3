import shutil
import time

import pytest

import sslkit
from sslkit.training.run_directory import RunDirectory
from support import (
    VARIANTS,
    VIT_ONLY,
    assert_identical,
    build_tiny_settings,
    read_metrics,
    read_saved_tensors,
    snapshot_directory,
)

TIMINGS = ("seconds", "samples_per_second", "data_wait_share", "seconds_left")


def read_history(run):
    return [{name: value for name, value in row.items() if name not in TIMINGS} for row in read_metrics(run)]


@pytest.mark.parametrize(("name", "variant"), VARIANTS)
@pytest.mark.parametrize(
    ("backbone", "settings"),
    [
        ("resnet", {"epochs": 3, "optimizer__name": "muon", "resident": True}),
        ("vit", {"steps": 9, "optimizer__name": "lars", "resident": False, "runtime__workers": 0}),
        ("resnet", {"steps": 9, "optimizer__name": "adamw", "resident": False, "runtime__workers": 2}),
    ],
)
@pytest.mark.slow
def test_stopped_mid_epoch_a_run_ends_bit_identical(name, variant, backbone, settings, images, tmp_path, stop_after):
    settings = build_tiny_settings(
        name, "vit" if name in VIT_ONLY else backbone, runtime__log_every=3, **variant, **settings
    )
    uninterrupted = sslkit.pretrain(name, images, tmp_path / "straight", set=settings)
    stop_after |= {1, 5}
    for step in (1, 5):
        with pytest.raises(sslkit.Stopped, match=f"at step {step}"):
            sslkit.pretrain(name, images, tmp_path / "resumed", set=settings)
    resumed = sslkit.pretrain(name, images, tmp_path / "resumed", set=settings)
    assert_identical(read_saved_tensors(resumed), read_saved_tensors(uninterrupted))
    assert read_history(resumed) == read_history(uninterrupted)


def test_a_duration_counts_the_time_before_the_stop(images, tmp_path, stop_after, step_clock):
    stop_after.add(3)
    with pytest.raises(sslkit.Stopped):
        sslkit.pretrain("mae", images, tmp_path, set=build_tiny_settings("mae", duration=1, runtime__log_every=1))
    seconds = [row["seconds"] for row in read_metrics(sslkit.pretrain("mae", images, tmp_path))]
    assert seconds == sorted(seconds)
    assert seconds[-1] == pytest.approx(1, abs=0.11)


def test_the_jobs_clock_stops_a_run(images, tmp_path, monkeypatch):
    monkeypatch.setenv("SSLKIT_STOP_AT", str(time.time()))
    with pytest.raises(sslkit.Stopped, match="at step 1"):
        sslkit.pretrain("mae", images, tmp_path, set=build_tiny_settings("mae"))


@pytest.fixture
def stopped(images, tmp_path, stop_after):
    stop_after.add(5)
    with pytest.raises(sslkit.Stopped):
        settings = build_tiny_settings("simclr", steps=8, runtime__checkpoint_every=1e-6, runtime__log_every=1)
        sslkit.pretrain("simclr", images, tmp_path / "stopped", set=settings)
    return RunDirectory(tmp_path / "stopped")


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]],
    ids=["cut short", "empty", "one bit"],
)
def test_a_damaged_checkpoint_falls_back_and_says_so(damage, stopped, images, tmp_path, capsys):
    whole = sslkit.pretrain("simclr", images, shutil.copytree(stopped.path, tmp_path / "whole"))
    older, newest = stopped.checkpoints.list_paths()
    newest.write_bytes(damage(newest.read_bytes()))
    with stopped.metrics_path.open("a") as file:
        file.write('{"step": 6, "lo')
    sslkit.pretrain("simclr", images, stopped.path)
    out, error = capsys.readouterr()
    assert f"{newest.name} is damaged" in error and "Resuming at step 4" in out
    assert_identical(read_saved_tensors(stopped.path), read_saved_tensors(whole))
    assert read_history(stopped.path) == read_history(whole)
    assert not older.exists() and len(stopped.checkpoints.list_paths()) == 2


def test_with_every_checkpoint_damaged_nothing_starts_over(stopped, images):
    for path in stopped.checkpoints.list_paths():
        path.write_bytes(b"junk")
    before = snapshot_directory(stopped.path)
    with pytest.raises(sslkit.InputError, match="Every checkpoint"):
        sslkit.pretrain("simclr", images, stopped.path)
    assert snapshot_directory(stopped.path) == before
