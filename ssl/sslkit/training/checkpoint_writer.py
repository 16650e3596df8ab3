"""Saves checkpoints from all processes, and large ones in the background."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from sslkit.distributed.context import DistributedContext
from sslkit.distributed.shards import get_local, get_shard_position, is_sharded
from sslkit.training.checkpoints import Checkpoint, CheckpointStore

MIN_BACKGROUND_BYTES = 2**26  # a smaller checkpoint is written in less time than a few steps take


class CheckpointWriter:
    """Every process calls each method, at the same steps."""

    def __init__(
        self,
        checkpoints: CheckpointStore,
        context: DistributedContext,
        check_ownership: Callable[[], None] = lambda: None,
    ) -> None:
        """`check_ownership` runs on the first process before any write, and raises if another job has the directory."""
        self._checkpoints = checkpoints
        self._context = context
        self._check_ownership = check_ownership
        self._pending: tuple[int, Future[None]] | None = None

    def save(self, step: int, checkpoint: Checkpoint) -> None:
        """Training waits only for the copy to host memory. Unsharded tensors and the state are the first process's."""
        self.finish()
        self._context.run_and_broadcast(self._check_ownership)
        sharded = {name: value for name, value in checkpoint.tensors.items() if is_sharded(value)}
        index, count = get_shard_position(next(iter(sharded.values()))) if sharded else (0, 0)
        parts: list[tuple[Checkpoint, tuple[int, int] | None]] = []
        if self._context.rank < count:  # the other nodes hold replicas
            parts.append((Checkpoint(_copy_to_host(sharded), {}), (index, count)))
        if self._context.is_main:
            unsharded = {name: value for name, value in checkpoint.tensors.items() if name not in sharded}
            parts.append((Checkpoint(_copy_to_host(unsharded), checkpoint.state | {"shard_count": count}), None))

        def write() -> None:
            for part, shard in parts:
                self._checkpoints.write_pending(step, part, shard)

        executor = ThreadPoolExecutor(1, "sslkit-checkpoint")
        self._pending = step, executor.submit(write)
        executor.shutdown(wait=False)
        byte_count = sum(value.nbytes for part, _ in parts for value in part.tensors.values())
        if not self._context.any(byte_count >= MIN_BACKGROUND_BYTES)[0]:
            self.finish()

    def poll(self) -> None:
        """Commit the pending checkpoint if all its parts are written."""
        if self._pending and not self._context.any(not self._pending[1].done())[0]:
            self.finish()

    def finish(self) -> None:
        """Wait for the pending checkpoint, and commit it. Raises on every process if any write failed."""
        if self._pending:
            step, future = self._pending
            self._pending = None
            self._context.run_and_all_gather(future.result)
            self._context.run_and_broadcast(lambda: self._checkpoints.commit(step))


def _copy_to_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: get_local(value).detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, value in tensors.items()
    }
