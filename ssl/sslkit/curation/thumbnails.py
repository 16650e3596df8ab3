"""Small copies of images, on which near-duplicates are found and confirmed. They depend on no encoder."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslkit.console import show_progress
from sslkit.data.images import standalone
from sslkit.data.images.decode_options import DecodeError
from sslkit.data.sources import Source
from sslkit.data.workers import map_in_workers
from sslkit.distributed.cores import count_usable_cores

SIZE = 32
COLOUR_GRID = 3
_LEVELS_PER_STD = 28
_IMAGES_PER_JOB = 256
_MAX_STACKED_VALUES = 2**15  # larger images are reduced one by one


@dataclass(frozen=True)
class Thumbnails:
    """Each image is resized to a square. An unreadable one has NaN colours."""

    patterns: Tensor  # (N, SIZE, SIZE) int8: its standardised brightness
    colours: Tensor  # (N, 3, COLOUR_GRID, COLOUR_GRID), in the file's values, or in [0, 1] for grey and RGB
    contrasts: Tensor  # (N,): the standard deviation of its brightness

    def __len__(self) -> int:
        return len(self.patterns)

    def __getitem__(self, rows: Tensor) -> "Thumbnails":
        return Thumbnails(self.patterns[rows], self.colours[rows], self.contrasts[rows])

    def estimate_noise(self) -> Tensor:
        """What rounding and compression may add, in the units of `colours`: about one of 255 levels."""
        brightness = self.colours.abs().amax((1, 2, 3))
        return brightness.clamp_min(float(brightness.nan_to_num(0).max() <= 1)) / 255

    def to_pattern_units(self, values: Tensor) -> Tensor:
        return _LEVELS_PER_STD * values / self.contrasts.clamp_min(1e-30)

    @staticmethod
    def concatenate(parts: list["Thumbnails"]) -> "Thumbnails":
        return Thumbnails(
            *(torch.cat(tensors) for tensors in zip(*(vars(part).values() for part in parts), strict=True))
        )

    @staticmethod
    def from_images(images: Tensor) -> "Thumbnails":
        """From (N, 3, SIZE, SIZE) floats."""
        grey = images.mean(1)
        contrasts, means = torch.std_mean(grey, (1, 2), keepdim=True)
        standardised = torch.where(contrasts > 1e-5 * means.abs(), (grey - means) / contrasts, 0)
        patterns = (_LEVELS_PER_STD * standardised).round().clamp(-127, 127).to(torch.int8)
        return Thumbnails(patterns, F.adaptive_avg_pool2d(images, COLOUR_GRID), contrasts.flatten())


def _resize_images(images: list[np.ndarray]) -> Tensor:
    """Equally shaped (H, W, C) arrays to (N, 3, SIZE, SIZE). More than three channels are averaged in three runs."""
    batch = torch.from_numpy(np.stack(images).astype(np.float32, copy=False)).permute(0, 3, 1, 2)
    if images[0].dtype == np.uint8:
        batch /= 255
    elif not batch.isfinite().all():
        batch = batch.where(batch.isfinite(), batch.nanmean((2, 3), keepdim=True)).nan_to_num(0, 0, 0)
    resized = F.interpolate(batch, (SIZE, SIZE), mode="bilinear", antialias=True)
    return resized if resized.shape[1] == 3 else F.adaptive_avg_pool3d(resized, (3, SIZE, SIZE))


def _read_thumbnails(source: Source, indices: range) -> list[np.ndarray]:
    images = torch.full((len(indices), 3, SIZE, SIZE), torch.nan)
    small = defaultdict[object, dict[int, np.ndarray]](dict)
    for row, index in enumerate(indices):
        try:
            pixels = source.open_raster(index, 3 * SIZE).read_sample()
        except DecodeError:  # reported when the image is embedded
            continue
        pixels = standalone.fill_invalid(pixels)
        if pixels.shape[2] in (1, 3) and (exact := standalone.to_exact_8_bits(pixels)) is not None:
            pixels = exact
        if pixels.size <= _MAX_STACKED_VALUES:
            small[pixels.shape, pixels.dtype][row] = pixels
        else:
            images[row] = _resize_images([pixels])[0]
    for batch in small.values():
        images[list(batch)] = _resize_images(list(batch.values()))
    return [tensor.numpy() for tensor in vars(Thumbnails.from_images(images)).values()]


def compute_thumbnails(source: Source) -> Thumbnails:
    jobs = [range(len(source))[start : start + _IMAGES_PER_JOB] for start in range(0, len(source), _IMAGES_PER_JOB)]
    workers = min(count_usable_cores(), len(jobs) // 4)
    parts = []
    with show_progress("finding copies") as show:
        for job, arrays in zip(jobs, map_in_workers(partial(_read_thumbnails, source), jobs, workers), strict=True):
            parts.append(Thumbnails(*map(torch.from_numpy, arrays)))
            if job.stop < len(source):
                show(job.stop / len(source), f"{job.stop:,} images from {source.location}")
    return Thumbnails.concatenate(parts)
