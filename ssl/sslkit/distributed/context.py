"""The processes of one command, their devices, and the collectives between them."""

import os
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter
from typing import Any, Self

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs, check_cuda_p2p_ib_support, parse_flag_from_env
from torch import Tensor

from sslkit.distributed.cores import count_usable_cores
from sslkit.distributed.launch import (
    COLLECTIVE_TIMEOUT,
    check_allocated_gpus,
    configure_from_launcher,
    exit_unless_connected,
    init_process_group,
)
from sslkit.errors import InputError, SslkitError

_ASSUMED_MEMORY_BYTES = 40 * 2**30


@dataclass(frozen=True)
class Hardware:
    """The hardware that a run will train on. For `submit`, it is the allocation's and not this machine's."""

    device: torch.device
    process_count: int = 1
    memory_bytes: int = _ASSUMED_MEMORY_BYTES  # of one GPU

    @classmethod
    def detect(cls, device: torch.device, process_count: int) -> Self:
        if device.type != "cuda":
            return cls(device, process_count)
        return cls(device, process_count, torch.cuda.get_device_properties(device).total_memory)


class DistributedContext:
    def __init__(self) -> None:
        configure_from_launcher()
        check_allocated_gpus()
        os.environ.setdefault("OMP_NUM_THREADS", str(min(torch.get_num_threads(), count_usable_cores())))
        torch.set_num_threads(min(torch.get_num_threads(), count_usable_cores()))
        on_gpu = torch.cuda.is_available() and not parse_flag_from_env("ACCELERATE_USE_CPU")
        if on_gpu and not check_cuda_p2p_ib_support():  # as `accelerate launch` does for the cards that lack them
            os.environ.update(NCCL_P2P_DISABLE="1", NCCL_IB_DISABLE="1")
        init_process_group("nccl" if on_gpu else "gloo")
        # Without cpu=True, Accelerate treats each CPU rank as a single process.
        # A recipe decides precision and compilation, whatever `accelerate launch` was told.
        ddp = DistributedDataParallelKwargs(broadcast_buffers=False)  # every process computes the same buffers
        self.accelerator = Accelerator(cpu=not on_gpu, mixed_precision="no", dynamo_backend="no", kwargs_handlers=[ddp])
        self.rank: int = self.accelerator.process_index
        self.size: int = self.accelerator.num_processes
        self.device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        launched = int(os.environ.get("WORLD_SIZE", 1))
        if launched != self.size:
            raise InputError(f"{launched} processes were launched, but they formed a group of {self.size}.")
        # Host values use a separate gloo group, so that exchanging them never waits for a GPU.
        self._host_group: Any = None
        if self.size > 1:
            with exit_unless_connected():
                self._host_group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
                dist.all_reduce(torch.zeros(1, device=self.device))  # NCCL connects on first use
                torch.zeros(1, device=self.device).item()
        self.heartbeat_count = 0
        # The smallest card's, so that every process chooses the same settings.
        devices = self.run_and_all_gather(lambda: Hardware.detect(self.device, self.size))
        self.hardware = replace(min(devices, key=attrgetter("memory_bytes")), device=self.device)

    def record_heartbeat(self) -> None:
        """Tell the watchdog that training has made progress."""
        self.heartbeat_count += 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def as_single_process(self) -> "DistributedContext":
        """For work that this process does while the others wait."""
        single = copy(self)
        single.rank = 0
        single.size = 1
        return single

    def get_shard_range(self, total: int) -> range:
        """This process's part of `range(total)`. Parts are consecutive, and differ in length by one at most."""
        return range(total * self.rank // self.size, total * (self.rank + 1) // self.size)

    def gather(self, rows: Tensor) -> Tensor:
        """Concatenate every process's rows in rank order. The row counts must be equal."""
        if self.size == 1:
            return rows
        if rows.dtype == torch.int16:  # neither Gloo nor NCCL supports it
            return self.gather(rows.int()).short()
        return self.accelerator.gather(rows.contiguous())

    def average(self, tensors: list[Tensor]) -> None:
        """Replace each tensor by its mean over the processes, in one collective."""
        if self.size > 1:
            flat = self.accelerator.reduce(torch.cat([tensor.flatten() for tensor in tensors]), "mean")
            parts = flat.split([tensor.numel() for tensor in tensors])
            torch._foreach_copy_(
                tensors, [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
            )

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether some process has it set."""
        if self.size == 1:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(votes, group=self._host_group)
        return votes.bool().tolist()

    def run_and_all_gather[T](self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every process, and return all results. An `SslkitError` on one is raised on all."""
        if self.size == 1:
            return [work()]
        results: list[Any] = [None] * self.size
        dist.all_gather_object(results, _capture_error(work), group=self._host_group)
        return [_raise_if_error(result) for result in results]

    def run_and_broadcast[T](self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and broadcast its result or its error."""
        if self.size == 1:
            return work()
        results = [_capture_error(work) if self.is_main else None]
        dist.broadcast_object_list(results, src=0, group=self._host_group)
        return _raise_if_error(results[0])

    def run_on_main[T](self, work: Callable[[], T]) -> T | None:
        """Run `work` on rank 0, without broadcasting a large result. Other ranks get None, or the error."""
        local_result: list[T] = []
        self.run_and_broadcast(lambda: local_result.append(work()))
        return local_result[0] if local_result else None

    def run_main_first[T](self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 and then on the others, which find any cache filled. Each gets its own result."""
        local_result: list[T] = []
        self.run_and_broadcast(lambda: local_result.append(work()))
        self.run_and_all_gather(lambda: None if local_result else local_result.append(work()))
        return local_result[0]

    def gather_objects[T](self, work: Callable[[], T]) -> list[T]:
        """Like `run_and_all_gather`, but only rank 0 gets the results."""
        local_result: list[T] = []
        self.run_and_all_gather(lambda: local_result.append(work()))
        if self.size == 1:
            return local_result
        results: list[Any] = [None] * self.size * self.is_main
        dist.gather_object(local_result[0], results or None, dst=0, group=self._host_group)
        return results


def _capture_error(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except SslkitError as error:
        return error
    except OSError as error:
        return SslkitError(str(error))


def _raise_if_error(result: Any) -> Any:
    if isinstance(result, SslkitError):
        result.on_every_process = True
        raise result
    return result


@cache
def get_distributed_context() -> DistributedContext:
    return DistributedContext()
