"""One .npy or .npz file that holds all the images, along its first axis."""

import shutil
import zlib
from functools import cached_property
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import pyarrow as pa

from sslkit.console import logger
from sslkit.data.cache import get_cache_directory, load_or_compute
from sslkit.data.images.decode_options import DecodeOptions, select_bands
from sslkit.data.images.decoding import read_array_header
from sslkit.data.images.stacks import arrange_axes, infer_axes, validate_axes
from sslkit.data.sampler import sample_indices
from sslkit.data.sources import Source, compute_fingerprint, compute_stamp
from sslkit.errors import InputError, format_suggestion

_HASHED_IMAGES = 8


class ArraySource(Source):
    is_decoded = True

    def __init__(self, path: Path, location: str, decode_options: DecodeOptions) -> None:
        self.path = path
        self.location = location
        self.decode_options = decode_options
        self.shape = shape = self._array.shape
        if len(shape) < 3 or (len(shape) == 3 and shape[2] <= 4):
            raise InputError(f"{location} has shape {shape}. Images need (N, H, W), (N, H, W, C) or (N, C, H, W).")
        # Samples have no names and equal sizes, so the fingerprint needs their content.
        sums = [
            zlib.crc32(self._array[row].flat[:: 1 + self._array[0].size // 4096].tobytes())
            for row in self._get_hashed_indices()
        ]
        self.fingerprint = compute_fingerprint([f"{shape} {self._array.dtype}"] * len(sums), sums)

    def _get_hashed_indices(self) -> list[int]:
        return sample_indices(len(self), _HASHED_IMAGES)

    @cached_property
    def _array(self) -> np.ndarray:
        return np.asarray(np.lib.format.open_memmap(self.path, "r"))

    def __getstate__(self) -> dict[str, Any]:
        # Pickling the memory map would copy it.
        return {name: value for name, value in vars(self).items() if name != "_array"}

    def read_identifying_bytes(self, index: int) -> bytes:
        return self._array[index].tobytes()

    def __len__(self) -> int:
        return int(self.shape[0])

    def read(self, index: int, min_size: int | None = None) -> np.ndarray:
        axes = validate_axes(self.shape[1:], infer_axes(self.shape[1:]), self.decode_options)
        return select_bands(arrange_axes(np.array(self._array[index]), axes, self.decode_options), self.decode_options)

    def compute_stamp(self) -> str:
        return compute_stamp([self.path.absolute()])

    def get_name(self, index: int) -> str:
        return f"{self.location}/{index}"


def open_array(path: Path, key: str | None, decode_options: DecodeOptions) -> Source:
    """`key` names an array of a .npz file."""
    try:
        if path.suffix.lower() == ".npy":
            return ArraySource(path, str(path), decode_options)
        with ZipFile(path) as archive:
            return _open_archive(archive, path, key, decode_options)
    except (ValueError, BadZipFile, EOFError, TokenError, zlib.error) as error:
        raise InputError(f"{path} is damaged, or is not an array of numbers: {error}") from error


def _open_archive(archive: ZipFile, path: Path, key: str | None, decode_options: DecodeOptions) -> Source:
    headers = {name[:-4]: read_array_header(archive.open(name)) for name in archive.namelist() if name.endswith(".npy")}
    stacks = [name for name, (shape, _) in headers.items() if len(shape) >= 3]
    if key is None and len(stacks) != 1:
        choice = (
            f"several arrays of images ({', '.join(stacks)}). Choose one, as in {path}:{stacks[0]}" if stacks else ""
        )
        raise InputError(f"{path} holds {choice or 'no array with three axes or more'}.")
    chosen = key or stacks[0]
    if chosen not in stacks:
        raise InputError(f"{path} has no array of images named {chosen!r}.{format_suggestion(chosen, stacks)}")

    def unpack(file: IO[bytes]) -> None:
        logger.info(f"Unpacking {chosen} into {get_cache_directory()}, so that it can be read one image at a time.")
        shutil.copyfileobj(archive.open(f"{chosen}.npy"), file)

    source = ArraySource(load_or_compute(path, chosen, unpack), f"{path}:{key}" if key else str(path), decode_options)
    source.containers = [path]
    # With x_train and x_test, y_train belongs to x_train and is named y.
    split = set(chosen.split("_")) & {"train", "val", "valid", "test"}
    columns = {
        "_".join(word for word in name.split("_") if word not in split): np.load(archive.open(f"{name}.npy"))
        for name, (shape, dtype) in headers.items()
        if shape[:1] == (len(source),) and len(shape) <= 2 and dtype.kind in "biufU" and split <= set(name.split("_"))
    }
    source.table = pa.table(
        {name: (column.ravel() if column[0].size == 1 else column).tolist() for name, column in columns.items()}
    )
    return source
