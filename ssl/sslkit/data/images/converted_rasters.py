"""Windows of an image in an encoder's channels and range. They equal the same part of the whole converted image."""

import threading
from collections.abc import Iterator
from itertools import batched, product

import numpy as np

from sslkit.data.images import standalone
from sslkit.data.images.input_spec import InputSpec
from sslkit.data.images.rasters import Raster, Window
from sslkit.data.sources import Source

_CACHED_BYTES = 2**28
_CACHED_IMAGE_COUNT = 256  # per loader worker
Origins = list[tuple[int, int]]
Bounds = tuple[list[float], list[float]]


class ConvertedRaster:
    """With `is_strict`, an image of another kind than the encoder was trained on raises `DecodeError`."""

    def __init__(self, raster: Raster, input_spec: InputSpec, is_strict: bool = False) -> None:
        self.raster = raster
        self.shape = raster.shape
        self._convert = input_spec.validate_image if is_strict else input_spec.convert
        self._levels = input_spec.model_dump()["levels"]
        self._overview = None
        self._pixels = None
        if not raster.is_windowed:
            reference = self._pixels = self._convert(raster.read_all())
        else:
            corner = raster.read(Window(0, 0, 1, 1))
            is_8_bit = corner.dtype == np.uint8 and corner.shape[2] in (1, 3)
            is_scaled_by_image = input_spec.levels.scaling == "image" if input_spec.levels else not is_8_bit
            self._overview = raster.read_overview() if is_scaled_by_image else None
            reference = self._convert(corner if self._overview is None else self._overview)
        self._bounds = standalone.compute_bounds(reference, self._levels)
        self.byte_count = reference.nbytes

    def get_bounds(self, pixels: np.ndarray) -> Bounds:
        """The values of a converted window that map to 0 and to 1."""
        return self._bounds if self._levels else standalone.compute_bounds(pixels, None)

    def read(self, window: Window) -> np.ndarray:
        """`window` may reach past the image."""
        return self.read_with_original(window)[0]

    def read_with_original(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        window = self.raster.clip(window)
        original = self.raster.read(window)
        return self._convert(original, self._overview) if self._pixels is None else self._pixels[
            window.slices
        ], original


class ConvertedRasterCache:
    """The images of `source` that each loader worker has opened last."""

    def __init__(self, source: Source, input_spec: InputSpec, is_strict: bool = False) -> None:
        self.source = source
        self.input_spec = input_spec
        self.is_strict = is_strict
        self._thread_state = threading.local()

    def open(self, index: int) -> ConvertedRaster:
        cache = self._thread_state.__dict__.setdefault("images", {})
        if index not in cache:
            image = ConvertedRaster(self.source.open_raster(index), self.input_spec, self.is_strict)
            while len(cache) >= _CACHED_IMAGE_COUNT or sum(item.byte_count for item in cache.values()) > _CACHED_BYTES:
                del cache[next(iter(cache))]
            cache[index] = image
        return cache[index]


def group_tiles(raster: Raster, tile: int, depth: int) -> Iterator[Origins]:
    """The origins of all tiles, in groups that are read as one window. Each pixel becomes `depth` values."""
    height, width = raster.choose_window_shape(depth, tile)
    tops, lefts = (standalone.compute_tile_starts(size, tile) for size in raster.shape)
    for rows, columns in product(batched(tops, -(-height // tile)), batched(lefts, -(-width // tile))):
        yield list(product(rows, columns))


def enclose_tiles(origins: Origins, tile: int) -> tuple[Window, Origins]:
    """The smallest window that holds the tiles, and their origins within it."""
    top, left = np.min(origins, axis=0).tolist()
    bottom, right = (np.max(origins, axis=0) + tile).tolist()
    return Window(top, left, bottom - top, right - left), [(row - top, column - left) for row, column in origins]
