"""Wraps a source for training: scaled, with the encoder's channels, and tiled if the images are large."""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F

from sslkit.data.images import standalone
from sslkit.data.images.converted_rasters import ConvertedRaster, ConvertedRasterCache
from sslkit.data.images.decode_options import DecodeError
from sslkit.data.images.input_spec import InputSpec, format_channel_count
from sslkit.data.images.rasters import Raster, Window
from sslkit.data.sampler import sample_indices
from sslkit.data.sources import Source, Subset


class BlankTileError(DecodeError):
    """A valid sample whose contrast is too low to train on."""


class TrainingImages(Source):
    """Reads give uint8 for 8-bit images, and scaled float32 for all others."""

    def __init__(self, source: Source, input_spec: InputSpec) -> None:
        self.source = source
        self.input_spec = input_spec
        self.location = source.location
        self.dtype = np.dtype(np.float32 if input_spec.levels else np.uint8)
        self._levels = input_spec.model_dump()["levels"]

    def __len__(self) -> int:
        return len(self.source)

    def get_name(self, index: int) -> str:
        return self.source.get_name(index)

    def read(self, index: int, min_size: int | None = None) -> np.ndarray:
        pixels = self.input_spec.validate_image(self.source.read(index, min_size))
        return self._scale_image(pixels, standalone.compute_bounds(pixels, self._levels))

    def _scale_image(self, pixels: np.ndarray, bounds: tuple[list[float], list[float]]) -> np.ndarray:
        if self._levels:
            return standalone.scale_intensities(pixels, *bounds, self.input_spec.mean)
        return pixels if pixels.dtype == np.uint8 else (pixels * 255).round().astype(np.uint8)


class ConvertedImages(TrainingImages):
    """For a frozen encoder, which takes images of any kind: reads give scaled float32, as its preprocessing does."""

    def __init__(self, source: Source, input_spec: InputSpec) -> None:
        super().__init__(source, input_spec)
        self.dtype = np.dtype(np.float32)

    def read(self, index: int, min_size: int | None = None) -> np.ndarray:
        pixels = self.input_spec.convert(self.source.read(index, min_size))
        return standalone.scale_intensities(
            pixels, *standalone.compute_bounds(pixels, self._levels), self.input_spec.mean
        )


class CheckedImages(Subset):
    """For a head: an image of another kind than its training data raises `DecodeError`."""

    def __init__(self, source: Source, input_spec: InputSpec, raster_channels: int | None) -> None:
        """`raster_channels` is that of training images which an 8-bit encoder had to convert."""
        super().__init__(source, np.arange(len(source)))
        self.input_spec = input_spec
        self.raster_channels = raster_channels
        self.table = source.table
        self.paths = source.paths

    def read(self, index: int, min_size: int | None = None) -> np.ndarray:
        pixels = self.source.read(index, min_size)
        self._check_kind(pixels)
        return pixels

    def open_raster(self, index: int, min_size: int | None = None) -> Raster:
        raster = self.source.open_raster(index, min_size)
        self._check_kind(raster.read_sample())
        return raster

    def _check_kind(self, pixels: np.ndarray) -> None:
        if self.raster_channels is None:
            self.input_spec.validate_image(pixels)
        elif pixels.shape[2] != self.raster_channels:
            raise DecodeError(f"it has {format_channel_count(pixels.shape[2])}, not {self.raster_channels}")


class SampledImages(TrainingImages):
    """A fixed random subset of `count` images."""

    def __init__(self, images: TrainingImages, count: int) -> None:
        super().__init__(images.source, images.input_spec)
        self._all_samples = images
        self._indices = np.sort(sample_indices(len(images), count))

    def __len__(self) -> int:
        return len(self._indices)

    def get_name(self, index: int) -> str:
        return self._all_samples.get_name(int(self._indices[index]))

    def read(self, index: int, min_size: int | None = None) -> np.ndarray:
        return self._all_samples.read(int(self._indices[index]), min_size)


class TrainingTiles(TrainingImages):
    """Each image counts as `tiles_per_image` samples, so that the length is known without opening any.

    A sample whose tile is blank takes another tile of its image. A source may list its `tiles` instead.
    """

    def __init__(self, source: Source, input_spec: InputSpec, tiles_per_image: int, blank: float) -> None:
        super().__init__(source, input_spec)
        assert input_spec.tile is not None
        self.tile = input_spec.tile
        self.tiles_per_image = tiles_per_image
        self.blank = blank
        self._images = ConvertedRasterCache(source, input_spec, is_strict=True)
        self._blank_tiles: WeakKeyDictionary[ConvertedRaster, set[int]] = WeakKeyDictionary()

    def __len__(self) -> int:
        return self.source.count_training_samples(self.tiles_per_image)

    def get_name(self, index: int) -> str:
        tiles = self.source.tiles
        return self.source.get_name(index // self.tiles_per_image if tiles is None else int(tiles[index, 0]))

    def read(self, index: int, min_size: int | None = None) -> np.ndarray:
        if self.source.tiles is not None:
            image_index, top, left = self.source.tiles[index].tolist()
            return self._read_tile(self._images.open(image_index), top, left)
        image_index, slot = divmod(index, self.tiles_per_image)
        image = self._images.open(image_index)
        blank_tiles = self._blank_tiles.setdefault(image, set())
        tops, lefts = (standalone.compute_tile_starts(size, self.tile) for size in image.shape)
        for choice in self._iterate_choices(index, slot, len(tops) * len(lefts)):
            if choice not in blank_tiles:
                tile = self._read_tile(image, tops[choice // len(lefts)], lefts[choice % len(lefts)])
                if _compute_contrast(tile) >= self.blank:
                    return tile
                blank_tiles.add(choice)
        raise BlankTileError(f"every tile is blank: its contrast is below data.blank = {self.blank:g}")

    def _iterate_choices(self, index: int, slot: int, tile_count: int) -> Iterator[int]:
        yield slot * tile_count // self.tiles_per_image
        yield from map(int, np.random.default_rng(index).permutation(tile_count))

    def _read_tile(self, image: ConvertedRaster, top: int, left: int) -> np.ndarray:
        pixels = image.read(Window(top, left, self.tile, self.tile))
        return self._scale_image(standalone.extract_tile(pixels, 0, 0, self.tile), image.get_bounds(pixels))


def _compute_contrast(tile: np.ndarray) -> float:
    """The largest range, in any channel, of the tile's cell means. Averaging makes it insensitive to noise."""
    image = torch.from_numpy(tile).permute(2, 0, 1)[None]
    cell = min(len(tile) // 2, max(8, len(tile) // 16))  # pixels a side
    cells = F.avg_pool2d(image / 255 if tile.dtype == np.uint8 else image, cell)
    return float((cells.amax((2, 3)) - cells.amin((2, 3))).max())
