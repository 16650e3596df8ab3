import os
import random
import signal
import subprocess
import sys
import time

import pytest

from fault_injection import RECIPE
from processes import Launch, run_command, run_pretraining, run_to_completion, wait_until
from sslkit.outcomes import read_outcomes
from sslkit.training.run_directory import RunDirectory
from support import assert_identical, build_tiny_settings, get_newest_step, read_metrics, read_saved_tensors

KILLS = int(os.environ.get("SSLKIT_TEST_KILLS", 6))
SETTINGS = build_tiny_settings("simclr", "resnet", steps=8, runtime__checkpoint_every=1e-6, runtime__log_every=1)


def assert_same_run(actual, expected):
    assert_identical(read_saved_tensors(actual), read_saved_tensors(expected))
    assert [(row["step"], row["loss"]) for row in read_metrics(actual)] == [
        (row["step"], row["loss"]) for row in read_metrics(expected)
    ]


@pytest.fixture(scope="module")
def uninterrupted(images, tmp_path_factory):
    out = tmp_path_factory.mktemp("straight")
    assert run_to_completion(2, run_pretraining(RECIPE, images, out, SETTINGS))[0] == [0, 0]
    return out


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["ddp", pytest.param("fsdp", marks=pytest.mark.extended)])
def test_kills_at_random_moments_lose_only_unsaved_steps(mode, images, tmp_path):
    """Every other kill waits for a save to be under way. The wide head makes that last."""
    settings = SETTINGS | {"steps": 8 * KILLS, "method.hidden_widths": [512, 512], "runtime.parallelism": mode}
    run = RunDirectory(tmp_path / "killed")
    generator = random.Random(0)
    saved = 0
    torn = 0
    line = run_pretraining(RECIPE, images, run.path, settings)
    for kill in range(KILLS):
        with Launch(2, run_command, line) as launch:
            if kill % 2:
                wait_until(lambda saved=saved: get_newest_step(run) > saved)
                wait_until(lambda: any(run.checkpoints.directory.glob(".*")), delay=0)
                time.sleep(generator.uniform(0, 0.002))
            else:
                wait_until(lambda: "images; 2 x cpu" in launch.read_output())
                time.sleep(generator.uniform(0, 0.25))
            committed = get_newest_step(run)
        torn += any(run.checkpoints.directory.glob(".*")) and kill % 2
        assert not saved or f"Resuming at step {saved}:" in launch.output
        checkpoint = run.checkpoints.read_newest()
        saved = checkpoint.state["step"] if checkpoint else 0
        assert saved == get_newest_step(run) >= committed
    assert (
        run_to_completion(2, line)[0]
        == run_to_completion(2, run_pretraining(RECIPE, images, tmp_path / "straight", settings))[0]
        == [0, 0]
    )
    assert_same_run(run.path, tmp_path / "straight")
    names = {path.name.partition(".")[0] for path in run.checkpoints.directory.iterdir()}
    assert sorted(names) == [path.stem for path in run.checkpoints.list_paths()]
    print(f"{KILLS} kills, at least {torn} of them during a save")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1"])
@pytest.mark.slow
def test_a_signal_to_one_rank_and_its_workers_saves_all_ranks(name, images, tmp_path):
    line = run_pretraining(
        RECIPE, images, tmp_path, build_tiny_settings("simclr", steps=8, resident=False, runtime__workers=2)
    )
    statuses, output = run_to_completion(2, line, INJECTED_FAULT=f"{name} 5 1")
    assert statuses == [75, 75] and "Traceback" not in output
    assert output.count("Stopped and saved at step 5. Run the same command again") == 1
    assert get_newest_step(RunDirectory(tmp_path)) == 5


def test_an_outage_on_one_rank_saves_all_ranks(images, tmp_path):
    line = run_pretraining(RECIPE, images, tmp_path, build_tiny_settings("simclr", steps=8, resident=False))
    statuses, output = run_to_completion(2, line, INJECTED_FAULT="outage 5 1")
    assert statuses == [75, 75] and "Traceback" not in output and "skipping" not in output
    assert output.count("Input/output error. Stopped and saved at step 5") == 1
    assert get_newest_step(RunDirectory(tmp_path)) == 5


@pytest.mark.slow
def test_a_time_limit_signal_during_start_up_still_ends_in_a_save(images, tmp_path):
    arguments = [
        sys.executable,
        "-u",
        "-X",
        "importtime",
        "-m",
        "sslkit",
        *run_pretraining("mae", images, tmp_path, build_tiny_settings("mae")),
    ]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "torch" in line)
        process.send_signal(signal.SIGUSR1)
        assert "Stopped and saved at step 1" in process.stderr.read()
    assert process.returncode == 75


@pytest.mark.slow
def test_a_second_ctrl_c_quits_a_hung_step(images, tmp_path):
    with Launch(
        1, run_command, run_pretraining(RECIPE, images, tmp_path, SETTINGS), INJECTED_FAULT="hang 3 0"
    ) as launch:
        wait_until(lambda: get_newest_step(RunDirectory(tmp_path)) == 2)
        time.sleep(0.5)
        wait_until(lambda: launch.signal(signal.SIGINT) or "Ctrl-C again" in launch.read_output(), delay=0.1)
        time.sleep(2.2)
        launch.signal(signal.SIGINT)
        assert launch.wait_for_statuses() == [130]


@pytest.mark.parametrize(
    ("fault", "message", "outcomes"),
    [
        ("freeze 5 1", "Rank 1 is frozen", {"fault"}),
        ("freeze 5 0", "Rank 0 is frozen", {"fault"}),
        ("hang 5 1", "is stuck in hang (fault_injection.py", {"fault"}),
        ("hang 5 0", "is stuck in hang (fault_injection.py", {"fault"}),
        ("kill 5 1", "Another process of this command has ended", {"peer lost"}),
        ("cuda 5 1", "error on rank 1: A device or the network failed", {"fault", "peer lost"}),
        ("memory 5 0", "lower runtime.micro_batch", {"failed", "peer lost"}),
        ("nan 5 1", "not finite at step 5", {"failed"}),
        ("full 5 0", "Earlier checkpoints are intact", {"failed"}),
    ],
)
@pytest.mark.slow
def test_a_fault_is_named_and_loses_only_its_step(fault, message, outcomes, uninterrupted, images, tmp_path):
    line = run_pretraining(RECIPE, images, tmp_path / "run", SETTINGS)
    with_short_timeout = ["--set", "runtime.stall_timeout=2"] if fault.startswith(("freeze", "hang")) else []
    reported = tmp_path / "outcomes"
    reported.mkdir()
    with Launch(2, run_command, line + with_short_timeout, INJECTED_FAULT=fault, SSLKIT_OUTCOMES=reported) as launch:
        failed_rank = launch.ranks[int(fault[-1])]
        observer = launch.ranks[1 - int(fault[-1])]
        wait_until(lambda: observer.exitcode is not None and ("freeze" in fault or failed_rank.exitcode is not None))
    assert observer.exitcode == 1
    assert launch.output.count(message) == 1 and "Traceback" not in launch.output
    assert read_outcomes(reported) == outcomes

    statuses, output = run_to_completion(2, [*line, "--set", "runtime.stall_timeout=600"])
    assert statuses == [0, 0] and "Resuming at step 4" in output
    assert_same_run(tmp_path / "run", uninterrupted)
