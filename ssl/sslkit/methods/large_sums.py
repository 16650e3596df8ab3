"""Sums over more rows than fit in memory at once, for a loss that sees the whole global batch."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

VALUES_PER_CHUNK = 2**27


class Processes(Protocol):
    size: int

    def get_shard_range(self, total: int) -> range: ...

    def average(self, tensors: list[Tensor]) -> None: ...


def large_sum(
    term: Callable[..., Tensor], rows: Sequence[Tensor], shared: Tensor, processes: Processes | None
) -> Tensor:
    """`term(*rows, shared)`, which must be a sum over the rows, and may hold `len(shared)` values for each.

    It is taken in pieces, which the backward pass computes again. Processes that hold the same tensors divide the rows
    among them, and each still gets the whole sum and the whole gradients.
    """
    if processes:
        *rows, shared = (_SumGradients.apply(tensor, processes) for tensor in (*rows, shared))
        own = processes.get_shard_range(len(rows[0]))
        rows = [row[own.start : own.stop] for row in rows]
    pieces = list(zip(*(row.split(max(1, VALUES_PER_CHUNK // len(shared))) for row in rows), strict=True))
    total = term(*pieces[-1], shared)
    for piece in pieces[:-1]:
        total = total + checkpoint(term, *piece, shared, use_reentrant=False, preserve_rng_state=False)
    return _sum_over_processes(total, processes) + (total - total.detach()) if processes else total


def _sum_over_processes(values: Tensor, processes: Processes) -> Tensor:
    mean = values.detach().clone(memory_format=torch.contiguous_format)
    processes.average([mean])
    return mean * processes.size


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, processes: Processes) -> Tensor:
        context.processes = processes
        return values.view_as(values)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _sum_over_processes(gradient, context.processes), None
