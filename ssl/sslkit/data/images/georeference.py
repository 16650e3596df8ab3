"""Where an image lies on a map."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from sslkit.data.images.gdal_rasters import configure_gdal, get_driver

_WORLD_FILE_SUFFIXES = (".tfw", ".tifw", ".wld")


class Georeference(NamedTuple):
    crs: Any  # rasterio's, or None
    transform: Any  # affine, from (column, row) to map coordinates


def read_georeference(path: Path | None) -> Georeference | None:
    """From a GeoTIFF's or JPEG 2000's own tags, or from its world file."""
    driver = path and get_driver(path)
    if not (path and driver) or (driver == "GTiff" and not _may_be_georeferenced(path)):
        return None
    with configure_gdal() as rasterio, rasterio.open(path.absolute(), driver=driver) as dataset:
        return None if dataset.transform.is_identity else Georeference(dataset.crs, dataset.transform)


def _may_be_georeferenced(path: Path) -> bool:
    """Other TIFFs do not need rasterio."""
    import tifffile

    with suppress(tifffile.TiffFileError), tifffile.TiffFile(path) as file:
        tags = file.pages.first.tags
        if "ModelTiepointTag" in tags or "ModelTransformationTag" in tags:
            return True
    return any(path.with_suffix(suffix).exists() for suffix in _WORLD_FILE_SUFFIXES)
