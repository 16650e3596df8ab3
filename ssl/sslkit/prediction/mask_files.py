"""Writes predicted masks: a GeoTIFF for a georeferenced image, and else a PNG or a tiled TIFF."""

import colorsys
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from sslkit.data.images.decode_options import DecodeError
from sslkit.data.images.gdal_rasters import configure_gdal, get_driver, to_rasterio_window
from sslkit.data.images.georeference import read_georeference
from sslkit.data.images.rasters import Raster, Window, is_large_image
from sslkit.files import atomic_write
from sslkit.prediction.head import Head

MASK_SUFFIXES = (".png", ".tif", ".tiff")
_LEGEND_TAG = "sslkit_classes"
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # steps of it give hues that stay far apart
WriteWindow = Callable[[Window, np.ndarray], None]


@dataclass(frozen=True)
class Legend:
    """What the values of a one-band image mean."""

    names: dict[int, str]
    colours: dict[int, tuple[int, ...]]
    nodata: int

    @staticmethod
    def for_classes(head: Head) -> "Legend":
        """A mask's own levels where its classes are levels. Otherwise, classes count from 0."""
        has_levels = head.task == "segmentation" and all(
            name.isdecimal() and int(name) < 2**16 - 1 for name in head.names
        )
        values = list(map(int, head.names)) if has_levels else list(range(len(head.names)))
        colours = choose_mask_colours(head.names) if head.task == "segmentation" else map(_choose_class_colour, values)
        unused = set(range(256)) - set(values)
        nodata = max(unused) if unused and max(values) < 256 else 2**16 - 1
        return Legend(dict(zip(values, head.names, strict=True)), dict(zip(values, colours, strict=True)), nodata)

    @property
    def dtype(self) -> type[np.unsignedinteger[Any]]:
        return np.uint8 if self.nodata < 256 else np.uint16


PERCENT_LEGEND = Legend({}, {percent: (round(2.55 * percent),) * 3 for percent in range(101)}, 255)


def choose_mask_colours(names: list[str]) -> list[tuple[int, ...]]:
    """Masks that were painted in colours keep them."""
    if not any(name.startswith("#") for name in names):
        return list(map(_choose_class_colour, range(len(names))))
    return [tuple(bytes.fromhex(name[1:])) if name.startswith("#") else (min(int(name), 255),) * 3 for name in names]


def _choose_class_colour(index: int) -> tuple[int, ...]:
    colour = colorsys.hsv_to_rgb((0.6 + index * _GOLDEN_RATIO) % 1, 0.75, 0.95 - 0.25 * (index // 5 % 3))
    return tuple(round(255 * component) for component in colour)


def is_predicted_mask(path: Path) -> bool:
    """Whether `create_mask_file` wrote it, so that replacing it loses no labels."""
    with suppress(DecodeError, OSError):
        if path.suffix.lower() == ".png":
            with Image.open(path, formats=["PNG"]) as image:
                return _LEGEND_TAG in image.info
        with configure_gdal() as rasterio, rasterio.open(path.absolute(), driver="GTiff") as dataset:
            return _LEGEND_TAG in dataset.tags()
    return False


def choose_mask_suffix(raster: Raster) -> str:
    return (
        ".tif"
        if read_georeference(raster.path) or (raster.is_windowed and is_large_image(*raster.shape, 1))
        else ".png"
    )


@contextmanager
def create_mask_file(path: Path, raster: Raster, legend: Legend) -> Iterator[WriteWindow]:
    """A file on the grid of `raster`. It appears at `path` only once it is complete."""
    create = _create_png if path.suffix.lower() == ".png" else _create_tiff
    with atomic_write(path) as partial, create(partial, raster, legend) as write:
        yield write


@contextmanager
def _create_png(path: Path, raster: Raster, legend: Legend) -> Iterator[WriteWindow]:
    values = np.empty(raster.shape, legend.dtype)
    yield lambda window, part: values.__setitem__(window.slices, part)
    image = Image.fromarray(values)
    if legend.dtype is np.uint8:
        image.putpalette([component for value in range(256) for component in legend.colours.get(value, (0, 0, 0))])
    text = PngImagePlugin.PngInfo()
    text.add_text(_LEGEND_TAG, json.dumps(legend.names))
    options = {"transparency": legend.nodata} if (values == legend.nodata).any() else {}
    image.save(path, "PNG", pnginfo=text, **options)


@contextmanager
def _create_tiff(path: Path, raster: Raster, legend: Legend) -> Iterator[WriteWindow]:
    georeference = read_georeference(raster.path)
    profile = {"height": raster.shape[0], "width": raster.shape[1], "count": 1, "dtype": legend.dtype}
    profile |= {"nodata": legend.nodata, "tiled": True, "compress": "deflate", "bigtiff": "if_safer"}
    with configure_gdal(GDAL_PAM_ENABLED="NO") as rasterio, ExitStack() as stack:
        dataset = rasterio.open(
            path.absolute(), "w", driver="GTiff", **profile, **georeference._asdict() if georeference else {}
        )
        stack.enter_context(dataset)
        dataset.write_colormap(1, legend.colours)
        dataset.update_tags(**{_LEGEND_TAG: json.dumps(legend.names)})
        yield lambda window, part: dataset.write(part, 1, window=to_rasterio_window(window))


@contextmanager
def open_transparency(raster: Raster, channel_count: int) -> Iterator[Callable[[Window], np.ndarray | bool]]:
    """Yield a function that gives a georeferenced image's transparent pixels. Decoding shows those as white."""
    if raster.path and read_georeference(raster.path):
        with (
            configure_gdal() as rasterio,
            rasterio.open(raster.path.absolute(), driver=get_driver(raster.path)) as dataset,
        ):
            if dataset.colorinterp[-1].name == "alpha" and dataset.count == channel_count + 1:
                yield (lambda window: dataset.read(dataset.count, window=to_rasterio_window(window)) == 0)
                return
    yield lambda window: False
