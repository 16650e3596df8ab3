"""Turns Ctrl-C, scheduler signals and the job's deadline into a stop request, which the trainer checks each step."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from sslkit.console import is_first_process
from sslkit.signals import STOP_SIGNALS, block_signals
from sslkit.training.trainer import BatchLoader, Callback, Trainer

_DUPLICATE_SIGNAL_SECONDS = 2  # a launcher passes on the Ctrl-C that the terminal has already delivered


class StopRequest(Callback):
    def __init__(self) -> None:
        self._signalled_at: float | None = None
        self._deadline = float(os.environ.get("SSLKIT_STOP_AT") or math.inf)

    def should_stop(self) -> bool:
        return self._signalled_at is not None or time.time() >= self._deadline

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._signalled_at is None:
            self._signalled_at = time.monotonic()
            if number == signal.SIGINT and is_first_process():  # not print, which the signal may have interrupted
                os.write(2, b"\nSaving after this step. Press Ctrl-C again to quit without saving.\n")
        elif number == signal.SIGINT and time.monotonic() - self._signalled_at > _DUPLICATE_SIGNAL_SECONDS:
            raise KeyboardInterrupt

    @contextmanager
    def activate(self, trainer: Trainer, loader: BatchLoader) -> Iterator[None]:
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            with block_signals(numbers, held=False):
                yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
