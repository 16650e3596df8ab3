"""Decodes and preprocesses images for a frozen encoder, in workers. Large ones are read by window."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sslkit.data.images.converted_rasters import ConvertedRasterCache, Origins, enclose_tiles, group_tiles
from sslkit.data.images.decode_options import DecodeError
from sslkit.data.images.rasters import is_large_image
from sslkit.data.images.standalone import compute_tile_origins, cut_tiles
from sslkit.data.sampler import sample_indices
from sslkit.data.skipping import SkippedSamples
from sslkit.data.sources import Source
from sslkit.data.workers import choose_worker_count, map_in_workers
from sslkit.encoders.batching import choose_inference_batch_size
from sslkit.encoders.encoder import Preprocessing
from sslkit.errors import InputError
from sslkit.evaluation.image_hashes import hash_pixels, hash_raster

_MIN_BATCHES_PER_WORKER = 4
_Loaded = tuple[Tensor | None, np.ndarray, dict[int, str]]  # images, `Features.origins`, and unreadable images


class _Job(NamedTuple):
    indices: Sequence[int]
    tile_groups: list[Origins] | None = None  # of one large image. Each group is read as one window


@dataclass(frozen=True)
class _Loader:
    source: Source
    preprocessing: Preprocessing
    hashed: bool
    rasters: ConvertedRasterCache

    def __call__(self, job: _Job) -> _Loaded:
        if job.tile_groups is None:
            return self._load_images(job.indices)
        try:
            return self._load_tiles(job.indices[0], job.tile_groups)
        except DecodeError as error:  # skipping it would leave the tiles that have been read already
            raise InputError(f"Cannot use {self.source.get_name(job.indices[0])}: {error}.") from error

    def _load_images(self, indices: Sequence[int]) -> _Loaded:
        tile = self.preprocessing.tile
        images = []
        origins = []
        unreadable = {}
        for index in indices:
            try:
                pixels = self.source.read(index)
                images.append(self.preprocessing.split_into_inputs(pixels))
            except DecodeError as error:
                unreadable[index] = str(error)
                continue
            corners = compute_tile_origins(pixels.shape, tile) if tile else [(0, 0)]
            identity = hash_pixels(pixels) if self.hashed else 0
            origins += [(index, *corner, identity) for corner in corners]
        if len({image.dtype for image in images}) > 1:
            images = [image if image.is_floating_point() else image / 255 for image in images]
        return torch.cat(images) if images else None, np.array(origins, np.int64), unreadable

    def _load_tiles(self, index: int, tile_groups: list[Origins]) -> _Loaded:
        assert self.preprocessing.tile is not None
        image = self.rasters.open(index)
        tiles = []
        for corners in tile_groups:
            window, local_corners = enclose_tiles(corners, self.preprocessing.tile)
            pixels = image.read(window)
            tiles.append(cut_tiles(pixels, local_corners, image.get_bounds(pixels), self.preprocessing.model_dump()))
        identity = hash_raster(image.raster) if self.hashed and tile_groups[0][0] == (0, 0) else 0
        origins = [(index, *corner, identity) for corner in chain.from_iterable(tile_groups)]
        return torch.cat(tiles) if len(tiles) > 1 else tiles[0], np.array(origins, np.int64), {}


def _list_tiled_jobs(source: Source, index: int, preprocessing: Preprocessing, max_tiles: int | None) -> Iterator[_Job]:
    tile = preprocessing.tile
    assert tile is not None
    raster = None
    with suppress(DecodeError):  # the job reports it
        raster = source.open_windowed(index)
    if not (raster and is_large_image(*raster.shape, raster.planes)):
        yield _Job([index])
    elif max_tiles:
        corners = compute_tile_origins(raster.shape, tile)
        yield _Job([index], [[corners[choice]] for choice in sorted(sample_indices(len(corners), max_tiles))])
    else:
        # Half a window, since a job's tiles are copied as they are stacked and sent.
        depth = round(2 * preprocessing.channels * max(1, preprocessing.size / tile) ** 2)
        yield from (_Job([index], [corners]) for corners in group_tiles(raster, tile, depth))


def load_images(
    source: Source,
    indices: Sequence[int],
    preprocessing: Preprocessing,
    device: torch.device,
    skipped: SkippedSamples,
    hashed: bool = False,
    max_tiles: int | None = None,
) -> Generator[tuple[Tensor, np.ndarray]]:
    """Yield a batch of images, or tiles of one image, with their `Features.origins`. Unreadable images are skipped.

    With `max_tiles`, a large image gives only a random sample of its tiles, in one batch.
    """
    if preprocessing.tile:
        jobs = [job for index in indices for job in _list_tiled_jobs(source, index, preprocessing, max_tiles)]
    else:
        size = choose_inference_batch_size(preprocessing, device)
        jobs = [_Job(indices[start : start + size]) for start in range(0, len(indices), size)]
    workers = min(choose_worker_count(), len(jobs) // _MIN_BATCHES_PER_WORKER)
    load = _Loader(source, preprocessing, hashed, ConvertedRasterCache(source, preprocessing))
    prefetch = 4 if preprocessing.matches_timm else 1  # floats and tiled images are large
    with closing(map_in_workers(load, jobs, workers, pin=device.type == "cuda", prefetch=prefetch)) as results:
        for images, origins, unreadable in results:
            skipped.add(unreadable)
            if images is not None:
                yield images, origins
