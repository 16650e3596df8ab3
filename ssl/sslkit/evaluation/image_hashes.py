"""Hashes of pixels, which are equal for copies of an image."""

from collections.abc import Sequence
from functools import partial
from hashlib import sha1
from typing import Any

import numpy as np

from sslkit.console import show_progress
from sslkit.data.images.decode_options import DecodeError
from sslkit.data.images.rasters import Raster
from sslkit.data.images.standalone import fill_invalid
from sslkit.data.skipping import SkippedSamples
from sslkit.data.sources import Source
from sslkit.data.workers import map_in_workers
from sslkit.distributed.cores import count_usable_cores

_HASHED_PER_JOB = 256
_MIN_BATCHES_PER_WORKER = 4


def hash_pixels(pixels: np.ndarray) -> int:
    pixels = fill_invalid(pixels)
    return _to_hash(sha1(np.ascontiguousarray(pixels).data, usedforsecurity=False))


def _to_hash(digest: Any) -> int:
    return int.from_bytes(digest.digest()[:8], signed=True)


def hash_raster(raster: Raster) -> int:
    """`hash_pixels` of the whole image. Of one that is too large to be decoded whole, only a sample is hashed."""
    if not (raster.is_windowed and raster.fits_in_memory):
        return hash_pixels(raster.read_sample())
    # One invalid value anywhere makes the whole image float.
    stored, filled = (sha1(usedforsecurity=False) for _ in range(2))
    is_masked = False
    for rows in raster.iterate_rows():
        is_masked |= np.ma.isMaskedArray(rows)
        stored.update(np.ascontiguousarray(rows).data)
        filled.update(np.ascontiguousarray(fill_invalid(rows), np.float32).data)
    return _to_hash(filled if is_masked else stored)


def _hash_chunk(source: Source, indices: Sequence[int]) -> tuple[dict[int, int], dict[int, str]]:
    hashes = {}
    unreadable = {}
    for index in indices:
        try:
            hashes[index] = hash_raster(source.open_raster(index))
        except DecodeError as error:
            unreadable[index] = str(error)
    return hashes, unreadable


def hash_images(source: Source) -> dict[int, int]:
    """By index, of the images that can be read."""
    jobs = [range(len(source))[start : start + _HASHED_PER_JOB] for start in range(0, len(source), _HASHED_PER_JOB)]
    found = dict[int, int]()
    skipped = SkippedSamples(source, len(source))
    with show_progress("reading") as show:
        for hashes, unreadable in map_in_workers(
            partial(_hash_chunk, source), jobs, min(count_usable_cores(), len(jobs) // _MIN_BATCHES_PER_WORKER)
        ):
            skipped.add(unreadable)
            found |= hashes
            show(len(found) / len(source), f"{len(found):,} images from {source.location}")
    return found
