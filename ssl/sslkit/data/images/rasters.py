"""An image that is read by window, so that memory follows the window and not the image."""

import math
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sslkit.data.images.decode_options import MAX_PIXELS, MAX_VALUES, DecodeError
from sslkit.data.images.stacks import join_planes
from sslkit.data.images.standalone import choose_sample_stride

VALUES_PER_WINDOW = 2**24
_MIN_WINDOWED_PIXELS = 2048**2
_SAMPLE_GRID = 5  # windows a side
_SAMPLE_WINDOW_SIZE = 96
_MAX_OPEN_FILES = 128


class Window(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)


def is_large_image(height: int, width: int, planes: int) -> bool:
    """Whether a format that can be read either way is read by window."""
    return height * width > _MIN_WINDOWED_PIXELS or height * width * planes > VALUES_PER_WINDOW


def open_cached(open_file: Callable[..., Any], path: Path, *arguments: Hashable) -> Any:
    """A handle for this process and thread, because a forked or shared one would share its file position."""
    try:
        status = path.stat()
    except OSError as error:
        raise DecodeError(error.strerror) from error
    owner = os.getpid(), threading.get_ident(), status.st_ctime_ns, status.st_size
    return _open_for_owner(owner, open_file, path.absolute(), *arguments)


@lru_cache(_MAX_OPEN_FILES)
def _open_for_owner(owner: Hashable, open_file: Callable[..., Any], *arguments: Hashable) -> Any:
    return open_file(*arguments)


class Raster(ABC):
    shape: tuple[int, int]
    planes: int = 1  # values that are decoded per pixel
    is_windowed = True
    is_striped = False  # whether reading part of a row decodes all of it
    path: Path | None = None  # the file whose georeference applies

    @abstractmethod
    def read(self, window: Window) -> np.ndarray:
        """(height, width, C) pixels as `Source.read` gives them, or `DecodeError`. `window` lies inside the image."""

    @property
    def fits_in_memory(self) -> bool:
        return math.prod(self.shape) <= min(MAX_PIXELS, MAX_VALUES // self.planes)

    def clip(self, window: Window) -> Window:
        height = min(window.height, self.shape[0] - window.top)
        return window._replace(height=height, width=min(window.width, self.shape[1] - window.left))

    def read_all(self) -> np.ndarray:
        if not self.fits_in_memory:
            limits = f"the limit of {MAX_PIXELS:,} pixels and {MAX_VALUES:,} values"
            raise DecodeError(f"{self.shape[1]} x {self.shape[0]} is past {limits}. Set data.tile to read it by window")
        return self.read(Window(0, 0, *self.shape))

    def read_sample(self) -> np.ndarray:
        """For statistics: a mosaic of evenly spread windows, or all of a small image."""
        if not is_large_image(*self.shape, self.planes):
            return self.read_all()
        height, width = (min(_SAMPLE_WINDOW_SIZE, max(1, size // _SAMPLE_GRID)) for size in self.shape)
        centres = (np.arange(_SAMPLE_GRID) + 0.5) / _SAMPLE_GRID
        tops = (centres * (self.shape[0] - height)).astype(int).tolist()
        lefts = (centres * (self.shape[1] - width)).astype(int).tolist()
        rows = [join_planes([self.read(Window(top, left, height, width)) for left in lefts], 1) for top in tops]
        return join_planes(rows, 0)

    def read_overview(self) -> np.ndarray:
        """The strided pixels that per-image scaling is measured on. It decodes the whole image, in windows."""
        stride = choose_sample_stride(self.shape)
        rows: dict[int, list[np.ndarray]] = {}
        for window in self.iterate_windows():
            pixels = self.read(window)[-window.top % stride :: stride, -window.left % stride :: stride]
            rows.setdefault(window.top, []).append(pixels.copy())
        return join_planes([join_planes(parts, 1) for parts in rows.values()], 0)

    def choose_window_shape(self, depth: int, min_size: int = 1) -> tuple[int, int]:
        """A shape that decodes efficiently, and holds about `VALUES_PER_WINDOW` at `depth` values per pixel."""
        area = VALUES_PER_WINDOW // max(depth, self.planes)
        width = min(self.shape[1], max(min_size, area // min_size if self.is_striped else math.isqrt(area)))
        return max(min_size, area // width), width

    def iterate_windows(self, shape: tuple[int, int] | None = None) -> Iterator[Window]:
        """Cover the image, row by row."""
        height, width = shape or self.choose_window_shape(1)
        for top in range(0, self.shape[0], height):
            for left in range(0, self.shape[1], width):
                yield self.clip(Window(top, left, height, width))

    def iterate_rows(self) -> Iterator[np.ndarray]:
        """All pixels in row-major order, as bands of whole rows."""
        height = max(1, 4 * VALUES_PER_WINDOW // (self.shape[1] * self.planes))
        return map(self.read, self.iterate_windows((height, self.shape[1])))


class ArrayRaster(Raster):
    """An image that has been decoded whole."""

    is_windowed = False

    def __init__(self, pixels: np.ndarray, path: Path | None = None) -> None:
        self.pixels = pixels
        self.shape = pixels.shape[0], pixels.shape[1]
        self.planes = pixels.shape[2]
        self.path = path

    def read(self, window: Window) -> np.ndarray:
        return self.pixels[window.slices]

    def read_all(self) -> np.ndarray:
        return self.pixels

    def read_sample(self) -> np.ndarray:
        return self.pixels
