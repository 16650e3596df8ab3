"""Initializes the process group for `srun`, `torchrun` or `accelerate launch`, with clear errors."""

import atexit
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from sslkit.errors import InfrastructureError, InputError
from sslkit.outcomes import record_outcome

RENDEZVOUS_TIMEOUT_SECONDS = 600
# One process may list millions of files while the rest wait. During training, the watchdog sets the limit.
COLLECTIVE_TIMEOUT = timedelta(days=7)


def configure_from_launcher() -> None:
    """Translate Slurm's variables into torchrun's, the only ones that Accelerate reads."""
    environment = os.environ
    if "WORLD_SIZE" not in environment:
        _check_accelerate_process_count()
    started = int(environment.get("SLURM_STEP_NUM_TASKS", 1))
    if started == 1 or _is_in_interactive_shell():
        return
    if "RANK" in environment:  # from a launcher inside each task, or from the user's script
        size = int(environment.get("WORLD_SIZE", 1))
        if size < started:
            raise InputError(f"srun started {started} tasks, but RANK is set and WORLD_SIZE is {size}. Unset both.")
        return
    job = int(environment["SLURM_JOB_ID"])
    step = int(environment["SLURM_STEP_ID"])
    layout = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])  # as in 4(x2),3
    tasks_per_node = [tasks for tasks, nodes in layout for _ in range(int(nodes or 1))]
    environment.update(
        RANK=environment["SLURM_PROCID"],
        WORLD_SIZE=environment["SLURM_STEP_NUM_TASKS"],
        LOCAL_RANK=environment["SLURM_LOCALID"],
        LOCAL_WORLD_SIZE=tasks_per_node[int(environment["SLURM_NODEID"])],
    )
    # Jobs may share a node. These ports lie below Linux's ephemeral range.
    environment.setdefault("MASTER_PORT", str(20000 + (job * 7 + step) % 10000))
    if "MASTER_ADDR" not in environment:
        environment["MASTER_ADDR"] = _get_master_address(environment["SLURM_STEP_NODELIST"])


def _is_in_interactive_shell() -> bool:
    """Under `srun --ntasks 2 --pty bash`, only the first task has a terminal, so no other runs the typed command."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    with suppress(psutil.Error, KeyError, ValueError):
        program, *arguments = psutil.Process(int(os.environ["SLURM_TASK_PID"])).cmdline()
        return program.endswith("sh") and all(argument.startswith("-") for argument in arguments)
    return False


def _get_master_address(nodes: str) -> str:
    """A node's name need not resolve, so ask for its address."""
    try:
        first = subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()[0]
        record = subprocess.check_output(["scontrol", "show", "node", first], text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise InfrastructureError(
            f"scontrol cannot give the first node's address: {error}. Set MASTER_ADDR."
        ) from error
    found = re.search(r"NodeAddr=(\S+)", record)
    return found[1] if found else first


def _check_accelerate_process_count() -> None:
    """Without --multi_gpu, `accelerate launch --num_processes N` silently starts one process."""
    if "ACCELERATE_USE_CPU" not in os.environ or "PMI_SIZE" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ:
        return
    with suppress(psutil.Error):
        command = " ".join(psutil.Process(os.getppid()).cmdline())
        requested = re.search(r"--num[_-]processes[ =](\d+)", command)
        if requested and int(requested[1]) > 1:
            raise InputError(
                f"accelerate launch was asked for {requested[1]} processes, but started one. Use "
                f"`accelerate launch --multi_gpu --num_processes {requested[1]}` without --cpu, on CPUs too."
            )


def check_allocated_gpus() -> None:
    allocated = int(os.environ.get("SLURM_GPUS_ON_NODE", 0)) and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    if allocated and not torch.cuda.is_available():
        raise InfrastructureError(
            "This job was given a GPU, but torch cannot use it. Check the driver and that torch is a CUDA build. "
            "To run on the CPU instead, set CUDA_VISIBLE_DEVICES to nothing."
        )


def init_process_group(backend: str) -> None:
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size == 1 or dist.is_initialized():
        return
    missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]
    if missing:
        raise InputError(
            f"WORLD_SIZE is {size}, but {missing[0]} is not set. Launch with srun, torchrun or accelerate."
        )
    os.environ.setdefault("LOCAL_RANK", os.environ["RANK"])
    timeout = timedelta(seconds=_get_rendezvous_timeout())
    try:
        server, rank, _ = next(dist.rendezvous("env://", timeout=timeout))
        store = dist.PrefixStore(f"sslkit/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", server)
        store.set(str(rank), backend)
        store.wait([str(other) for other in range(size)], timeout)
    except dist.DistError as error:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        reason = str(error).partition("\n")[0]
        raise InfrastructureError(
            f"The {size} processes of this launch did not join up at {address}: {reason}"
        ) from error
    if len({store.get(str(other)) for other in range(size)}) > 1:
        raise InfrastructureError("Some processes of this launch have a GPU and some have none.")
    store.set_timeout(COLLECTIVE_TIMEOUT)
    with exit_unless_connected():
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT)
    atexit.register(_destroy_process_group)


def _get_rendezvous_timeout() -> float:
    return float(os.environ.get("SSLKIT_JOIN_SECONDS", RENDEZVOUS_TIMEOUT_SECONDS))


@contextmanager
def exit_unless_connected() -> Iterator[None]:
    """Exit if the block exceeds the rendezvous timeout.

    A group would otherwise try to connect for days, in a thread that cannot be interrupted.
    """

    def exit_with_error() -> None:
        record_outcome(InfrastructureError.outcome)
        advice = "Check the firewall, GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
        print(
            f"error: The processes did not connect within {timer.interval:g} s. {advice}", file=sys.stderr, flush=True
        )
        os._exit(InfrastructureError.exit_status)

    timer = threading.Timer(_get_rendezvous_timeout(), exit_with_error)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def abandon_process_group() -> None:
    """Skip destroying the group at exit.

    After a failure on some ranks, others may be inside a collective, and it would deadlock.
    """
    atexit.unregister(_destroy_process_group)


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
