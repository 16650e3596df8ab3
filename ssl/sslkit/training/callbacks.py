"""Callbacks that any training may use."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Protocol

from torch import Tensor

from sslkit.distributed.context import DistributedContext
from sslkit.distributed.watchdog import run_watchdog
from sslkit.errors import StorageUnavailableError
from sslkit.training.checkpoint_writer import CheckpointWriter
from sslkit.training.checkpoints import Checkpoint
from sslkit.training.lock import RunLock
from sslkit.training.logs import open_logs
from sslkit.training.run_directory import MetricsRecord, RunDirectory
from sslkit.training.trainer import BatchLoader, Callback, Trainer


class StallDetection(Callback):
    def __init__(self, timeout: float | None, directory: Path) -> None:
        self._timeout = timeout
        self._directory = directory

    def activate(self, trainer: Trainer, loader: BatchLoader) -> AbstractContextManager[None]:
        return run_watchdog(trainer.context, self._timeout, self._directory)


class Checkpointing(Callback):
    def __init__(self, writer: CheckpointWriter) -> None:
        self._writer = writer

    @contextmanager
    def activate(self, trainer: Trainer, loader: BatchLoader) -> Iterator[None]:
        try:
            yield
        except StorageUnavailableError:  # the last step is being saved
            self._writer.finish()
            raise
        self._writer.finish()

    def on_log(self, record: MetricsRecord) -> None:
        self._writer.poll()

    def on_save(self, step: int, checkpoint: Checkpoint) -> None:
        self._writer.save(step, checkpoint)


class MetricsLogging(Callback):
    """Writes each record to the run's metrics file, the console, wandb and TensorBoard."""

    def __init__(
        self,
        run: RunDirectory,
        lock: RunLock,
        wandb_project: str | None,
        tensorboard: bool,
        context: DistributedContext,
    ) -> None:
        self._run = run
        self._lock = lock
        self._wandb_project = wandb_project
        self._tensorboard = tensorboard
        self._context = context

    @contextmanager
    def activate(self, trainer: Trainer, loader: BatchLoader) -> Iterator[None]:
        history = self._context.run_and_broadcast(lambda: self._run.rewind_metrics(trainer.step))
        with ExitStack() as stack:
            if self._context.is_main:
                self._write = stack.enter_context(open_logs(self._run, history, self._wandb_project, self._tensorboard))
            yield

    def on_log(self, record: MetricsRecord) -> None:
        def write() -> None:
            self._lock.check()
            self._write(record)

        self._context.run_and_broadcast(write)


class TargetTable(Protocol):
    """A tensor, or an object that reads its rows on demand."""

    def __getitem__(self, indices: Tensor, /) -> Tensor: ...


class SampleTargets(Callback):
    """Looks up `batch.targets` in tables with a row per sample. Subclasses fill the tables when training starts."""

    def __init__(self, labels: TargetTable | None = None) -> None:
        self.tables = {} if labels is None else {"labels": labels}

    def __call__(self, indices: Tensor) -> dict[str, Tensor]:
        return {name: rows[indices] for name, rows in self.tables.items()}
