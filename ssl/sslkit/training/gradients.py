"""The gradient of a global batch's loss, however the batch is split over processes and micro-batches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import ceil
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from sslkit.distributed.context import DistributedContext
from sslkit.distributed.parallelism import Parallelism
from sslkit.methods import Batch, Outputs, Progress, Task, Views
from sslkit.methods.losses import precise
from sslkit.randomness import derive_seed
from sslkit.training.hardware import Precision, enable_autocast, get_weight_dtype
from sslkit.transfers import copy_to_device
from sslkit.views.view import Samples

ViewSource = Callable[[slice], Views]  # the views of some of this process's samples


class _GatherRows(torch.autograd.Function):
    """Every process takes the same loss of all rows, so each already holds the whole gradient of its own."""

    @staticmethod
    def forward(context: Any, rows: Tensor, distributed_context: DistributedContext) -> Tensor:
        context.distributed_context = distributed_context
        return distributed_context.gather(rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        own_rows = context.distributed_context.get_shard_range(len(gradient))
        # Gradients are averaged later, which is right for a replicated head. These are partial sums, so scale them.
        return gradient[own_rows.start : own_rows.stop] * context.distributed_context.size, None


class GradientComputer:
    """Fills `.grad` and returns the method's reports with `loss`. Both are the same on every process."""

    def __init__(
        self,
        method: Task,
        context: DistributedContext,
        parallelism: Parallelism,
        precision: Precision,
        *,
        micro_batch: int | None = None,
        seed: int = 0,
        recomputes: bool = False,
        loss: Callable[[Outputs, Batch], Tensor] | None = None,
        targets: Callable[[Tensor], dict[str, Tensor]] = lambda indices: {},
    ) -> None:
        """`loss` replaces `method.loss`, as a compiled one does. `targets` maps sample indices to `batch.targets`."""
        self.method = method
        self.context = context
        self.parallelism = parallelism
        self.precision = precision
        self.seed = seed
        self.micro_batch = micro_batch
        self.recomputes = recomputes
        self.loss = loss or method.loss
        self.targets = targets
        self.loss_scale = 1.0  # multiplies the gradients, to keep small ones from vanishing in fp16

    def split_micro_batches(self, count: int) -> list[slice]:
        """The micro-batches of this process's `count` samples, as nearly equal as can be."""
        pieces = ceil(count / (self.micro_batch or count))
        return [slice(*ends) for ends in pairwise(count * piece // pieces for piece in range(pieces + 1))]

    def __call__(self, samples: Samples, progress: Progress) -> dict[str, Tensor]:
        return self.compute(
            lambda rows: samples.build_views(rows, progress.fraction), self.build_batch(samples, progress)
        )

    def build_batch(self, samples: Samples, progress: Progress) -> Batch:
        """Upload all that the loss needs to know about this process's samples."""
        device = self.context.device
        dtype = get_weight_dtype(self.precision)
        schedule = {
            name: value if isinstance(value, bool) else torch.full((), value, dtype=dtype, device=device)
            for name, value in self.method.get_schedule(progress).items()
        }
        batch = Batch(samples.indices, samples.geometry, progress, targets=self.targets(samples.indices))
        return replace(map_rows(batch, lambda rows: copy_to_device(rows, device)), schedule=schedule)

    def compute(self, get_views: ViewSource, batch: Batch) -> dict[str, Tensor]:
        parts = self.split_micro_batches(len(batch.indices))
        if not self.method.couples_samples:
            return self._accumulate(get_views, batch, parts)
        processes = self.context if self.context.size > 1 else None
        global_batch = replace(map_rows(batch, self.context.gather), processes=processes)
        if len(parts) > 1:
            self._backward_with_cache(get_views, global_batch, parts)
        else:
            self._backward(lambda: self._compute_global_loss(self._encode(get_views, parts[0], batch), global_batch))
        return global_batch.reports

    def _accumulate(self, get_views: ViewSource, local_batch: Batch, parts: list[slice]) -> dict[str, Tensor]:
        reports: dict[str, Tensor] = {}

        def compute_loss(rows: slice) -> Tensor:
            fraction = (rows.stop - rows.start) / len(local_batch.indices)
            batch = map_rows(local_batch, itemgetter(rows))
            loss = self._compute_loss(self._encode(get_views, rows, batch), batch)
            for name, mean in batch.reports.items():
                reports[name] = reports.get(name, 0) + fraction * mean
            return loss * fraction

        for rows in parts:
            self._backward(partial(compute_loss, rows), is_last=rows is parts[-1])
        self.context.average(list(reports.values()))
        return reports

    def _backward_with_cache(self, get_views: ViewSource, batch: Batch, parts: list[slice]) -> None:
        """A gradient cache (Gao et al., 2021): encode without a graph, differentiate the loss, then encode again."""
        with torch.no_grad(), self.keep_buffers():
            encoded = [self.parallelism.run(partial(self._encode, get_views, rows, batch)) for rows in parts]
        outputs = {name: torch.cat([part[name] for part in encoded]) for name in encoded[0]}
        for values in outputs.values():
            values.requires_grad_(values.is_floating_point())
        self._backward(lambda: self._compute_global_loss(outputs, batch), is_last=False)
        cached = {name: values.grad for name, values in outputs.items() if values.grad is not None}

        def compute_surrogate(rows: slice) -> Tensor:
            again = self._encode(get_views, rows, batch)
            products = [again[name] * cached[name][rows] for name in cached if again[name].requires_grad]
            return torch.stack([precise(product).sum() for product in products]).sum()

        for rows in parts:
            self._backward(partial(compute_surrogate, rows), is_last=rows is parts[-1])

    def _backward(self, compute_loss: Callable[[], Tensor], is_last: bool = True) -> None:
        context = self.keep_buffers if self.recomputes else nullcontext
        self.parallelism.backward(compute_loss, is_last=is_last, context=context)

    def _compute_global_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        if self.context.size > 1:
            outputs = {name: _GatherRows.apply(rows, self.context) for name, rows in outputs.items()}
        self._seed_dropout(batch.progress.step, "loss")
        return self._compute_loss(outputs, batch)

    @contextmanager
    def keep_buffers(self) -> Iterator[None]:
        """For a pass that is made twice, which BatchNorm's statistics must count once."""
        buffers = [(buffer, buffer.clone()) for buffer in self.method.buffers()]
        try:
            yield
        finally:
            for buffer, before in buffers:
                buffer.copy_(before)

    def _encode(self, get_views: ViewSource, rows: slice, batch: Batch) -> Outputs:
        self.context.record_heartbeat()
        views = get_views(rows)
        self.seed_encoder_dropout(batch.progress.step, rows.start)
        with enable_autocast(self.context.device, self.precision):
            return self.method.encode(views)

    def _compute_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        with enable_autocast(self.context.device, self.precision):
            loss = self.loss(outputs, batch)
        batch.report("loss", loss)
        return loss if self.loss_scale == 1 else loss * self.loss_scale

    def seed_encoder_dropout(self, step: int, first_row: int) -> None:
        self._seed_dropout(step, self.context.rank, first_row)

    def _seed_dropout(self, *parts: object) -> None:
        """Layers that use torch's own generator must still repeat in a second pass and after a resume."""
        device = self.context.device
        if device.type != "cuda":
            torch.default_generator.manual_seed(derive_seed(self.seed, *parts))
        elif not torch.cuda.is_current_stream_capturing():  # a CUDA graph reads the seed when it is replayed
            torch.cuda.default_generators[device.index].manual_seed(derive_seed(self.seed, *parts))


def map_rows(batch: Batch, function: Callable[[Tensor], Tensor]) -> Batch:
    """Apply `function` to each tensor that has a row per sample. The result has no reports yet."""
    geometry = {name: function(rows) for name, rows in batch.geometry.items()}
    targets = {name: function(rows) for name, rows in batch.targets.items()}
    return replace(batch, indices=function(batch.indices), geometry=geometry, targets=targets, reports={})
