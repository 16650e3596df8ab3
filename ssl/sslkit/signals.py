"""The signals that request a stop, and a context manager that blocks them."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name))
TIME_LIMIT_SIGNALS = STOP_SIGNALS[2:]


@contextmanager
def block_signals(numbers: tuple[int, ...], held: bool = True) -> Iterator[None]:
    """Block `numbers`, or unblock them if not `held`. New threads and processes inherit the mask."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK if held else signal.SIG_UNBLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
