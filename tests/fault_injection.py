"""SimCLR with a fault: INJECTED_FAULT="ACTION STEP RANK" strikes that rank in that step."""

import errno
import math
import os
import resource
import signal
import time
from pathlib import Path

import psutil
import torch

from sslkit.data import storage
from sslkit.methods.simclr import SimCLR

RECIPE = "fault_injection:FaultyMethod"


def hang():
    time.sleep(1000)


def fail(message):
    raise RuntimeError(message)


def limit_files(size):
    """Writes past this size then fail part of the way through, as on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def fail_reads(directory=None):
    """Images then fail to read, as on a file system that is down."""
    read = Path.read_bytes

    def failing(path):
        if path.suffix == ".png" and (directory is None or path.is_relative_to(directory)):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return read(path)

    Path.read_bytes = failing
    storage.RETRY_DELAYS = (0, 0)


def terminate_all():
    """As Slurm does, which also reaches children that have left the process group."""
    for process in [*psutil.Process().children(recursive=True), psutil.Process()]:
        process.terminate()
    psutil.wait_procs(psutil.Process().children(), timeout=1)


ACTIONS = {
    "outage": fail_reads,
    "hang": hang,
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "cuda": lambda: fail("CUDA error: uncorrectable ECC error encountered"),
    "memory": lambda: torch.empty(2**60, dtype=torch.uint8),
    "bug": lambda: fail("a mistake in the method"),
    "full": lambda: limit_files(20_000),
    "terminate-all": terminate_all,
    "nan": lambda: math.nan,
    **{name: lambda name=name: os.killpg(0, signal.Signals[name]) for name in ("SIGINT", "SIGTERM", "SIGUSR1")},
}


class FaultyMethod(SimCLR):
    """While the file that STEP_DELAY_SECONDS names exists, steps are slow."""

    def loss(self, outputs, batch):
        flag = os.environ.get("STEP_DELAY_SECONDS")
        if flag and Path(flag).exists():
            time.sleep(0.5)
        action, step, rank = os.environ.get("INJECTED_FAULT", "none 0 0").split()
        strikes = (int(step), rank) == (batch.progress.step + 1, os.environ.get("RANK", "0"))
        return super().loss(outputs, batch) * ((strikes and ACTIONS[action]()) or 1)
