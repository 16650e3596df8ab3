"""Selects the reader of an image file that can be read by window."""

from pathlib import Path

from sslkit.data.images import chunked_rasters
from sslkit.data.images.decode_options import DecodeOptions
from sslkit.data.images.decoding import WINDOWED_SUFFIXES
from sslkit.data.images.gdal_rasters import Jpeg2000Raster, open_large_tiff
from sslkit.data.images.rasters import Raster


def is_zarr_name(name: str) -> bool:
    return name[-5:].lower() == ".zarr" or ".zarr/" in name


def is_always_windowed(name: str) -> bool:
    return name[-5:].lower().endswith(WINDOWED_SUFFIXES + chunked_rasters.HDF5_SUFFIXES) or ".zarr/" in name


def open_raster_file(path: Path, decode_options: DecodeOptions, raw: bool = False) -> Raster | None:
    """Read only the header. None for a file that is decoded whole. `raw` is as for `decode_image`."""
    suffix = path.suffix.lower()
    if suffix in (".tif", ".tiff"):
        return open_large_tiff(path, decode_options, raw)
    if suffix == ".jp2":
        return Jpeg2000Raster(path, decode_options)
    if suffix in chunked_rasters.HDF5_SUFFIXES:
        return chunked_rasters.open_hdf5_image(path, chunked_rasters.find_hdf5_images(path, None), decode_options)
    return (
        chunked_rasters.open_zarr_image(path, decode_options)
        if is_zarr_name(path.as_posix()) and path.is_dir()
        else None
    )
