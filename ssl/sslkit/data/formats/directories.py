"""Images that are one file each."""

import os
from array import array
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from stat import S_ISDIR, S_ISREG

import numpy as np

from sslkit.data.images.chunked_rasters import HDF5_SUFFIXES, list_zarr_images
from sslkit.data.images.decode_options import MAX_FILE_BYTES, DecodeError, DecodeOptions
from sslkit.data.images.decoding import decode_image, has_image_suffix
from sslkit.data.images.raster_files import is_always_windowed, is_zarr_name, open_raster_file
from sslkit.data.images.rasters import Raster
from sslkit.data.images.tiff import SIGNATURES
from sslkit.data.names import Names, is_ignored_file, normalise_path, to_printable
from sslkit.data.sources import Source, compute_stamp
from sslkit.data.storage import call_with_retries, check_file_size
from sslkit.errors import InputError

MISSING_SIZE = -1  # in place of a size
_CHUNK_BYTES = 2**26


class DirectoryListing:
    """The images below a directory, in an order that is the same on any system, and its other files."""

    def __init__(self, root: Path) -> None:
        self.names = Names()
        self.sizes = array("q")
        self.others = Names()
        try:
            for name in _walk_directory(str(root), "", frozenset()):
                if has_image_suffix(name):
                    self._add_image(root, name)
                else:
                    self.others.append(name)
            if not len(self.names):  # beside images, HDF5 files usually hold weights or features
                others = list(self.others)
                self.others = Names(name for name in others if not name.lower().endswith(HDF5_SUFFIXES))
                for name in others:
                    if name.lower().endswith(HDF5_SUFFIXES):
                        self._add_image(root, name)
        except OSError as error:
            raise InputError(f"Cannot list {error.filename}: {error.strerror}.") from error

    def _add_image(self, root: Path, name: str) -> None:
        self.names.append(name)
        self.sizes.append(get_file_size(f"{root}/{name}"))

    def count_others_by_suffix(self) -> str:
        counts = Counter(Path(name).suffix.lower() or "no suffix" for name in self.others)
        return to_printable(", ".join(f"{count} {suffix}" for suffix, count in counts.most_common(5)))


def get_file_size(path: str) -> int:
    try:
        status = os.stat(path)  # noqa: PTH116  # a Path per file would double the time to list a million
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return MISSING_SIZE
    if S_ISDIR(status.st_mode) and is_zarr_name(path):
        return 0
    return status.st_size if S_ISREG(status.st_mode) else MISSING_SIZE  # reading a pipe or a device may never end


def _walk_directory(directory: str, prefix: str, ancestors: frozenset[str]) -> Iterator[str]:
    """Yield relative names.

    Symlinks are followed, except in a cycle. A dangling one is listed so that it is reported.
    """
    real = os.path.realpath(directory)
    if real in ancestors:
        return
    with os.scandir(directory) as entries:
        names = [
            entry.name + "/" * entry.is_dir()
            for entry in entries
            if not is_ignored_file(entry.name) and (entry.is_file() or entry.is_dir() or entry.is_symlink())
        ]
    names.sort(key=normalise_path)
    for name in names:
        if name.lower().endswith(".zarr/"):
            yield from (prefix + name[:-1] + image for image in list_zarr_images(Path(directory, name)))
        elif name.endswith("/"):
            yield from _walk_directory(f"{directory}/{name[:-1]}", prefix + name, ancestors | {real})
        else:
            yield prefix + name


class FileSource(Source):
    def __init__(self, root: Path, files: Names, sizes: "array[int]", decode_options: DecodeOptions) -> None:
        self.root = root
        self.files = files
        self.sizes = sizes
        self.decode_options = decode_options
        self.companions = Names()  # further files that hold planes of these images

    def __len__(self) -> int:
        return len(self.files)

    def get_path(self, index: int) -> Path:
        if self.sizes[index] == MISSING_SIZE:
            raise DecodeError("there is no such file" if self.files[index] else "its row names no file")
        return self.root / self.files[index]

    def read_encoded(self, index: int) -> bytes:
        path = self.get_path(index)
        if is_always_windowed(self.files[index]):
            raise InputError(f"{path} cannot be kept encoded: its format is read only from its own file.")
        check_file_size(self.sizes[index])
        return call_with_retries(path.read_bytes, path)

    def open_windowed(self, index: int) -> Raster | None:
        return open_raster_file(self.get_path(index), self.decode_options)

    def read(self, index: int, min_size: int | None = None) -> np.ndarray:
        if (is_always_windowed(self.files[index]) or self.sizes[index] > _CHUNK_BYTES) and (
            raster := self.open_windowed(index)
        ):
            return raster.read_all()
        data = self.read_encoded(index)
        is_tiff = data.startswith(SIGNATURES)
        return decode_image(data, self.decode_options, min_size, path=self.get_path(index) if is_tiff else None)

    def iterate_identifying_bytes(self, index: int) -> Iterator[bytes]:
        path = self.get_path(index)
        if is_zarr_name(self.files[index]):
            yield self.open_raster(index).read_sample().tobytes()
            return
        hashed_bytes = self.sizes[index] if self.sizes[index] <= MAX_FILE_BYTES else _CHUNK_BYTES
        with call_with_retries(lambda: path.open("rb"), path) as file:
            for _ in range(0, hashed_bytes, _CHUNK_BYTES):
                yield call_with_retries(partial(file.read, min(hashed_bytes, _CHUNK_BYTES)), path)

    def get_files(self) -> Iterator[str]:
        root = str(self.root.absolute())
        for name in chain(self.files, self.companions):
            path = os.path.join(root, name)  # noqa: PTH118
            if is_zarr_name(name):  # rewriting a chunk leaves the image's directory unchanged
                yield from sorted(map(str, Path(path).rglob("*")))
            yield path

    def compute_stamp(self) -> str:
        return compute_stamp(self.get_files())

    def get_name(self, index: int) -> str:
        return to_printable(str(self.root / self.files[index]))
