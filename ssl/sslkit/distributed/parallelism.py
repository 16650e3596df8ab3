"""Data parallelism: DDP, where each process holds the whole model, and FSDP, where each holds a part of it."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from itertools import chain
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sslkit.distributed.context import DistributedContext
from sslkit.distributed.shards import get_full, get_local, select_local_rows

Mode = Literal["auto", "ddp", "fsdp"]
_BYTES_PER_TRAINED_VALUE = 16  # the weight, its gradient and AdamW's two moments
_MAX_STATE_FRACTION = 0.3  # of a card's memory. The rest is for activations


def compute_state_bytes(model: nn.Module) -> int:
    return sum(value.numel() * (_BYTES_PER_TRAINED_VALUE if value.requires_grad else 4) for value in model.parameters())


def _fits_on_one_device(byte_count: float, device: torch.device) -> bool:
    if device.type != "cuda":
        return True
    return byte_count <= _MAX_STATE_FRACTION * torch.cuda.get_device_properties(device).total_memory


def choose_mode(mode: Mode, model: nn.Module, context: DistributedContext) -> Mode:
    if mode != "auto":
        return mode
    return context.run_and_broadcast(
        lambda: "ddp" if _fits_on_one_device(compute_state_bytes(model), context.device) else "fsdp"
    )


def _get_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(chain(model.named_parameters(), model.named_buffers()))


class _Root(nn.Module):
    """DDP and FSDP hook into `forward`, while a method has `encode` and `loss`. This runs either, or both."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class Parallelism:
    """The interface, and its implementation for one process."""

    name = "none"

    def run[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function`, which may use any of the model's parameters."""
        return function()

    def backward(self, compute_loss: Callable[[], Tensor], *, is_last: bool, context: Callable[[], Any]) -> None:
        """Add the gradients of `compute_loss()`. After the last call of a step, they are averaged over the processes.

        `context` gives a context manager for the backward pass alone.
        """
        loss = self.run(compute_loss)
        with context():
            loss.backward()

    def get_unsharded(self, module: nn.Module) -> Any:
        """`module`, or a copy that has its weights inside `gather_unsharded`. One process can run it alone."""
        return module

    def gather_unsharded(self) -> AbstractContextManager[None]:
        return nullcontext()


class _ReachAllParameters(torch.autograd.Function):
    """DDP waits for every parameter's hook. This triggers those of unused ones, without a gradient.

    `find_unused_parameters` would search the graph at every step, and wait for the device when it finds one.
    """

    @staticmethod
    def forward(context: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        context.parameter_count = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * context.parameter_count


class Replicated(Parallelism):
    """DDP reduces each bucket of gradients as soon as it is complete, while the backward pass goes on."""

    name = "ddp"

    def __init__(self, model: nn.Module, context: DistributedContext) -> None:
        self._context = context
        for tensor in _get_tensors(model).values():  # one seed can give different weights on different processors
            value = tensor.detach().contiguous()
            dist.broadcast(value, src=0)
            tensor.detach().copy_(value)
        self._parameters = [value for value in model.parameters() if value.requires_grad]
        self._is_used = [False] * len(self._parameters)
        for index, parameter in enumerate(self._parameters):
            parameter.register_hook(partial(self._record_use, index))
        self.root = context.accelerator.prepare_model(_Root(model), device_placement=False)
        context.accelerator.free_memory()  # or the accelerator would keep every run's model alive

    def _record_use(self, index: int, gradient: Tensor | None) -> None:
        self._is_used[index] |= gradient is not None

    def backward(self, compute_loss: Callable[[], Tensor], *, is_last: bool, context: Callable[[], Any]) -> None:
        if not is_last:  # outside DDP's forward, gradients only accumulate
            super().backward(compute_loss, is_last=False, context=context)
            return
        loss = self.root(lambda: _ReachAllParameters.apply(compute_loss(), *self._parameters))
        self._is_used = [parameter.grad is not None for parameter in self._parameters]
        with context():
            loss.backward()
        # DDP gives an unused parameter a gradient of zero, under which a frozen one would still decay.
        for parameter, is_used in zip(self._parameters, self._context.any(*self._is_used), strict=True):
            if not is_used:
                parameter.grad = None


class Sharded(Parallelism):
    """FSDP2 shards parameters, gradients and optimizer state, and gathers one block at a time as it runs."""

    name = "fsdp"

    def __init__(
        self, model: nn.Module, blocks: list[nn.Module], evaluated: nn.Module, context: DistributedContext
    ) -> None:
        """Only the first process's `model` needs values. The others may be on the meta device."""
        from torch.distributed.fsdp import fully_shard

        self._device = context.device
        values = {name: tensor.detach() for name, tensor in _get_tensors(model).items()}
        model.to("meta")
        self._evaluated = evaluated
        self._evaluated_copy = deepcopy(evaluated)
        mesh = _build_mesh(compute_state_bytes(model), context)
        for block in blocks:
            fully_shard(block, mesh=mesh)
        self.root = _Root(model)
        fully_shard(self.root, mesh=mesh)
        self.root.to_empty(device=context.device)
        for name, tensor in _get_tensors(model).items():  # so a device never holds more than one whole tensor
            value = values.pop(name)
            value = value.to(context.device) if context.is_main else torch.empty_like(value, device=context.device)
            value = value.contiguous()
            dist.broadcast(value, src=0)
            get_local(tensor).detach().copy_(select_local_rows(value, tensor))

    def run[Result](self, function: Callable[[], Result]) -> Result:
        return self.root(function)

    def get_unsharded(self, module: nn.Module) -> Any:
        assert module is self._evaluated
        return self._evaluated_copy

    @contextmanager
    def gather_unsharded(self) -> Iterator[None]:
        """Processes evaluate different numbers of batches, so they cannot gather block by block."""
        copies = _get_tensors(self._evaluated_copy.to_empty(device=self._device))
        for name, tensor in _get_tensors(self._evaluated).items():
            copies.pop(name).detach().copy_(get_full(tensor))
        try:
            yield
        finally:
            self._evaluated_copy.to("meta")


def _build_mesh(state_bytes: int, context: DistributedContext) -> Any:
    """Shard within each node and replicate across nodes if a node can hold the state: its links are much faster."""
    from torch.distributed.device_mesh import init_device_mesh

    local_sizes = set(context.run_and_all_gather(lambda: int(os.environ.get("LOCAL_WORLD_SIZE", context.size))))
    local_size = max(local_sizes)
    fits = context.run_and_broadcast(lambda: _fits_on_one_device(state_bytes / local_size, context.device))
    if len(local_sizes) == 1 and 1 < local_size < context.size and fits:
        shape = context.size // local_size, local_size
        return init_device_mesh(context.device.type, shape, mesh_dim_names=("replicate", "shard"))
    return init_device_mesh(context.device.type, (context.size,))
