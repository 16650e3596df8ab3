"""Maps a function over jobs in parallel, in order.

On Linux, workers are forked. Unlike forkserver and spawn, that neither imports the user's script again nor pickles the
function, and workers share the parent's memory. Where forking is unavailable (Windows), unsafe (macOS) or forbidden (in
a daemonic process), workers are threads, which have the same properties.
"""

import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, Dataset

from sslkit.distributed.cores import count_usable_cores
from sslkit.errors import SslkitError
from sslkit.signals import STOP_SIGNALS, block_signals

_MAX_WORKERS = 16
_PR_SET_PDEATHSIG = 1  # from linux/prctl.h


def choose_worker_count(has_shared_cores: bool = False) -> int:
    """With `has_shared_cores` the CPU also trains, so workers get only half of the cores."""
    return min(count_usable_cores() // 2 if has_shared_cores else count_usable_cores() - 1, _MAX_WORKERS)


class _FunctionDataset(Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __getitem__(self, job: Any) -> Any:
        try:
            return self.function(job)
        except SslkitError as error:
            return error  # if raised, the loader would wrap the message in a traceback


def _identity(result: Any) -> Any:
    return result


def _bind_to_parent(parent_pid: int, worker_id: int) -> None:
    """Make the worker exit with its parent, and ignore stop signals from any other process.

    Schedulers and Ctrl-C signal every process. A worker that exited then would crash its rank before the checkpoint.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:  # the parent died before the call above
        os._exit(0)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def exit_on_parent_sigterm() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent_pid:
            pass
        os._exit(0)

    threading.Thread(target=exit_on_parent_sigterm, daemon=True).start()


def can_fork_workers() -> bool:
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


def map_in_workers[Job, Result](
    function: Callable[[Job], Result], jobs: Iterable[Job], workers: int, *, pin: bool = False, prefetch: int = 4
) -> Generator[Result]:
    """Compute `map(function, jobs)` in parallel.

    Args:
        function: Need not be picklable, but its jobs and results must be. Must be thread-safe.
        jobs: Read lazily: at most `workers * prefetch` jobs are started beyond the last result yielded.
        workers: The worker count. With 0, the calling thread does the work.
        pin: Whether tensors from worker processes are copied to pinned memory.
        prefetch: Jobs in flight per worker.
    """
    if not workers:
        yield from map(function, jobs)
    elif can_fork_workers():
        yield from _map_in_processes(function, jobs, workers, pin, prefetch)
    else:
        yield from _map_in_threads(function, jobs, workers, prefetch)


def _map_in_processes[Job, Result](
    function: Callable[[Job], Result], jobs: Iterable[Job], workers: int, pin: bool, prefetch: int
) -> Generator[Result]:
    # Signals stay blocked until each worker has installed its own handlers.
    with block_signals(STOP_SIGNALS), warnings.catch_warnings():
        # Python warns of locks held by other threads. Workers use neither the console, nor OpenMP, nor CUDA.
        warnings.filterwarnings("ignore", r".* is multi-threaded, use of fork\(\)", DeprecationWarning)
        loader = DataLoader(
            _FunctionDataset(function),
            batch_size=None,
            sampler=jobs,
            collate_fn=_identity,
            num_workers=workers,
            prefetch_factor=prefetch,
            pin_memory=pin,
            worker_init_fn=partial(_bind_to_parent, os.getpid()),
            multiprocessing_context="fork",
        )
        gc.freeze()  # or a worker's garbage collector would touch, and so copy, every object that it inherits
        try:
            results = iter(loader)
        finally:
            gc.unfreeze()
    for result in results:
        if isinstance(result, SslkitError):
            raise result
        yield result


def _map_in_threads[Job, Result](
    function: Callable[[Job], Result], jobs: Iterable[Job], workers: int, prefetch: int
) -> Generator[Result]:
    executor = ThreadPoolExecutor(workers, "sslkit-worker")
    pending = deque[Future[Result]]()
    try:
        for job in jobs:
            pending.append(executor.submit(function, job))
            if len(pending) > workers * prefetch:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)
