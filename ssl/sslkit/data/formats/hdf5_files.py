"""One dataset of an HDF5 file: a single image, or images along its first axis."""

import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa

from sslkit.data.images import chunked_rasters
from sslkit.data.images.decode_options import DecodeError, DecodeOptions
from sslkit.data.images.rasters import Raster
from sslkit.data.sources import Source, compute_fingerprint, compute_stamp
from sslkit.errors import InputError
from sslkit.files import PathLike

_MAX_INFERRED_CHANNELS = 16


class Hdf5Source(Source):
    def __init__(self, path: Path, key: str | None, decode_options: DecodeOptions) -> None:
        self.path = path
        self.location = f"{path}:{key}" if key else str(path)
        self.decode_options = decode_options
        try:
            self.name = chunked_rasters.find_hdf5_images(path, key)
        except DecodeError as error:
            raise InputError(f"Cannot use {self.location}: {error}.") from error
        datasets = chunked_rasters.list_hdf5_datasets(path)
        images = datasets[self.name]
        self._is_collection = self._has_sample_axis(images.shape, chunked_rasters.get_hdf5_axes(images))
        self._length = int(images.shape[0]) if self._is_collection else 1
        centre = images[tuple(slice(size // 2, size // 2 + 4) for size in images.shape)]
        self.fingerprint = compute_fingerprint([f"{images.shape} {images.dtype}"], [zlib.crc32(centre.tobytes())])
        group = self.name.rpartition("/")[0]
        columns = {
            name.rpartition("/")[2]: dataset[()] if dataset.dtype.kind in "biuf" else dataset.asstr()[()]
            for name, dataset in datasets.items()
            if self._is_collection and name.rpartition("/")[0] == group and dataset.shape == (len(self),)
            if dataset.dtype.kind in "biufS" or (dataset.dtype.metadata or {}).get("vlen") in (str, bytes)
        }
        self.table = pa.table({name: values.tolist() for name, values in columns.items()}) if columns else None

    def _has_sample_axis(self, shape: tuple[int, ...], named_axes: str | None) -> bool:
        if self.decode_options.axes:
            return len(shape) > len(self.decode_options.axes)
        if named_axes:
            return named_axes[0] not in "TZCYX"
        if len(shape) == 3 and min(shape[0], shape[2]) > _MAX_INFERRED_CHANNELS:
            raise InputError(
                f"{self.location} has shape {shape}. Set data.axes to YX if those are {shape[0]:,} images, "
                "or else to CYX, YXC or ZYX."
            )
        return len(shape) > 3

    def __len__(self) -> int:
        return self._length

    def open_windowed(self, index: int) -> Raster:
        prefix = (index,) if self._is_collection else ()
        return chunked_rasters.open_hdf5_image(self.path, self.name, self.decode_options, prefix)

    def read(self, index: int, min_size: int | None = None) -> np.ndarray:
        return self.open_windowed(index).read_all()

    def read_identifying_bytes(self, index: int) -> bytes:
        return self.open_windowed(index).read_sample().tobytes()

    def get_name(self, index: int) -> str:
        return f"{self.location}/{index}" if self._is_collection else self.location

    def get_files(self) -> Iterable[PathLike]:
        return [self.path]

    def compute_stamp(self) -> str:
        return compute_stamp([self.path.absolute()], self.name.encode())
