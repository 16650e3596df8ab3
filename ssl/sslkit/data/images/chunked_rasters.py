"""Windows of OME-Zarr images and of HDF5 datasets."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sslkit.data.images.decode_options import MAX_VALUES, DecodeError, DecodeOptions, select_bands
from sslkit.data.images.rasters import Raster, Window, open_cached
from sslkit.data.images.stacks import arrange_axes, infer_axes, to_multichannel, validate_axes
from sslkit.errors import SslkitError, import_optional

HDF5_SUFFIXES = (".h5", ".hdf5")
_MAX_METADATA_BYTES = 2**26
_MAX_ZARR_DEPTH = 3  # a plate, its wells and their fields


class ChunkedRaster(Raster):
    """An array that reads a part when it is sliced. `prefix` indexes its leading axes."""

    def __init__(
        self,
        opener: tuple[Any, ...],
        named_axes: str | None,
        decode_options: DecodeOptions,
        band_names: Sequence[str] = (),
        prefix: tuple[int, ...] = (),
    ) -> None:
        """`opener` holds the arguments of `open_cached`."""
        array = open_cached(*opener)
        shape = array.shape[len(prefix) :]
        if math.prod(array.chunks or [1]) > MAX_VALUES:
            raise DecodeError(f"its chunks of {array.chunks} are past the limit of {MAX_VALUES:,} values")
        if named_axes and len(named_axes) != len(shape):
            raise DecodeError(f"its axes {named_axes} do not match its shape {shape}")
        self._is_kept = [not named_axes or size > 1 or named_axes[axis] in "YX" for axis, size in enumerate(shape)]
        shape = tuple(size for size, is_kept in zip(shape, self._is_kept, strict=True) if is_kept)
        named_axes = named_axes and "".join(
            axis for axis, is_kept in zip(named_axes, self._is_kept, strict=True) if is_kept
        )
        self._axes = validate_axes(shape, named_axes or infer_axes(shape), decode_options, is_windowed=True)
        self.shape = shape[self._axes.index("Y")], shape[self._axes.index("X")]
        self.planes = math.prod(shape) // math.prod(self.shape)
        self.is_striped = array.chunks is None
        self._opener = opener
        self._prefix = prefix
        self._decode_options = decode_options
        self._band_names = band_names
        self._has_named_channels = "C" in (named_axes or "")

    def read(self, window: Window) -> np.ndarray:
        slices = dict(zip("YX", window.slices, strict=True))
        selection = iter(slices.get(axis, slice(None)) for axis in self._axes)
        index = (*self._prefix, *(next(selection) if is_kept else 0 for is_kept in self._is_kept))
        try:
            values = np.asarray(open_cached(*self._opener)[index])
        except (OSError, RuntimeError, ValueError) as error:
            raise DecodeError(f"a damaged chunk: {error}") from error
        options = self._decode_options
        pixels = select_bands(arrange_axes(values, self._axes, options), options, self._band_names)
        return to_multichannel(pixels) if self._has_named_channels else pixels


def _read_zarr_attributes(directory: Path) -> dict[str, Any]:
    """Of a group, in OME-Zarr 0.4 or 0.5."""
    for path in (directory / ".zattrs", directory / "zarr.json"):
        if path.is_file() and path.stat().st_size <= _MAX_METADATA_BYTES:
            attributes = dict(json.loads(path.read_bytes()))
            attributes = attributes.get("attributes", attributes)
            return dict(attributes.get("ome", attributes))
    return {}


def _check_relative_path(name: str) -> str:
    if not isinstance(name, str) or name.startswith("/") or {"", ".", ".."} & set(name.split("/")):
        raise ValueError(f"{name!r} is not a path inside it")
    return name


def list_zarr_images(directory: Path, depth: int = _MAX_ZARR_DEPTH) -> list[str]:
    """The relative paths of a plate's fields or of a container's series. A single image has the path ``."""
    try:
        attributes = _read_zarr_attributes(directory) if depth else {}
        children = attributes.get("plate", {}).get("wells") or attributes.get("well", {}).get("images") or []
        names = [_check_relative_path(child["path"]) for child in children]
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):  # opening it as an image gives the reason
        return [""]
    if "bioformats2raw.layout" in attributes and not names:
        names = sorted((path.name for path in directory.iterdir() if path.name.isdecimal()), key=int)
    return [f"/{name}{inner}" for name in names for inner in list_zarr_images(directory / name, depth - 1)] or [""]


def _open_zarr_array(path: Path) -> Any:
    import_optional("zarr", "zarr")
    import zarr

    array = zarr.open_array(zarr.storage.LocalStore(path, read_only=True), mode="r")
    if "pickle" in repr([array.filters, array.compressors, array.serializer]).lower():
        raise DecodeError("its chunks are pickled, and reading them could run code")
    return array


def open_zarr_image(directory: Path, decode_options: DecodeOptions) -> Raster:
    """The full-resolution level of an OME-Zarr image, or a plain Zarr array."""
    try:
        attributes = _read_zarr_attributes(directory)
        if "multiscales" not in attributes:
            return ChunkedRaster((_open_zarr_array, directory), None, decode_options)
        pyramid = attributes["multiscales"][0]
        axes = "".join(axis if isinstance(axis, str) else axis["name"] for axis in pyramid.get("axes", "tczyx"))
        names = [channel.get("label", "") for channel in attributes.get("omero", {}).get("channels", [])]
        level = directory / _check_relative_path(pyramid["datasets"][0]["path"])
        return ChunkedRaster((_open_zarr_array, level), axes.upper(), decode_options, names)
    except (DecodeError, SslkitError):
        raise
    except Exception as error:  # zarr raises many kinds for damaged metadata
        raise DecodeError(f"not an OME-Zarr image or a Zarr array: {error!r}") from error


def _open_hdf5_datasets(path: Path) -> dict[str, Any]:
    import_optional("hdf5", "h5py")
    import h5py

    datasets = {}

    def collect(name: str, item: Any) -> None:
        # Virtual and external datasets would read other files. `visititems` follows no link.
        if isinstance(item, h5py.Dataset) and item.shape and not (item.is_virtual or item.external):
            datasets[name] = item

    try:
        h5py.File(path, "r", locking=False).visititems(collect)
    except OSError as error:
        raise DecodeError(f"not an HDF5 file, or a damaged one: {error}") from error
    return datasets


def list_hdf5_datasets(path: Path) -> dict[str, Any]:
    return dict(open_cached(_open_hdf5_datasets, path))


def _open_hdf5_dataset(path: Path, name: str) -> Any:
    return list_hdf5_datasets(path)[name]


def find_hdf5_images(path: Path, key: str | None) -> str:
    """The name of the dataset `key`, or of the only one that can hold images."""
    datasets = list_hdf5_datasets(path)
    names = [name for name, dataset in datasets.items() if dataset.ndim > 1 and dataset.dtype.kind in "biuf"]
    if key is None:
        names = [name for name in names if sorted(datasets[name].shape)[-2] >= 8]  # others hold labels
    chosen = [name for name in names if key in (None, name, f"/{name}")]
    if len(chosen) != 1:
        found = (
            f"its datasets of images are {', '.join(names[:20])}. Choose one, as in {path.name}:{names[0]}"
            if names
            else ""
        )
        raise DecodeError(found or "it holds no dataset of images")
    return chosen[0]


def get_hdf5_axes(dataset: Any) -> str | None:
    """From its dimension labels, if each is one letter."""
    labels = [dimension.label.upper() for dimension in dataset.dims]
    return "".join(labels) if all(len(label) == 1 for label in labels) else None


def open_hdf5_image(path: Path, name: str, decode_options: DecodeOptions, prefix: tuple[int, ...] = ()) -> Raster:
    axes = get_hdf5_axes(open_cached(_open_hdf5_dataset, path, name))
    return ChunkedRaster((_open_hdf5_dataset, path, name), axes and axes[len(prefix) :], decode_options, prefix=prefix)
