"""A ring of shared buffers through which loader workers hand over their crops.

Workers write straight into memory that is mapped once, and optionally pinned. A new shared tensor per job would cost
page faults in two processes and a further copy to pinned memory, which limits a loader to about 1 GB/s.
"""

import math
import mmap
from contextlib import nullcontext
from functools import cache

import torch
from torch import Tensor


@cache
def _get_copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class CropRing:
    """Each slot holds one job's crops: for each group, a (rows, C, size, size) tensor with channels last.

    Create it before the workers are forked. Only the parent calls anything but `get_slot`.
    """

    def __init__(
        self,
        slot_count: int,
        shapes: dict[str, tuple[int, int, int]],
        dtype: torch.dtype,
        device: torch.device,
        pin_memory: bool,
    ) -> None:
        """`shapes` holds each group's rows per slot, channel count and crop size."""
        self.slot_count = slot_count
        self._device = device
        self._pin_memory = pin_memory
        self._buffers: dict[str, Tensor] = {}
        for name, (rows, channels, size) in shapes.items():
            shape = slot_count, rows, size, size, channels
            memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize)  # anonymous and shared, so not in /dev/shm
            self._buffers[name] = torch.frombuffer(memory, dtype=dtype).view(shape).permute(0, 1, 4, 2, 3)
        self._pinned: list[Tensor] = []
        self._uploads: dict[int, torch.cuda.Event] = {}

    def get_slot(self, slot: int) -> dict[str, Tensor]:
        return {name: buffer[slot] for name, buffer in self._buffers.items()}

    def wait_until_free(self, slot: int) -> None:
        if slot in self._uploads:
            self._uploads.pop(slot).synchronize()

    def allocate_batch(self, rows: dict[str, int]) -> dict[str, Tensor]:
        """Empty tensors on the device, for `copy_slot` to fill."""
        with torch.cuda.stream(_get_copy_stream(self._device)) if self._device.type == "cuda" else nullcontext():
            return {
                name: torch.empty(
                    (rows[name], *buffer.shape[2:]),
                    dtype=buffer.dtype,
                    device=self._device,
                    memory_format=torch.channels_last,
                )
                for name, buffer in self._buffers.items()
            }

    def copy_slot(self, slot: int, destinations: dict[str, Tensor]) -> None:
        """To a GPU, the copy runs on a stream of its own, where it overlaps the previous step."""
        if self._device.type != "cuda":
            self._copy(slot, destinations)
            return
        if self._pin_memory:
            self._pin()
        stream = _get_copy_stream(self._device)
        with torch.cuda.stream(stream):
            self._copy(slot, destinations)
        self._uploads[slot] = stream.record_event()

    def finish_batch(self, batch: dict[str, Tensor]) -> None:
        """Make the current stream wait for the copies into `batch`."""
        if self._device.type == "cuda":
            current = torch.cuda.current_stream(self._device)
            current.wait_stream(_get_copy_stream(self._device))
            for crops in batch.values():
                crops.record_stream(current)

    def close(self) -> None:
        for slot in list(self._uploads):
            self.wait_until_free(slot)
        while self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._pinned.pop().data_ptr())

    def _copy(self, slot: int, destinations: dict[str, Tensor]) -> None:
        for name, crops in self.get_slot(slot).items():
            destinations[name].copy_(crops[: len(destinations[name])], non_blocking=True)

    def _pin(self) -> None:
        """On first use, which is after the fork: a driver may keep pinned pages from child processes."""
        for buffer in () if self._pinned else self._buffers.values():
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0))
            self._pinned.append(buffer)
