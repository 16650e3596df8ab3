import json
import os
import shlex
import shutil
import subprocess
import time

import numpy as np
import pytest

import sslkit
from fault_injection import RECIPE
from processes import run_pretraining, run_to_completion, wait_until
from sslkit.cluster.slurm import get_job_field
from sslkit.training.run_directory import RunDirectory
from support import REPOSITORY, assert_identical, build_tiny_settings, get_newest_step, read_metrics, read_saved_tensors

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("SSLKIT_TEST_CLUSTER" not in os.environ, reason="run pytest under slurm/test-cluster"),
]
SETTINGS = build_tiny_settings("simclr", "resnet", steps=150, resident=False, runtime__workers=1, runtime__log_every=1)
INTERACTIVE_JOB = {"SLURM_CPU_BIND": "quiet,mask_cpu:0xF000", "SLURM_CPU_BIND_LIST": "0xF000", "SLURM_MEM_PER_GPU": 9}
SPECIAL_CHARACTER_NAME = """it's "a" $(run) `b` 100%j \\ #é"""


class Job:
    """A submitted two-node run, whose steps are slow until `remove_step_delay` is called."""

    def __init__(self, images, out, *options, fault="none 0 0", settings=SETTINGS):
        self.run = RunDirectory(out)
        self._flag = out.with_name("dawdle")
        self._flag.touch()
        variables = {"PYTHONPATH": REPOSITORY / "tests", "STEP_DELAY_SECONDS": self._flag, "INJECTED_FAULT": fault}
        setup = "export " + " ".join(f"{name}={shlex.quote(str(value))}" for name, value in variables.items())
        self.line = ["submit", *run_pretraining(RECIPE, images, out, settings)[1:], "--setup", setup]
        self.line += ["--nodes", "2", "--cpus-per-task", "1", "--time", "10:00", *options]
        assert self.submit()[0] == [0]
        self.id = json.loads((self.run.job_directory / "job.json").read_text())["id"]

    def submit(self):
        return run_to_completion(1, self.line, SLURM_CONF=os.environ["SLURM_CONF"], **INTERACTIVE_JOB)

    def read_log(self):
        path = self.run.job_directory / "job.log"
        return path.read_text() if path.exists() else ""

    def wait_for_steps(self):
        """Until it has trained past its newest checkpoint."""
        saved = get_newest_step(self.run)
        path = self.run.metrics_path
        wait_until(lambda: path.exists() and path.read_text().count("\n") > saved + 2, delay=0.2)

    def wait_for(self, text):
        wait_until(lambda: text in self.read_log(), delay=0.2)

    def remove_step_delay(self):
        self._flag.unlink()

    def wait_for_end(self):
        wait_until(lambda: not get_job_field(self.id, "State"), delay=0.5)
        return get_final_state(self.id)


def get_final_state(job):
    line = ["squeue", "--noheader", "--states=all", f"--jobs={job}", "--Format=State,RestartCnt"]
    state, restarts = subprocess.check_output(line, text=True).split()
    return state, int(restarts)


def preempt():
    line = ["sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true"]
    subprocess.run(line, check=True)


@pytest.fixture(autouse=True)
def empty_queue_and_logs(tmp_path):
    yield
    subprocess.run(["scancel", "--me"], check=True)
    for log in tmp_path.rglob("job.log"):
        print(log.read_text())


def test_a_job_survives_its_time_limit_and_a_preemption(images, tmp_path):
    data = shutil.copytree(images, tmp_path / f"data {SPECIAL_CHARACTER_NAME}")
    job = Job(data, tmp_path / f"run {SPECIAL_CHARACTER_NAME}", "--time", "1:00")
    statuses, output = job.submit()
    assert statuses == [2] and f"Job {job.id} " in output

    job.wait_for("sslkit: requeueing")
    subprocess.run(["scontrol", "update", f"JobId={job.id}", "TimeLimit=10"], check=True)  # once is enough
    job.wait_for_steps()
    preempt()
    wait_until(lambda: job.read_log().count("Stopped and saved") == 2, delay=0.2)
    job.remove_step_delay()
    assert job.wait_for_end() == ("COMPLETED", 2)
    assert job.read_log().count("Resuming at step") == 2 and "Traceback" not in job.read_log()

    assert run_to_completion(2, run_pretraining(RECIPE, images, tmp_path / "straight", SETTINGS))[0] == [0, 0]
    assert_identical(read_saved_tensors(job.run.path), read_saved_tensors(tmp_path / "straight"))
    assert [row["loss"] for row in read_metrics(job.run.path)] == [
        row["loss"] for row in read_metrics(tmp_path / "straight")
    ]


def test_a_job_is_requeued_after_a_preemption_that_cancels_but_not_from_scancel(images, tmp_path):
    options = ["--partition", "scavenge", "--sbatch=--export=NONE"]
    job = Job(images, tmp_path / "100%j", *options, settings=SETTINGS | {"runtime.parallelism": "fsdp"})
    job.wait_for_steps()
    preempt()
    job.wait_for("sslkit: requeueing")
    job.wait_for_steps()
    subprocess.run(["scancel", job.id], check=True)
    assert job.wait_for_end() == ("CANCELLED", 1)
    time.sleep(1)
    assert get_final_state(job.id) == ("CANCELLED", 1)
    assert get_newest_step(job.run) == read_metrics(job.run.path)[-1]["step"]


def test_a_stall_requeues_and_a_nan_does_not(images, tmp_path):
    first_stall_then_nan = 'if [ -z "$SLURM_RESTART_COUNT" ]; then export INJECTED_FAULT="hang 2 1"; fi'
    settings = SETTINGS | {"runtime.stall_timeout": 4}
    job = Job(images, tmp_path / "run", "--setup", first_stall_then_nan, fault="nan 3 0", settings=settings)
    assert job.wait_for_end() == ("FAILED", 1)
    assert "Rank 1 on" in job.read_log() and "not finite at step 3" in job.read_log()


def test_a_sweep_is_an_array_whose_jobs_requeue_alone(images, test_images, tmp_path):
    settings = SETTINGS | {"steps": 3, "runtime.stall_timeout": 4}
    # The last job's id is also the array's.
    stall_once = 'if [ "$SLURM_ARRAY_TASK_ID-$SLURM_RESTART_COUNT" = 1- ]; then export INJECTED_FAULT="hang 2 1"; fi'
    options = ["--sweep", "seed=0,1", "--val", test_images, "--setup", stall_once]
    job = Job(images, tmp_path / "sweep", *options, settings=settings)
    job.remove_step_delay()
    wait_until(lambda: not get_job_field(job.id, "State"), seconds=240, delay=0.5)
    assert [get_final_state(f"{job.id}_{index}") for index in (0, 1)] == [("COMPLETED", 0), ("COMPLETED", 1)]
    assert (tmp_path / "sweep/ranking.csv").read_text().count('"finished"') == 2


def test_embed_probe_and_compare_run_on_two_nodes(run, images, tmp_path):
    shape = {"nodes": 2, "time": "5m"}
    jobs = [
        sslkit.submit("embed", run, images, tmp_path / "x.npz", **shape).job,
        sslkit.submit("probe", run, images, json=tmp_path / "scores.json", **shape).job,
        sslkit.submit("compare", [run], train=images, probes="knn", out=tmp_path / "table.json", **shape).job,
    ]
    wait_until(lambda: not any(get_job_field(job, "State") for job in jobs), delay=0.5)
    assert [get_final_state(job) for job in jobs] == [("COMPLETED", 0)] * 3
    np.testing.assert_allclose(np.load(tmp_path / "x.npz")["features"], sslkit.embed(run, images).features, atol=1e-5)
    assert json.loads((tmp_path / "scores.json").read_text()) == sslkit.probe(run, images)
    assert json.loads((tmp_path / "table.json").read_text()) == sslkit.compare(run, train=images, probes="knn")


def test_slurms_refusal_is_passed_on(images, tmp_path):
    with pytest.raises(sslkit.InputError, match=r"(?i)Slurm refused .*invalid partition"):
        sslkit.submit("simclr", images, tmp_path, time="5m", partition="nowhere")
