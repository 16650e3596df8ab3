"""Trains a probe's head with the `Trainer`, resumably if it has a directory."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sslkit.console import logger, show_progress
from sslkit.data.cache import get_cache_directory
from sslkit.distributed.context import DistributedContext
from sslkit.distributed.parallelism import Parallelism, Replicated
from sslkit.distributed.watchdog import STALL_TIMEOUT
from sslkit.errors import Stopped
from sslkit.methods import Task
from sslkit.training.callbacks import Checkpointing, StallDetection
from sslkit.training.checkpoint_writer import CheckpointWriter
from sslkit.training.checkpoints import CheckpointStore
from sslkit.training.gradients import GradientComputer
from sslkit.training.hardware import Precision
from sslkit.training.lock import RunLock
from sslkit.training.optimizers import OptimizerSettings
from sslkit.training.run_directory import MetricsRecord
from sslkit.training.stopping import StopRequest
from sslkit.training.trainer import BatchLoader, Callback, RunLength, Trainer, TrainerSettings


def train_head(
    task: Task,
    loader: BatchLoader,
    length: RunLength,
    optimizer: OptimizerSettings,
    precision: Precision,
    context: DistributedContext,
    *,
    title: str,
    micro_batch: int | None = None,
    directory: Path | None = None,
) -> None:
    """Train `task` in place. With a `directory`, it saves there, stops on a signal, and resumes."""
    task.to(context.device).train()
    parallelism = Replicated(task, context) if context.size > 1 else Parallelism()
    callbacks: list[Callback] = [StallDetection(STALL_TIMEOUT, directory or get_cache_directory()), _ProgressBar(title)]
    if directory:
        callbacks += [StopRequest(), Checkpointing(CheckpointWriter(CheckpointStore(directory), context))]
    gradients = GradientComputer(task, context, parallelism, precision, micro_batch=micro_batch)
    trainer = Trainer(gradients, optimizer, length, TrainerSettings(evaluations=1), callbacks)
    with ExitStack() as stack:
        if directory:
            context.run_on_main(lambda: stack.enter_context(RunLock(directory.with_name(f"{directory.name}.lock"))))
            trainer.resume(CheckpointStore(directory))
        if not trainer.is_finished:
            if trainer.step:
                logger.info(f"Resuming the {title} at step {trainer.step:,}.")
            trainer.run(loader)
    if not trainer.is_finished:
        raise Stopped(f"Stopped and saved the {title} at step {trainer.step:,}. Run the same command again to resume.")
    task.requires_grad_(False).eval()


class _ProgressBar(Callback):
    def __init__(self, title: str) -> None:
        self._title = title

    @contextmanager
    def activate(self, trainer: Trainer, loader: BatchLoader) -> Iterator[None]:
        with show_progress(self._title) as self._show:
            yield

    def on_log(self, record: MetricsRecord) -> None:
        if record["step"]:
            self._show(record["step"] / record["total_steps"], f"step {record['step']:,}/{record['total_steps']:,}")
