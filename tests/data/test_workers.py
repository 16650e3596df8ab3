"""Loader workers, started as the product starts them."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import closing, suppress
from itertools import count, islice

import numpy as np
import psutil
import pytest
import torch

import sslkit
from processes import (
    Launch,
    block_in_workers,
    collect_results,
    run_command,
    run_pretraining,
    sum_in_a_daemonic_process,
    wait_until,
)
from sslkit.data import workers
from sslkit.data.workers import map_in_workers
from support import assert_identical, build_tiny_settings, read_saved_tensors


@pytest.fixture(params=["processes", "threads"])
def worker_kind(request, monkeypatch):
    if request.param == "threads":
        monkeypatch.setattr(workers, "can_fork_workers", lambda: False)
    return request.param


def get_worker_identity(job):
    return os.getpid(), threading.get_ident()


def test_results_keep_their_order_and_jobs_are_read_lazily(worker_kind):
    jobs = count()
    with closing(map_in_workers(lambda job: job**2, jobs, 2, prefetch=3)) as squares:
        assert list(islice(squares, 20)) == [job**2 for job in range(20)]
    assert next(jobs) <= 20 + 2 * 3
    assert get_worker_identity(0) not in set(map_in_workers(get_worker_identity, range(4), 2))


def test_an_input_error_reaches_the_caller_unchanged(worker_kind):
    def fail(job):
        raise sslkit.InputError(f"job {job} failed")

    with pytest.raises(sslkit.InputError, match=r"^job 0 failed$"):
        list(map_in_workers(fail, range(3), 2))


def test_a_local_dataset_with_a_lambda_works(worker_kind, run, monkeypatch):
    class RandomImages(torch.utils.data.Dataset):
        transform = staticmethod(lambda pixels: pixels[::-1])

        def __len__(self):
            return 2100

        def __getitem__(self, index):
            return self.transform(np.random.default_rng(index).integers(255, size=(16, 16, 3), dtype=np.uint8))

    monkeypatch.setattr(workers, "count_usable_cores", lambda: 2)
    parallel = sslkit.embed(run, RandomImages()).features
    monkeypatch.setattr(workers, "count_usable_cores", lambda: 1)
    np.testing.assert_array_equal(parallel, sslkit.embed(run, RandomImages()).features)


@pytest.mark.parametrize("settings", [{}, {"data__tile": 16}])
def test_workers_train_the_same_weights_from_a_pack(worker_kind, settings, images, tmp_path):
    pack = sslkit.pack(images, tmp_path / "pack")
    runs = [
        sslkit.pretrain(
            "mae",
            pack,
            tmp_path / str(count),
            set=build_tiny_settings("mae", resident=False, runtime__workers=count, **settings),
        )
        for count in (0, 2)
    ]
    assert_identical(*map(read_saved_tensors, runs))


def test_a_daemonic_process_can_use_workers():
    assert collect_results(1, sum_in_a_daemonic_process) == [10]


def test_workers_share_their_parents_memory():
    array = np.ones(200_000_000, np.uint8)
    with closing(map_in_workers(lambda job: (os.getpid(), int(array.max())), count(), 1)) as replies:
        pid, maximum = next(replies)
        assert maximum == 1
        assert psutil.Process(pid).memory_full_info().uss < 50e6


@pytest.mark.slow
def test_a_script_without_a_main_guard_runs_once(images, tmp_path):
    settings = build_tiny_settings("mae", resident=False, runtime__workers=2)
    script = f"""
import sslkit
print("executed", flush=True)
sslkit.pretrain("mae", {str(images)!r}, "run", set={settings})
"""
    (tmp_path / "script.py").write_text(script)
    output = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert output.count("executed") == 1
    assert "Trained 4 steps" in output


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("is_training", [True, False])
def test_workers_exit_with_their_parent(number, is_training, images, tmp_path):
    line = run_pretraining(
        "mae", images, tmp_path, build_tiny_settings("mae", steps=10**6, resident=False, runtime__workers=2)
    )
    with Launch(1, run_command, line) if is_training else Launch(1, block_in_workers) as launch:
        parent = psutil.Process(launch.ranks[0].pid)
        wait_until(lambda: len(parent.children()) == 2 and (is_training or "started" in launch.read_output()))
        children = parent.children()
        parent.send_signal(number)
        launch.wait_for_statuses()
        wait_until(lambda: not any(map(is_running, children)))
