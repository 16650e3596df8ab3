"""The cropping stage: in loader workers, or on the device for a dataset that fits there."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, cycle
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sslkit.console import show_progress
from sslkit.data.images.decode_options import DecodeError
from sslkit.data.images.training_images import BlankTileError, TrainingImages
from sslkit.data.sampler import SampleOrder
from sslkit.data.skipping import SkippedSamples, build_unreadable_error
from sslkit.data.workers import can_fork_workers, map_in_workers
from sslkit.errors import InputError
from sslkit.randomness import Keys
from sslkit.transfers import copy_to_device
from sslkit.views.crop_ring import CropRing
from sslkit.views.crops import BatchCropper, compute_crop_boxes, crop_image, resize_images, sample_crop_parameters
from sslkit.views.custom import ImageTransform, preserve_global_generators
from sslkit.views.view import View

_REPLACEMENT_ATTEMPTS = 500
_IMAGES_PER_JOB = 32
_BYTES_PER_JOB = 2**25  # these bound the prefetched memory, whatever the batch size
_PREFETCH = 3  # jobs per worker
_SPARE_SLOTS = 8  # in the ring, beyond the jobs in flight, so that a slot's upload ends before its reuse
_PRELOADED_VALUES = 2**21  # per job


@dataclass(frozen=True)
class ViewGroup:
    name: str
    view: View
    size: int  # pixels

    def derive_keys(self, sample_keys: Keys) -> Keys:
        return sample_keys.fork(self.name).split(self.view.count)


def compute_min_decode_size(groups: list[ViewGroup]) -> int:
    """An image with a shorter side this long never has a crop enlarged."""
    return max(
        math.ceil(group.size / math.sqrt(group.view.scale[0] * min(group.view.ratio[0], 1 / group.view.ratio[1])))
        for group in groups
    )


class CropBatch(NamedTuple):
    """N samples after the first stage."""

    indices: Tensor
    crops: dict[str, Tensor]  # (N * count, C, size, size), uint8 or floats in [0, 1]
    boxes: dict[str, Tensor]  # (N * count, 4): top, left, height and width as fractions of the image


class _CropJob(NamedTuple):
    step: int
    positions: range  # in the global batch
    indices: np.ndarray
    slot: int  # of the ring


class _CropResult(NamedTuple):
    """Arrays, because each tensor from a worker would need its own shared memory segment."""

    slot: int
    indices: np.ndarray  # with replacements for unreadable samples
    boxes: dict[str, np.ndarray]
    unreadable: dict[int, str]


def _iterate_replacements(key: Keys, samples: int) -> Iterator[int]:
    """The samples to try, in turn, in place of an unreadable one."""
    yield from (key.fork("replacement").split(_REPLACEMENT_ATTEMPTS).values % samples).tolist()


def _normalise_boxes(boxes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return (boxes / np.tile(sizes, 2)).astype(np.float32)


def _to_batch(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(pixels).unsqueeze(0).permute(0, 3, 1, 2)


class WorkerCropLoader:
    """Loader workers decode each image once and cut all its views. With `stay_on_host`, they take no device memory."""

    def __init__(
        self,
        source: TrainingImages,
        groups: list[ViewGroup],
        order: SampleOrder,
        device: torch.device,
        workers: int,
        stay_on_host: bool = False,
        pin_memory: bool = False,
    ) -> None:
        self.source = source
        self.groups = groups
        self.order = order
        self.transforms = {group.name: ImageTransform(group.view.transform) for group in groups if group.view.transform}
        # Threads would share the global generators that a transform draws from.
        self.workers = 0 if self.transforms and not can_fork_workers() else workers
        self.device = torch.device("cpu") if stay_on_host else device
        self.pin_memory = pin_memory
        self.min_size = compute_min_decode_size(groups)
        sample_bytes = (
            source.dtype.itemsize
            * source.input_spec.channels
            * sum(group.view.count * group.size**2 for group in groups)
        )
        self.job_size = max(1, min(_IMAGES_PER_JOB, _BYTES_PER_JOB // sample_bytes))

    def iterate_batches(self, first_step: int, positions: range) -> Generator[CropBatch]:
        parts = [slice(start, start + self.job_size) for start in range(0, len(positions), self.job_size)]
        ring = self._build_ring(len(positions[parts[0]]))

        def generate_jobs() -> Iterator[_CropJob]:
            slots = cycle(range(ring.slot_count))
            for step in count(first_step):
                for part, slot in zip(parts, slots, strict=False):
                    ring.wait_until_free(slot)
                    yield _CropJob(step, positions[part], self.order.get_indices(step, positions[part]), slot)

        skipped = SkippedSamples(self.source, len(self.source))
        results = map_in_workers(partial(self._crop, ring), generate_jobs(), self.workers, prefetch=_PREFETCH)
        with closing(ring), closing(results):
            while True:
                crops = ring.allocate_batch({group.name: len(positions) * group.view.count for group in self.groups})
                by_sample = {name: rows.unflatten(0, (len(positions), -1)) for name, rows in crops.items()}
                finished = []
                for part, result in zip(parts, results, strict=False):
                    skipped.add(result.unreadable)
                    ring.copy_slot(result.slot, {name: rows[part].flatten(0, 1) for name, rows in by_sample.items()})
                    finished.append(result)
                ring.finish_batch(crops)
                indices = np.concatenate([result.indices for result in finished])
                boxes = {name: np.concatenate([result.boxes[name] for result in finished]) for name in crops}
                yield CropBatch(
                    torch.from_numpy(indices), crops, {name: torch.from_numpy(boxes[name]) for name in crops}
                )

    def _build_ring(self, samples_per_job: int) -> CropRing:
        slot_count = self.workers * _PREFETCH + (_SPARE_SLOTS if self.device.type == "cuda" else 1)
        channels = self.source.input_spec.channels
        shapes = {group.name: (samples_per_job * group.view.count, channels, group.size) for group in self.groups}
        return CropRing(slot_count, shapes, getattr(torch, self.source.dtype.name), self.device, self.pin_memory)

    def _crop(self, ring: CropRing, job: _CropJob) -> _CropResult:
        """In a worker: decode the job's images, and write their crops to its slot."""
        keys = Keys.at(self.order.seed, job.step, job.positions)
        draws = {
            group.name: np.split(sample_crop_parameters(group.view, group.derive_keys(keys)), len(keys))
            for group in self.groups
        }
        destinations = {name: iter(crops.split(1)) for name, crops in ring.get_slot(job.slot).items()}
        boxes: dict[str, list[np.ndarray]] = {group.name: [] for group in self.groups}
        indices = []
        sizes = []
        unreadable = dict[int, str]()
        for row, index in enumerate(job.indices.tolist()):
            index, image = self._read(index, keys[row : row + 1], unreadable)
            indices.append(index)
            sizes.append(np.array([image.shape[2:]]))
            for group in self.groups:
                boxes[group.name].append(compute_crop_boxes(group.view, draws[group.name][row], sizes[-1]))
                for crop in crop_image(image, boxes[group.name][-1], group.size, group.view.interpolation):
                    next(destinations[group.name]).copy_(crop)
        if self.transforms:
            self._apply_transforms(ring.get_slot(job.slot), keys)
        fractions = {
            name: _normalise_boxes(np.stack(rows), np.stack(sizes)).reshape(-1, 4) for name, rows in boxes.items()
        }
        return _CropResult(job.slot, np.array(indices), fractions, unreadable)

    def _apply_transforms(self, crops: dict[str, Tensor], keys: Keys) -> None:
        with preserve_global_generators():
            for group in self.groups:
                if group.name in self.transforms:
                    seeds = group.derive_keys(keys).fork("transform").values.tolist()
                    for crop, seed in zip(crops[group.name].split(1), seeds, strict=False):
                        crop.copy_(self.transforms[group.name](crop, seed))

    def _read(self, index: int, key: Keys, unreadable: dict[int, str]) -> tuple[int, Tensor]:
        reasons: dict[int, str] = {}
        for candidate in chain([index], _iterate_replacements(key, len(self.source))):
            try:
                return candidate, _to_batch(self.source.read(candidate, self.min_size))
            except DecodeError as error:
                reasons[candidate] = str(error)
                if not isinstance(error, BlankTileError):
                    unreadable[candidate] = str(error)
        raise build_unreadable_error(self.source, reasons, f"{_REPLACEMENT_ATTEMPTS} in a row")


class DeviceCropLoader:
    """Keeps every image on the device, each in the corner of a square canvas, and cuts whole batches there."""

    def __init__(
        self,
        source: TrainingImages,
        groups: list[ViewGroup],
        order: SampleOrder,
        device: torch.device,
        workers: int,
        canvas: int,
        dtype: torch.dtype,
    ) -> None:
        self.source = source
        self.groups = groups
        self.order = order
        self.canvas = canvas
        self.dtype = dtype
        self.sizes = np.zeros((len(source), 2), np.int64)  # 0 marks an unreadable image
        self.images = self._preload(workers, device)
        self.croppers = {
            group.name: BatchCropper(canvas, group.size, device, dtype, group.view.interpolation) for group in groups
        }

    def iterate_batches(self, first_step: int, positions: range) -> Generator[CropBatch]:
        device = self.images.device
        for step in count(first_step):
            keys = Keys.at(self.order.seed, step, positions)
            indices = self.order.get_indices(step, positions)
            for row in np.flatnonzero(self.sizes[indices, 0] == 0).tolist():
                usable = (i for i in _iterate_replacements(keys[row : row + 1], len(self.source)) if self.sizes[i, 0])
                indices[row] = next(usable, self.sizes[:, 0].argmax())
            images = self.images.index_select(0, torch.from_numpy(indices).to(device, non_blocking=True)).to(self.dtype)
            if self.images.dtype == torch.uint8:
                images.mul_(1 / 255)
            batch = CropBatch(torch.from_numpy(indices), {}, {})
            for group in self.groups:
                sizes = self.sizes[indices].repeat(group.view.count, axis=0)
                boxes = compute_crop_boxes(
                    group.view, sample_crop_parameters(group.view, group.derive_keys(keys)), sizes
                )
                batch.boxes[group.name] = torch.from_numpy(_normalise_boxes(boxes, sizes))
                on_device = copy_to_device(torch.from_numpy(boxes), device)
                batch.crops[group.name] = self.croppers[group.name](images, on_device)
                if group.view.interpolation == "bicubic" and self.images.dtype == torch.uint8:
                    batch.crops[group.name].clamp_(0, 1)  # it overshoots at edges
            yield batch

    def _preload(self, workers: int, device: torch.device) -> Tensor:
        total = len(self.source)
        size = max(1, _PRELOADED_VALUES // math.prod(self._shape))
        jobs = [range(total)[start : start + size] for start in range(0, total, size)]
        skipped = SkippedSamples(self.source, total)
        store = torch.empty((total, *self._shape), dtype=getattr(torch, self.source.dtype.name), device=device)
        with show_progress("loading") as show:
            results = map_in_workers(self._load, jobs, workers if len(jobs) > 4 else 0, prefetch=2)
            for job, (images, sizes, unreadable) in zip(jobs, results, strict=True):
                skipped.add(unreadable)
                self.sizes[job] = sizes
                store[job.start : job.stop] = torch.from_numpy(images)
                show(job.stop / total, f"{job.stop:,} images into memory")
        if not self.sizes.any():
            raise InputError(f"Every tile in {self.source.location} is blank. Lower data.blank.")
        return store

    @property
    def _shape(self) -> tuple[int, int, int]:
        return self.canvas, self.source.input_spec.channels, self.canvas

    def _load(self, indices: range) -> tuple[np.ndarray, np.ndarray, dict[int, str]]:
        canvases = np.zeros((len(indices), *self._shape), self.source.dtype)
        sizes = np.zeros((len(indices), 2), np.int64)
        unreadable = {}
        for row, index in enumerate(indices):
            try:
                pixels = self.source.read(index, self.canvas)
            except DecodeError as error:
                if not isinstance(error, BlankTileError):
                    unreadable[index] = str(error)
                continue
            shrink = self.canvas / max(pixels.shape[:2])
            if shrink < 1:  # larger than any image that the statistics sampled
                height, width = (max(1, round(size * shrink)) for size in pixels.shape[:2])
                pixels = resize_images(_to_batch(pixels), (height, width))[0].permute(1, 2, 0).numpy()
            sizes[row] = height, width = pixels.shape[:2]
            canvases[row, :height, :, :width] = pixels.transpose(0, 2, 1)
        return canvases, sizes, unreadable
