"""Ends a process whose training has stalled, and names the rank that the others wait for."""

import json
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from sslkit.distributed.context import DistributedContext
from sslkit.errors import InfrastructureError
from sslkit.outcomes import record_outcome

STALL_TIMEOUT = 600  # seconds, by default
_POLL_COUNT = 20  # per timeout
_COMPILER_FILES = ("convert_frame.py", "compile_fx.py")  # torch.compile may work for longer than any step
_PACKAGE = str(Path(__file__).parents[1])


@contextmanager
def run_watchdog(context: DistributedContext, timeout: float | None, directory: Path) -> Iterator[None]:
    """Exit if `context.record_heartbeat` is not called for `timeout` seconds.

    Each rank then writes a report of its stack to the shared `directory`.
    """
    if timeout is None:
        yield
        return
    token = context.run_and_broadcast(lambda: os.urandom(4).hex())
    report_paths = [directory / f".stall-{token}-{rank}" for rank in range(context.size)]
    ended = threading.Event()
    training_thread = threading.get_ident()

    def watch() -> None:
        # Polls are counted instead of seconds, so that suspending a job or a laptop does not trigger the timeout.
        heartbeat_count = context.heartbeat_count
        silent_polls = 0
        while not ended.wait(timeout / _POLL_COUNT):
            heartbeat_count, silent_polls = (
                context.heartbeat_count,
                silent_polls + 1 if context.heartbeat_count == heartbeat_count else 0,
            )
            if silent_polls == _POLL_COUNT:
                stack = traceback.extract_stack(sys._current_frames()[training_thread])
                if not any(Path(frame.filename).name in _COMPILER_FILES for frame in stack):
                    _abort_process(context.rank, report_paths, stack, timeout)
                silent_polls = 0

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()  # after a timeout, secondary errors must not be reported instead of the stall


def _abort_process(rank: int, report_paths: list[Path], stack: traceback.StackSummary, timeout: float) -> None:
    """The stalled thread may never run again, so this one has to end the process."""
    try:
        record_outcome(InfrastructureError.outcome)
        with suppress(OSError):
            report_paths[rank].parent.mkdir(exist_ok=True)
            report_paths[rank].write_text(json.dumps(_describe_stack(stack)))
        wait_seconds = min(timeout, 120)
        _wait_until(lambda: None not in map(_read_report, report_paths), wait_seconds)
        reports = [_read_report(path) for path in report_paths]
        printed_marker = report_paths[0].with_suffix(".told")
        if rank == next((number for number, report in enumerate(reports) if report), rank):
            print(f"error: No progress for {timeout:g} s. {_describe_stall(reports)}", file=sys.stderr, flush=True)
            with suppress(OSError):
                printed_marker.touch()
        # An exit closes the connections, which would end the printing rank before it prints.
        _wait_until(printed_marker.exists, wait_seconds)
        for child in psutil.Process().children(recursive=True):
            child.kill()
    finally:
        os._exit(InfrastructureError.exit_status)


def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)


def _describe_stack(stack: traceback.StackSummary) -> dict[str, Any]:
    files = [Path(frame.filename).as_posix() for frame in stack]
    sslkit_frame = next(frame for frame in reversed(stack) if frame.filename.startswith(_PACKAGE))
    locations = dict.fromkeys(
        f"{entry.name} ({Path(entry.filename).name}:{entry.lineno})" for entry in (stack[-1], sslkit_frame)
    )
    return {
        "host": socket.gethostname(),
        "waits_for_others": any("/torch/distributed/" in file for file in files),
        "location": ", under ".join(locations),
    }


def _read_report(path: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads(path.read_text()))
    except (OSError, ValueError):
        return None


def _describe_stall(reports: list[dict[str, Any] | None]) -> str:
    problems = [f"Rank {rank} is frozen or unreachable." for rank, report in enumerate(reports) if not report] or [
        f"Rank {rank} on {report['host']} is stuck in {report['location']}."
        for rank, report in enumerate(reports)
        if report and not report["waits_for_others"]
    ]
    problem = " ".join(problems[:8]) or "All ranks wait for each other, so the network may have failed."
    return f"{problem} The same command resumes from the last checkpoint. The limit is runtime.stall_timeout."
