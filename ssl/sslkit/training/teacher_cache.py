"""A frozen teacher's features of every training image: computed once, and kept on disk while the run needs them."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import islice
from math import ceil
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslkit.console import show_progress
from sslkit.data.images.decode_options import DecodeError
from sslkit.data.images.training_images import TrainingImages
from sslkit.data.sampler import sample_indices
from sslkit.data.workers import choose_worker_count, map_in_workers
from sslkit.distributed.context import DistributedContext
from sslkit.encoders.backbone import to_feature_map
from sslkit.encoders.batching import choose_inference_batch_size, iterate_input_batches
from sslkit.encoders.encoder import Encoder
from sslkit.errors import InputError
from sslkit.files import atomic_write
from sslkit.methods import Lesson
from sslkit.randomness import Keys
from sslkit.training.hardware import Precision, enable_autocast, get_weight_dtype

_MAX_SHARDS = 200
_MIN_SHARD_ROWS = 512  # each holds a file descriptor
_MEASURED_ROWS = 4096


class TeacherInference:
    """Turns whole images into rows of targets: the pooled features, then the map."""

    def __init__(self, teacher: Encoder, lesson: Lesson, precision: Precision, device: torch.device) -> None:
        self.preprocessing = teacher.spec.preprocessing
        self.lesson = lesson
        self.precision = precision
        self.device = device
        self.dtype = get_weight_dtype(precision)
        self.batch_size = choose_inference_batch_size(self.preprocessing, device)
        self.model: Any = teacher.model.to(device, self.dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._projections: dict[tuple[int, int], Tensor] = {}

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        (inputs,) = iterate_input_batches(images, self.preprocessing, self.device)
        with enable_autocast(self.device, self.precision):
            unpooled = self.model.forward_features(inputs.to(self.dtype))
            pooled = self.model.forward_head(unpooled)
        parts = [self._project_to_width(pooled.to(self.dtype), self.lesson.pooled_width)]
        if self.lesson.grid:
            cells = F.adaptive_avg_pool2d(to_feature_map(self.model, unpooled).to(self.dtype), self.lesson.grid)
            parts.append(self._project_to_width(cells.movedim(1, -1), self.lesson.patch_width).flatten(1))
        return torch.cat(parts, dim=1).half().cpu()

    def _project_to_width(self, features: Tensor, width: int) -> Tensor:
        """Directions only, as kNN compares them. Random signs keep the distances between those, on average."""
        own = features.shape[-1]
        features = F.normalize(features, dim=-1)
        if own <= width:
            return F.pad(features * own**0.5, (0, width - own))
        if (own, width) not in self._projections:
            self._projections[own, width] = (2 * Keys.at(0, 0, range(own)).uniform(width).round() - 1).to(features)
        return features @ self._projections[own, width]

    def measure_images_per_second(self) -> float:
        size = self.preprocessing.size
        images = torch.zeros(self.batch_size, self.preprocessing.channels, size, size)
        intervals = []
        for _ in range(3):
            started = perf_counter()
            self(images)
            intervals.append(perf_counter() - started)
        return len(images) / min(intervals)


def _load_chunk(images: TrainingImages, size: int, indices: range) -> tuple[Tensor, Tensor]:
    """Square images, whose relative positions match the feature map's, and a mask of the readable ones."""
    blank = torch.from_numpy(np.zeros((1, images.input_spec.channels, size, size), images.dtype))
    squares = []
    for index in indices:
        try:
            image = torch.from_numpy(images.read(index, size))[None].permute(0, 3, 1, 2)
            squares.append(F.interpolate(image, (size, size), mode="bicubic", antialias=True))
        except DecodeError:  # training reports it, and draws another in its place
            squares.append(blank)
    return torch.cat(squares), torch.tensor([square is not blank for square in squares])


class TeacherTargets:
    """Stored in atomically written shards, so that a stopped pass resumes on any number of processes."""

    def __init__(self, directory: Path, images: TrainingImages, lesson: Lesson) -> None:
        self.images = images
        self.lesson = lesson
        all_indices = range(len(images))
        self._rows_per_shard = size = max(_MIN_SHARD_ROWS, ceil(len(images) / _MAX_SHARDS))
        self._shards = {
            directory / f"{start:012d}.npy": all_indices[start : start + size] for start in all_indices[::size]
        }

    def find_missing_shards(self) -> list[Path]:
        def is_whole(path: Path) -> bool:
            try:
                return len(np.load(path, mmap_mode="r")) == len(self._shards[path])
            except (FileNotFoundError, ValueError, EOFError):
                return False

        return [path for path in self._shards if not is_whole(path)]

    def write(
        self,
        paths: list[Path],
        teacher_inference: TeacherInference,
        context: DistributedContext,
        should_stop: Callable[[], bool],
    ) -> None:
        """This process's share of `paths`."""
        size = teacher_inference.batch_size
        load = partial(_load_chunk, self.images, teacher_inference.preprocessing.size)
        jobs = {
            path: [self._shards[path][start : start + size] for start in range(0, len(self._shards[path]), size)]
            for path in paths[context.rank :: context.size]
        }
        workers = choose_worker_count(has_shared_cores=context.device.type == "cpu") if len(jobs) > 1 else 0
        loaded = map_in_workers(load, [job for shard_jobs in jobs.values() for job in shard_jobs], workers, prefetch=2)
        with closing(loaded), show_progress("teacher") as show:
            for done, (path, batches) in enumerate(jobs.items(), 1):
                parts = []
                for images, readable in islice(loaded, len(batches)):
                    if should_stop():
                        return
                    parts.append(teacher_inference(images) * readable[:, None])
                    context.record_heartbeat()
                rows = torch.cat(parts)
                if not rows.isfinite().all():
                    raise InputError(f"The teacher gives features that are not finite on {self.images.location}.")
                with atomic_write(path) as partial_file, partial_file.open("wb") as file:
                    np.save(file, rows.numpy())
                show(done / len(jobs), f"embedding {len(self.images):,} images, once")

    def open(self) -> Callable[[Tensor], dict[str, Tensor]]:
        """The function from sample indices to their targets, centred and with a mean square of 1."""
        stored = [np.asarray(np.load(path, mmap_mode="r")) for path in self._shards]
        lesson = self.lesson

        def read(indices: list[int]) -> tuple[dict[str, Tensor], Tensor]:
            positions = (divmod(index, self._rows_per_shard) for index in indices)
            rows = torch.from_numpy(np.stack([stored[shard][row] for shard, row in positions])).float()
            pooled, cells = rows.tensor_split([lesson.pooled_width], dim=1)
            maps = {"patches": cells.view(-1, lesson.grid, lesson.grid, lesson.patch_width)} if lesson.grid else {}
            return {"pooled": pooled} | maps, pooled.any(1)

        measured, known = read(sample_indices(len(self.images), _MEASURED_ROWS))
        statistics = {}
        for name, values in measured.items():
            variance, mean = torch.var_mean(values[known].flatten(0, -2).double(), dim=0, correction=0)
            statistics[name] = mean.float(), variance.mean().sqrt().clamp_min(1e-6).float()

        def get_targets(indices: Tensor) -> dict[str, Tensor]:
            found, known = read(indices.tolist())
            for name, (mean, scale) in statistics.items():
                found[name] = ((found[name] - mean) / scale).movedim(-1, 1)
                found[name][~known] = 0  # the mean, for an image that the teacher could not read
            return found

        return get_targets
