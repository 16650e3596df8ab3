"""Measures training time, and how much of it the device spends waiting for data."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import torch


class StepTimer:
    """Runs during steps, and pauses for logging, evaluation and saving."""

    def __init__(self, device: torch.device, step: int, seconds: float) -> None:
        self.device = device
        self.step = step
        self.seconds = seconds
        self.seconds_per_step = 0.0
        self.previous_seconds_per_step = 0.0
        self.data_wait_fraction = 0.0
        self._waited_seconds = 0.0
        self._wait_events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []
        self.start()

    def start(self) -> None:
        self._started_at = perf_counter()

    @contextmanager
    def measure_data_wait(self) -> Iterator[None]:
        """On CUDA, events measure the gap in the device's queue: the host may wait while the device is still busy."""
        if self.device.type != "cuda":
            started_at = perf_counter()
            try:
                yield
            finally:
                self._waited_seconds += perf_counter() - started_at
            return
        if self._wait_events:  # keeps the host one step ahead at most, which bounds the batches in device memory
            self._wait_events[-1][1].synchronize()
        before, after = (torch.cuda.Event(enable_timing=True, blocking=True) for _ in range(2))
        before.record()
        yield
        after.record()
        self._wait_events.append((before, after))

    def record_interval(self, step: int) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        elapsed = perf_counter() - self._started_at
        waited = self._waited_seconds + sum(before.elapsed_time(after) for before, after in self._wait_events) / 1000
        self.previous_seconds_per_step = self.seconds_per_step
        self.seconds_per_step = elapsed / (step - self.step)
        self.data_wait_fraction = waited / elapsed
        self.step = step
        self.seconds += elapsed
        self._waited_seconds = 0.0
        self._wait_events.clear()
