"""Windows of large TIFFs and of JPEG 2000 files, through rasterio."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from sslkit.data.images.decode_options import MAX_PIXELS, MAX_VALUES, DecodeError, DecodeOptions, select_bands
from sslkit.data.images.rasters import Raster, Window, is_large_image, open_cached
from sslkit.data.images.stacks import arrange_axes, validate_axes
from sslkit.data.images.tiff import RGB_NAMES, TiffLayout, get_ome_file_names, has_plain_values
from sslkit.data.images.tiff_validity import NodataRule
from sslkit.errors import import_optional

_CACHE_BYTES = 2**27  # of decoded blocks. GDAL's default is 5% of the machine's memory, in each process
_DRIVERS = {".jp2": "JP2OpenJPEG", ".tif": "GTiff", ".tiff": "GTiff"}


@contextmanager
def configure_gdal(**options: Any) -> Iterator[Any]:
    """Yield rasterio. Its errors become `DecodeError`."""
    import_optional("geo", "rasterio")
    import rasterio

    no_georeference = rasterio.errors.NotGeoreferencedWarning
    try:
        with (
            rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES, **options),
            warnings.catch_warnings(action="ignore", category=no_georeference),
        ):
            yield rasterio
    except rasterio.errors.RasterioError as error:
        raise DecodeError(str(error.__cause__ or error)) from error


def get_driver(path: Path) -> str | None:
    """A fixed driver, because GDAL would otherwise follow a virtual raster's links to other files and hosts."""
    return _DRIVERS.get(path.suffix.lower())


def _open_dataset(path: Path, page: int = 0) -> Any:
    # Files beside the image, such as external masks, may be of any format. Decoding a whole image ignores them too.
    with configure_gdal(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR") as rasterio:
        return rasterio.open(f"GTIFF_DIR:{page + 1}:{path}" if page else path, driver=get_driver(path))


def to_rasterio_window(window: Window) -> Any:
    from rasterio import windows

    return windows.Window(window.left, window.top, window.width, window.height)


def _read_window(dataset: Any, window: Window) -> tuple[np.ndarray, np.ndarray | None]:
    """(bands, height, width) values, and where the file's internal mask marks them invalid."""
    from rasterio.enums import MaskFlags

    part = to_rasterio_window(window)
    with configure_gdal():
        has_mask = dataset.mask_flag_enums[0] == [MaskFlags.per_dataset]
        return dataset.read(window=part), dataset.read_masks(1, window=part) == 0 if has_mask else None


def _check_block_size(height: int, width: int, planes: int) -> None:
    if height * width > min(MAX_PIXELS, MAX_VALUES // planes):
        raise DecodeError(
            f"its blocks of {width} x {height} are past the limit of {MAX_PIXELS:,} pixels. Save it tiled"
        )


class TiffRaster(Raster):
    """The full-resolution level. GDAL decodes its pages, and tifffile says how they are arranged."""

    path: Path

    def __init__(self, path: Path, file: Any, decode_options: DecodeOptions) -> None:
        series = file.series[0]
        page = series.keyframe
        self.path = path
        self.layout = TiffLayout(file, decode_options, is_windowed=True)
        self.shape = page.imagelength, page.imagewidth
        self.planes = series.size // (page.imagelength * page.imagewidth)
        self.is_striped = not page.is_tiled
        if page.compression != 1:
            _check_block_size(
                page.tilelength or page.rowsperstrip, page.tilewidth or page.imagewidth, page.samplesperpixel
            )
        self._pages: list[int] = list(map(attrgetter("index"), series.pages))
        self._series_axes: dict[str, int] = dict(zip(series.axes, series.shape, strict=True))
        self._has_samples_last = page.axes.endswith("S")
        self._nodata = NodataRule(series)
        self._has_transparency: bool | None = None
        if self.layout.may_have_transparency:  # decided once, so that all windows have the same channels
            self._has_transparency = False
            self._has_transparency = self.layout.has_transparency(self.read_sample())

    def read(self, window: Window) -> np.ndarray:
        pages = [_read_window(open_cached(_open_dataset, self.path, page), window) for page in self._pages]
        values, mask = pages[0]
        values = values[None] if len(pages) == 1 else np.stack([page_values for page_values, _ in pages])
        values = np.moveaxis(values, 1, 3) if self._has_samples_last else values
        sizes = {"Y": window.height, "X": window.width}
        shape: list[int] = [sizes.get(axis, size) for axis, size in self._series_axes.items()]
        values = values.reshape(shape)
        plane_shape = [sizes.get(axis, 1) for axis in self._series_axes]
        invalid = [] if mask is None else [mask.reshape(plane_shape)]
        return self.layout.arrange(self._nodata.apply(values, invalid), self._has_transparency)


def open_large_tiff(path: Path, decode_options: DecodeOptions, raw: bool = False) -> TiffRaster | None:
    """None for a TIFF that is decoded whole: a small one, or one that is rotated, colour-coded or in several files."""
    import tifffile

    try:
        with tifffile.TiffFile(path) as file:
            series = file.series[0]
            page = series.keyframe
            pixel_count = page.imagelength * page.imagewidth
            if not is_large_image(page.imagelength, page.imagewidth, series.size // pixel_count):
                return None
            has_all_pages = len(series.pages) * page.size == series.size and len(set(series.axes)) == len(series.axes)
            if len(get_ome_file_names(file)) > 1 or not (has_all_pages and has_plain_values(file, raw)):
                return None
            if not find_spec("rasterio") and pixel_count <= MAX_PIXELS and series.size <= MAX_VALUES:
                return None
            import_optional("geo", "rasterio")
            return TiffRaster(path, file, decode_options)
    except (
        OSError,
        ValueError,
        IndexError,
        KeyError,
        TypeError,
        ZeroDivisionError,
    ):  # decoding it whole gives the reason
        return None


class Jpeg2000Raster(Raster):
    path: Path

    def __init__(self, path: Path, decode_options: DecodeOptions) -> None:
        dataset = open_cached(_open_dataset, path)
        self.path = path
        self.decode_options = decode_options
        self.shape = dataset.height, dataset.width
        self.planes = dataset.count
        validate_axes((dataset.count, *self.shape), "CYX", decode_options, is_windowed=True)
        block_height, block_width = dataset.block_shapes[0]
        _check_block_size(block_height, block_width, dataset.count)
        colours = [colour.name for colour in dataset.colorinterp]
        self._names = [
            name or (colour if colour in RGB_NAMES else "")
            for name, colour in zip(dataset.descriptions, colours, strict=True)
        ]
        self._nodata = dataset.nodata

    def read(self, window: Window) -> np.ndarray:
        values, _ = _read_window(open_cached(_open_dataset, self.path), window)
        if self._nodata is not None and (values == self._nodata).any():
            values = np.ma.masked_equal(values, self._nodata)
        return select_bands(arrange_axes(values, "CYX", self.decode_options), self.decode_options, self._names)
