"""Messages and progress bars. Messages go through the `sslkit` logger, whose level `--quiet` and `--verbose` set."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

PLAIN_LINE_SECONDS = 10


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


class _ConsoleHandler(logging.Handler):
    """Warnings go to stderr from every process, and the rest to stdout from the first.

    rich's own handler would wrap lines, which breaks the commands and tables that messages hold.
    """

    def emit(self, record: logging.LogRecord) -> None:
        from rich.console import Console

        is_warning = record.levelno >= logging.WARNING
        if is_warning or is_first_process():
            prefix = "warning: " if is_warning else ""
            console = Console(file=sys.stderr if is_warning else sys.stdout, force_jupyter=False)
            console.out(prefix + record.getMessage(), style="yellow" if is_warning else None, highlight=False)


logger = logging.getLogger("sslkit")
logger.addHandler(_ConsoleHandler())
logger.setLevel(logger.level or logging.INFO)
logger.propagate = False


@contextmanager
def show_progress(title: str) -> Iterator[Callable[[float, str], None]]:
    """Yield `show(fraction done, text)`: a bar on a terminal, a plain line now and then elsewhere."""
    if sys.stdout.isatty() and is_first_process() and logger.isEnabledFor(logging.INFO):
        from rich.progress import BarColumn, Progress, TextColumn

        with Progress(title, BarColumn(20), TextColumn("{task.description}", markup=False)) as bar:
            task = bar.add_task("", total=1)
            yield lambda done, text: bar.update(task, completed=done, description=text)
        return

    last_line = monotonic()

    def show(done: float, text: str) -> None:
        nonlocal last_line
        if done >= 1 or monotonic() - last_line >= PLAIN_LINE_SECONDS:
            last_line = monotonic()
            logger.info(f"{title} {done:4.0%}  {text}")

    yield show
