"""Lowers the micro-batch until a step fits in device memory."""

import gc
from copy import copy
from math import ceil

import torch

from sslkit.distributed.parallelism import Parallelism
from sslkit.distributed.sync_batchnorm import use_local_statistics
from sslkit.errors import TrainingError
from sslkit.methods import Progress
from sslkit.training.gradients import GradientComputer
from sslkit.views.view import Samples

_HEADROOM = 0.03  # of the device's memory, for fragmentation and the next batch


def find_micro_batch(gradients: GradientComputer, samples: Samples, reserved_bytes: int) -> int:
    """The most samples per pass that fit on every process, by halving. Nothing about the model changes.

    Each process tries alone: running out of memory inside a collective would leave the others waiting.
    `reserved_bytes` stands for what the first update will allocate.
    """
    trial = copy(gradients)
    trial.context = gradients.context.as_single_process()
    trial.parallelism = Parallelism()

    def find_locally() -> int:
        trial.micro_batch = size = len(samples.indices)
        while not _fits_in_memory(trial, samples, reserved_bytes):
            if size == 1:
                raise TrainingError(
                    "Out of memory with one sample per pass. Set runtime.activation_checkpointing=true, or on several "
                    "GPUs, runtime.parallelism=fsdp."
                )
            trial.micro_batch = size = ceil(size / 2)
        return size

    return min(gradients.context.run_and_all_gather(find_locally))


def _fits_in_memory(gradients: GradientComputer, samples: Samples, reserved_bytes: int) -> bool:
    device = gradients.context.device
    if device.type == "cuda":
        reserved_bytes += int(_HEADROOM * torch.cuda.get_device_properties(device).total_memory)
    try:
        _allocation = torch.empty(reserved_bytes, dtype=torch.uint8, device=device)
        with use_local_statistics(gradients.method), gradients.keep_buffers():
            # At the end of the schedule, views are largest and nothing is frozen.
            gradients(samples, Progress(0, 1, 1.0))
    except torch.OutOfMemoryError:
        fits = False
    else:
        fits = True
    _allocation = torch.empty(0)
    gradients.method.zero_grad()
    gc.collect()
    torch.cuda.empty_cache()
    return fits
