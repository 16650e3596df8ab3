"""Splits preprocessed images into batches for a frozen encoder."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sslkit.encoders.encoder import Preprocessing

_PIXELS_PER_BATCH = {"cpu": 2**18, "cuda": 2**22}


def choose_inference_batch_size(preprocessing: Preprocessing, device: torch.device) -> int:
    return max(16, min(512, _PIXELS_PER_BATCH[device.type] // preprocessing.size**2))


def iterate_input_batches(images: Tensor, preprocessing: Preprocessing, device: torch.device) -> Iterator[Tensor]:
    for part in images.split(choose_inference_batch_size(preprocessing, device)):
        inputs = preprocessing.normalise(part.to(device, non_blocking=True))
        yield inputs.contiguous(memory_format=torch.channels_last)
