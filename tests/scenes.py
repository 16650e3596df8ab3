"""Generated satellite scenes and microscopy plates."""

import numpy as np
import rasterio
import zarr
from scipy.ndimage import gaussian_filter


def use_small_windows(monkeypatch):
    """Images of a few hundred pixels a side then take the path of whole scenes, in several windows."""
    monkeypatch.setattr("sslkit.data.images.rasters.VALUES_PER_WINDOW", 2**15)
    monkeypatch.setattr("sslkit.data.images.rasters._MIN_WINDOWED_PIXELS", 100**2)


def write_geotiff(path, pixels, pixel_size=10, driver="GTiff", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width, count = pixels.shape
    transform = rasterio.Affine(pixel_size, 0, 399960, 0, -pixel_size, 5300040)
    with rasterio.open(
        path, "w", driver, width, height, count, "EPSG:32633", transform, pixels.dtype, **options
    ) as dataset:
        dataset.write(pixels.transpose(2, 0, 1))
    return path


def build_landscape(shape, bands=5, seed=0):
    """Smooth regions of the classes 10, 20 and 30, and noisy pixels with a spectrum for each."""
    generator = np.random.default_rng(seed)
    classes = gaussian_filter(generator.normal(size=(3, *shape)), (0, 9, 9)).argmax(0)
    spectra = np.random.default_rng(0).uniform(500, 3000, (3, bands))
    pixels = spectra[classes] + generator.normal(0, 100, (*shape, bands))
    return pixels.astype(np.uint16), (10 + 10 * classes).astype(np.uint8)


def write_labelled_scene(directory, shape=(150, 200), seed=0):
    """`images/scene.tif`, whose lower left corner is nodata, and `masks/scene.tif`."""
    pixels, mask = build_landscape(shape, seed=seed)
    pixels[-40:, :50] = 0
    write_geotiff(directory / "images/scene.tif", pixels, nodata=0, tiled=True, blockxsize=32, blockysize=32)
    write_geotiff(directory / "masks/scene.tif", mask[..., None])
    return directory


def _write_ome_attributes(group, attributes):
    is_version_3 = group.metadata.zarr_format == 3
    group.attrs.update({"ome": attributes | {"version": "0.5"}} if is_version_3 else attributes)


def write_ome_zarr(path, planes, zarr_format=3):
    """(C, H, W) planes, as a pyramid with the axes TCZYX."""
    group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    for level in range(2):
        group.create_array(str(level), data=planes[None, :, None, :: 2**level, :: 2**level], chunks=(1, 1, 1, 128, 128))
    pyramid = {"axes": [{"name": axis} for axis in "tczyx"], "datasets": [{"path": "0"}, {"path": "1"}]}
    channels = [{"label": f"stain {index}"} for index in range(len(planes))]
    _write_ome_attributes(group, {"multiscales": [pyramid], "omero": {"channels": channels}})


def write_plate(path, wells):
    """`wells` maps a path such as A/1 to its fields' planes."""
    _write_ome_attributes(zarr.open_group(path, mode="w"), {"plate": {"wells": [{"path": well} for well in wells]}})
    for well, fields in wells.items():
        images = [{"path": str(index)} for index in range(len(fields))]
        _write_ome_attributes(zarr.open_group(path / well, mode="w"), {"well": {"images": images}})
        for index, planes in enumerate(fields):
            write_ome_zarr(path / well / str(index), planes)
