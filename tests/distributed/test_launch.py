import os
import subprocess
import sys

import psutil
import pytest

import sslkit
from processes import (
    Launch,
    connect_with_a_stalled_rank,
    find_free_port,
    run_pretraining,
    run_to_completion,
    wait_until,
)
from sslkit.distributed import launch
from sslkit.distributed.runtime_errors import translate_runtime_errors
from support import build_tiny_settings, read_metrics

ACCELERATE = [sys.executable, "-m", "accelerate.commands.accelerate_cli", "launch", "--num_processes", "2"]


def run_launcher(launcher, images, out):
    line = [*launcher, "-m", "sslkit", *run_pretraining("simclr", images, out, build_tiny_settings("simclr"))]
    return subprocess.run(line, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("name", ["torchrun", pytest.param("accelerate", marks=pytest.mark.extended)])
@pytest.mark.slow
def test_a_launcher_starts_one_run_on_two_processes(name, images, tmp_path):
    launcher = {
        "torchrun": [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-port"],
        "accelerate": [*ACCELERATE, "--multi_gpu", "--main_process_port"],
    }[name]
    result = run_launcher([*launcher, str(find_free_port())], images, tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("2 x cpu") == 1
    assert [row["step"] for row in read_metrics(tmp_path)] == [0, 1, 4]


@pytest.mark.extended
def test_the_one_process_that_accelerate_starts_in_place_of_two_is_refused(images, tmp_path):
    result = run_launcher([*ACCELERATE, "--cpu"], images, tmp_path / "run")
    assert result.returncode and "asked for 2 processes, but started one" in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("environment", "status", "message"),
    [
        ({"WORLD_SIZE": 2, "SSLKIT_JOIN_SECONDS": 1}, 1, "did not join up"),
        ({"WORLD_SIZE": 2, "MASTER_ADDR": ""}, 2, "MASTER_ADDR is not set"),
        ({"SLURM_STEP_NUM_TASKS": 2}, 2, "srun started 2 tasks"),
        ({"SLURM_GPUS_ON_NODE": 1, "CUDA_VISIBLE_DEVICES": "-1"}, 1, "given a GPU, but torch cannot use it"),
    ],
)
def test_a_broken_launch_is_an_error(environment, status, message, images, tmp_path):
    statuses, output = run_to_completion(
        1, run_pretraining("simclr", images, tmp_path / "run", build_tiny_settings("simclr")), **environment
    )
    assert statuses == [status] and message in output and "Traceback" not in output
    assert not (tmp_path / "run").exists()


def test_slurms_variables_become_torchs(monkeypatch):
    step = {"JOB_ID": "77", "STEP_ID": "0", "STEP_NUM_TASKS": "11", "STEP_TASKS_PER_NODE": "4(x2),3"}
    task = {"STEP_NODELIST": "gpu[07-09]", "NODEID": "2", "PROCID": "9", "LOCALID": "1"}
    monkeypatch.setattr(os, "environ", {f"SLURM_{name}": value for name, value in (step | task).items()})
    answers = {
        "gpu[07-09]": "gpu07\ngpu08\ngpu09\n",
        "gpu07": "NodeName=gpu07\n   NodeAddr=ib-gpu07 NodeHostName=gpu07",
    }
    monkeypatch.setattr(subprocess, "check_output", lambda line, text: answers[line[-1]])
    launch.configure_from_launcher()
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
    assert [os.environ[name] for name in names] == ["9", "11", "1", "3", "ib-gpu07"]


@pytest.mark.parametrize(("arguments", "is_alone"), [(["bash", "-s"], True), (["bash", "-c", "read; :"], False)])
def test_a_command_typed_in_an_interactive_step_runs_alone(arguments, is_alone, monkeypatch):
    step = {"JOB_ID": "7", "STEP_ID": "0", "STEP_NUM_TASKS": "2", "STEP_TASKS_PER_NODE": "2", "PTY_PORT": "1"}
    with subprocess.Popen(arguments, stdin=subprocess.PIPE) as task:
        wait_until(lambda: psutil.Process(task.pid).cmdline() == arguments)
        step |= {"NODEID": "0", "PROCID": "0", "LOCALID": "0", "TASK_PID": str(task.pid)}
        monkeypatch.setattr(
            os, "environ", {f"SLURM_{name}": value for name, value in step.items()} | {"MASTER_ADDR": "a"}
        )
        launch.configure_from_launcher()
    assert ("WORLD_SIZE" not in os.environ) == is_alone


def test_a_group_that_never_connects_ends_the_process():
    with Launch(2, connect_with_a_stalled_rank, SSLKIT_JOIN_SECONDS=3) as processes:
        assert processes.wait_for_statuses() == [1, 1]
    assert "did not connect within 3 s" in processes.output


def test_a_failure_on_one_rank_leaves_the_process_group_alone(monkeypatch):
    unregistered = []
    monkeypatch.setattr(launch.atexit, "unregister", unregistered.append)
    for error, expected_count in [(sslkit.Stopped(), 0), (KeyError(), 1)]:
        with pytest.raises(type(error)), translate_runtime_errors():
            raise error
        assert len(unregistered) == expected_count
