"""Writes metrics records to the run directory, the console and optionally wandb and TensorBoard."""

import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sslkit.console import logger, show_progress
from sslkit.errors import InputError
from sslkit.training.run_directory import MetricsRecord, RunDirectory


def check_loggers_are_installed(wandb_project: str | None, tensorboard: bool) -> None:
    for library, is_used in (("wandb", wandb_project), ("tensorboard", tensorboard)):
        if is_used and not find_spec(library):
            raise InputError(f"Logging to {library} needs its library: pip install {library}")


@contextmanager
def open_logs(
    run: RunDirectory, history: list[MetricsRecord], wandb_project: str | None, tensorboard: bool
) -> Iterator[Callable[[MetricsRecord], None]]:
    """Yield the function that logs a row, for a run that has logged `history` so far."""
    with ExitStack() as stack:
        senders = [stack.enter_context(_open_wandb(run, wandb_project, history))] if wandb_project else []
        if tensorboard:
            senders.append(stack.enter_context(_open_tensorboard(run, history)))
        show = stack.enter_context(show_progress("training"))

        def log(record: MetricsRecord) -> None:
            run.append_metrics(record)
            for send in senders:
                send(record)
            if "val_knn" in record:
                logger.info(f"step {record['step']}: kNN accuracy on --val is {record['val_knn']:.1%}")
            if record["step"]:
                show(record["step"] / record["total_steps"], _format_record(record))

        yield log


def _format_record(record: MetricsRecord) -> str:
    left = timedelta(seconds=round(record["seconds_left"]))
    return (
        f"step {record['step']}/{record['total_steps']}  loss {record['loss']:.3f}  "
        f"{record['samples_per_second']:,.0f} samples/s  {left} left"
    )


@contextmanager
def _open_tensorboard(run: RunDirectory, history: list[MetricsRecord]) -> Iterator[Callable[[MetricsRecord], None]]:
    """Writes `history` anew, since a killed job's file may lack rows, or hold those of steps that run again."""
    from torch.utils.tensorboard import SummaryWriter

    for earlier in run.tensorboard_directory.glob("events.out.tfevents.*"):
        earlier.unlink()
    # `purge_step` makes an open TensorBoard drop what it has read of the earlier files.
    with SummaryWriter(str(run.tensorboard_directory), purge_step=0, flush_secs=10) as writer:

        def send(record: MetricsRecord) -> None:
            for name in record.keys() - {"step"}:
                writer.add_scalar(name, record[name], int(record["step"]))

        for record in history:
            send(record)
        yield send


@contextmanager
def _open_wandb(
    run: RunDirectory, project: str, history: list[MetricsRecord]
) -> Iterator[Callable[[MetricsRecord], None]]:
    import wandb

    config: Any = run.read_config()
    options = {"project": project, "name": run.path.name, "id": config["run"]["id"], "dir": run.path, "config": config}
    try:
        session = wandb.init(**options, resume="allow")
    except wandb.Error as error:
        logger.warning(f"wandb logs offline, because it did not start: {str(error).splitlines()[0]}")
        wandb.teardown()
        session = wandb.init(**options, mode="offline")
    first_unsent: float = session.step  # 0 again when offline, where wandb cannot resume: each restart then gets it all

    def send(record: MetricsRecord) -> None:
        nonlocal first_unsent
        if record["step"] >= first_unsent:
            try:
                session.log(record, step=int(record["step"]), commit=True)
            except Exception as error:  # its service process ends on SIGTERM, and the run must still save
                logger.warning(f"wandb has stopped logging, and gets the remaining rows on a resume: {error}")
                first_unsent = math.inf

    try:
        for record in history:
            send(record)
        for earlier in run.path.glob(f"wandb/offline-run-*-{session.id}*"):  # `wandb sync` must find one history
            if earlier.name != Path(session.dir).parent.name:
                shutil.rmtree(earlier)
        yield send
    finally:
        with suppress(Exception):  # as in `send`
            session.finish()
