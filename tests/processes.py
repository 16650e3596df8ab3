"""Real processes for the tests. They fork from one server, so that torch is imported once."""

import multiprocessing
import os
import runpy
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch

import sslkit
from sslkit.cli.app import main
from sslkit.data.workers import map_in_workers
from sslkit.distributed.context import get_distributed_context
from sslkit.distributed.shards import get_local
from sslkit.training import step_timer
from sslkit.training import trainer as trainer_module
from support import assemble_training, compute_gradients_and_state, load_first_samples, to_cli_options

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    ["sslkit.api.submit", "sslkit.cli.app", "torch._dynamo", "torch.distributed.fsdp", "pytest"]
)


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, seconds=90, delay=0.002):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {seconds} s"
        time.sleep(delay)


def _run_rank(function, arguments, environment, directory):
    os.setsid()  # so that a signal can reach the loader workers too, as a terminal's or a scheduler's does
    os.environ.update(environment)
    torch.set_num_threads(1)
    with (directory / f"{environment['RANK']}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    torch.save(function(*arguments), directory / f"{environment['RANK']}.pt")


class Launch:
    """`function(*arguments)` on `size` ranks. None outlives the `with` block."""

    def __init__(self, size, function, *arguments, **environment):
        self._scratch = tempfile.TemporaryDirectory()
        self.directory = Path(self._scratch.name)
        shared = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port(), "OMP_NUM_THREADS": 1}
        self.ranks = []
        for rank in range(size):
            variables = shared | {"RANK": rank} | environment
            variables = {name: str(value).replace("{rank}", str(rank)) for name, value in variables.items()}
            self.ranks.append(_SERVER.Process(target=_run_rank, args=(function, arguments, variables, self.directory)))
            self.ranks[-1].start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.signal(signal.SIGKILL)
        self.wait_for_statuses()
        self.output = self.read_output()
        print(self.output)
        self._scratch.cleanup()

    def signal(self, number):
        for process in self.ranks:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)

    def wait_for_statuses(self):
        wait_until(lambda: all(process.exitcode is not None for process in self.ranks), delay=0.02)
        return [process.exitcode for process in self.ranks]

    def read_output(self):
        return "".join(path.read_text() for path in sorted(self.directory.glob("*.log")))


def collect_results(size, function, *arguments, **environment):
    with Launch(size, function, *arguments, **environment) as launch:
        assert launch.wait_for_statuses() == [0] * size
        return [torch.load(launch.directory / f"{rank}.pt", weights_only=False) for rank in range(size)]


def run_to_completion(size, arguments, **environment):
    """Each rank's exit status from a command line, and all that they printed."""
    with Launch(size, run_command, arguments, **environment) as launch:
        statuses = launch.wait_for_statuses()
    return statuses, launch.output


def run_pretraining(recipe, data, out, settings):
    return ["pretrain", recipe, "--data", str(data), "--out", str(out), *to_cli_options(settings)]


def run_command(arguments):
    sys.argv = ["sslkit", *map(str, arguments)]
    main()


def run_script(path, arguments, stop_step):
    """As `python PATH ARGUMENTS`, with a stop signal during `stop_step`."""
    train_step = trainer_module.Trainer.train_step

    def signalling_step(self, samples):
        if self.step + 1 == stop_step:
            os.kill(os.getpid(), signal.SIGUSR1)
        return train_step(self, samples)

    trainer_module.Trainer.train_step = signalling_step
    sys.argv = [str(path), *map(str, arguments)]
    try:
        runpy.run_path(str(path), run_name="__main__")
    except sslkit.Stopped as stop:
        sys.exit(stop.exit_status)


def compute_case_results(images, cases):
    return [compute_gradients_and_state(name, images, backbone, **settings) for name, backbone, settings in cases]


def train_with_a_skewed_clock(images, out, settings):
    """Rank 1's clock runs three times as fast. Returns this rank's own final state."""
    rate = 1 + 2 * get_distributed_context().rank
    run = trainer_module.Trainer.run
    trainers = []
    step_timer.perf_counter = trainer_module.perf_counter = lambda: 0.1 * rate * (trainers[0].step if trainers else 0)
    trainer_module.Trainer.run = lambda self, *arguments: (trainers.append(self), run(self, *arguments))
    sslkit.pretrain("dino", images, out, set=settings)
    return trainers[0].step, trainers[0].method.state_dict()


def sgd_probe(run, train, test, settings):
    return sslkit.probe(run, train, test, probes="sgd", baseline=False, curve=False, set=settings)["sgd"]


def embed_and_probe(run, few, train, test):
    return sslkit.embed(run, few), sslkit.embed(run, train), sslkit.probe(run, train, test, curve=False)


def sum_in_a_daemonic_process():
    multiprocessing.current_process().daemon = True  # as in a multiprocessing.Pool
    return sum(map_in_workers(abs, range(5), 2))


def block_in_workers():
    """Like `embed` or `pack`, it installs no signal handler. The job never releases the GIL."""
    list(map_in_workers(lambda job: print("started", flush=True) or sum(range(10**14)), range(2), 2))


def measure_state_bytes(images, settings):
    """Of this process's parameters, teacher and optimizer state."""
    trainer, loader = assemble_training("dinov2", images, settings)
    for step in range(2):
        trainer.train_step(load_first_samples(trainer, loader, step))
    return sum(get_local(value).untyped_storage().nbytes() for value in trainer.build_checkpoint().tensors.values())


def trace_reductions(images, settings):
    """When a step's first gradient reduction starts, and when the backward pass reaches the first layer."""
    trainer, loader = assemble_training("simclr", images, settings)
    for step in range(2):  # DDP orders its buckets after the first step
        trainer.train_step(load_first_samples(trainer, loader, step))
    with torch.profiler.profile(acc_events=True) as profiler:
        trainer.gradients(load_first_samples(trainer, loader, 2), trainer.step_schedule.get_progress(2))
    events = sorted(profiler.events(), key=lambda event: event.time_range.start)
    names = [event.name for event in events]
    reductions = [index for index, name in enumerate(names) if name.startswith("c10d::") and "reduce" in name]
    return reductions[0], max(index for index, name in enumerate(names) if name == "ConvolutionBackward0")


def connect_with_a_stalled_rank():
    if os.environ["RANK"] == "1":
        torch.distributed.new_group = lambda **options: time.sleep(1000)
    get_distributed_context()
