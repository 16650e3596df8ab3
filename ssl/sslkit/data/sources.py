"""The interface of a collection of samples: random access, names, labels and a fingerprint."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset

from sslkit.data.images.decode_options import DecodeError, DecodeOptions
from sslkit.data.images.decoding import decode_object
from sslkit.data.images.rasters import ArrayRaster, Raster
from sslkit.data.labels.columns import (
    find_column,
    find_label_column,
    find_matching_columns,
    get_class_names,
    get_column_key,
    get_column_values,
    get_parent_directory_names,
    merge_groupings,
)
from sslkit.data.names import Names, normalise_path
from sslkit.data.sampler import sample_indices
from sslkit.data.storage import call_with_retries
from sslkit.errors import InputError
from sslkit.files import PathLike

if TYPE_CHECKING:
    import pyarrow as pa

_HASHED_SAMPLES = 128
_MAX_HASHED_BYTES = 2**28
_MAX_CACHED_BYTES = 2**30


class Source(ABC):
    location: str
    fingerprint: str  # identifies the data wherever it is stored
    table: "pa.Table | None" = None  # a row of other columns per sample
    paths: Names | None = None  # relative ones, where their directories may name classes
    channels: tuple[str, ...] = ()  # in order, where they have names
    is_decoded = False  # whether packing would gain nothing
    is_stored = True  # whether `location` is a path
    noun = "images"
    name_column = "paths"  # the header of the samples' names in an output table
    identity_description = "names or sizes"  # what `fingerprint` covers
    containers: Sequence[Path] = ()  # the shards or the archive, where samples are read from unpacked copies
    tiles: np.ndarray | None = None  # rows of (image, top, left), if only those tiles are to be trained on
    decode_options = DecodeOptions(bands=())  # once open, with `channels` and `bands` resolved

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int, min_size: int | None = None) -> np.ndarray:
        """(H, W, C) pixels, or `DecodeError`. `min_size` allows a cheaper, smaller decode."""

    def count_training_samples(self, tiles_per_image: int) -> int:
        return len(self) * tiles_per_image if self.tiles is None else len(self.tiles)

    def open_windowed(self, index: int) -> Raster | None:
        """Without decoding any pixel. None for an image that is decoded whole."""
        return None

    def open_raster(self, index: int, min_size: int | None = None) -> Raster:
        return self.open_windowed(index) or ArrayRaster(self.read(index, min_size), self.get_path(index))

    def get_path(self, index: int) -> Path | None:
        """The image's own file, if it has one."""
        return None

    @abstractmethod
    def get_name(self, index: int) -> str: ...

    def read_encoded(self, index: int) -> bytes:
        raise InputError(f"The images in {self.location} are not one file each, so they cannot be kept encoded.")

    def compute_stamp(self) -> str | None:
        """A hash that changes whenever a pixel may have changed. None if that cannot be determined."""
        return None

    def set_decode_options(self, decode_options: DecodeOptions) -> None:
        self.decode_options = decode_options

    def get_files(self) -> Iterable[PathLike]:
        """The files that hold the samples."""
        return ()

    def read_identifying_bytes(self, index: int) -> bytes:
        """Undecoded where possible, since another release of a decoder may round differently."""
        return self.read_encoded(index)

    def iterate_identifying_bytes(self, index: int) -> Iterator[bytes]:
        yield self.read_identifying_bytes(index)

    def compute_content_digest(self) -> str | None:
        """A hash of some samples' content, which copying or packing the data keeps. None where it cannot be known."""
        digest = sha256()
        byte_count = 0
        for index in sample_indices(len(self), _HASHED_SAMPLES):
            with suppress(DecodeError):
                for content in self.iterate_identifying_bytes(index):
                    digest.update(content)
                    byte_count += len(content)
            if byte_count > _MAX_HASHED_BYTES:
                break
        return digest.hexdigest()[:16]

    def select_subset(self, indices: np.ndarray) -> "Source":
        return Subset(self, indices)

    @property
    def columns(self) -> list[str]:
        return [] if self.table is None else list(self.table.column_names)

    def read_annotations(self, targets: Sequence[str] = ()) -> dict[str | None, list[str]]:
        """The columns `targets`, or else that of the labels, as text. Directory names come under the key None."""
        columns = [name for target in targets for name in find_matching_columns(self.columns, target, self.location)]
        if not columns and (column := find_label_column(self.columns)):
            columns = [column]
        if columns and self.table is not None:
            return {name: get_column_values(self.table[name].to_pylist(), name, self.location) for name in columns}
        if self.paths is not None:
            return {None: get_parent_directory_names(self.paths, self.location)}
        others = f" Choose one of {', '.join(self.columns)} with --target (for --val, data.target)."
        raise InputError(f"{self.location} has no column named label.{others if self.columns else ''}")

    def read_labels(self, target: str | None = None) -> list[str]:
        """Each sample's class name, or `UNLABELLED`."""
        ((column, names),) = self.read_annotations([target] if target else []).items()
        return names if column is None else get_class_names(names, column, self.location)

    def read_groups(self, columns: Sequence[str] = ()) -> list[str] | None:
        """Each sample's patient, slide or site, from `columns` or else from a column named group."""
        names: Sequence[str | None] = columns or [None]
        groupings = [groups for name in names if (groups := self.read_group_column(name))]
        return merge_groupings(groupings) if groupings else None

    def read_group_column(self, group: str | None) -> list[str] | None:
        if not (group or "group" in map(get_column_key, self.columns)):
            return None
        column = find_column(self.columns, group or "group", self.location)
        assert self.table is not None
        names = get_column_values(self.table[column].to_pylist(), column, self.location)
        if group and not any(names):
            raise InputError(f"The column {column!r} of {self.location} is empty.")
        return names if any(names) else None


Data = PathLike | Dataset[Any] | Sequence[str] | Source  # the strings are SMILES


class Subset(Source):
    def __init__(self, source: Source, indices: np.ndarray) -> None:
        self.source = source
        self.indices = indices
        self.location = source.location
        self.channels = source.channels
        self.is_decoded = source.is_decoded
        self.is_stored = source.is_stored
        self.containers = source.containers
        self.decode_options = source.decode_options

    def __len__(self) -> int:
        return len(self.indices)

    def read(self, index: int, min_size: int | None = None) -> np.ndarray:
        return self.source.read(int(self.indices[index]), min_size)

    def open_windowed(self, index: int) -> Raster | None:
        return self.source.open_windowed(int(self.indices[index]))

    def open_raster(self, index: int, min_size: int | None = None) -> Raster:
        return self.source.open_raster(int(self.indices[index]), min_size)

    def get_path(self, index: int) -> Path | None:
        return self.source.get_path(int(self.indices[index]))

    def get_name(self, index: int) -> str:
        return self.source.get_name(int(self.indices[index]))

    @property
    def columns(self) -> list[str]:
        return self.source.columns

    def read_annotations(self, targets: Sequence[str] = ()) -> dict[str | None, list[str]]:
        return {name: self._select_values(cells) for name, cells in self.source.read_annotations(targets).items()}

    def read_group_column(self, group: str | None) -> list[str] | None:
        groups = self.source.read_group_column(group)
        return groups and self._select_values(groups)

    def get_files(self) -> Iterable[PathLike]:
        return self.source.get_files()

    def compute_content_digest(self) -> str | None:
        return self.source.compute_content_digest()

    def _select_values(self, cells: list[str]) -> list[str]:
        return [cells[index] for index in self.indices.tolist()]

    def compute_stamp(self) -> str | None:
        whole = self.source.compute_stamp()
        return whole and compute_stamp([], whole.encode(), self.indices.tobytes())


def compute_stamp(files: Iterable[PathLike], *layout: bytes) -> str:
    """Hash the files' paths, sizes, mtimes and ctimes. Unlike the mtime, the ctime cannot be set back."""
    digest = sha256(b"\0".join(layout))
    for file in files:
        try:
            status = os.stat(file)  # noqa: PTH116
            digest.update(ascii((str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
        except (OSError, ValueError):
            digest.update(b"missing")
    return digest.hexdigest()


def compute_fingerprint(names: Iterable[str], sizes: Iterable[int]) -> str:
    digest = sha256()
    for name, size in zip(names, sizes, strict=True):
        digest.update(f"{normalise_path(name)}\0{size}\0".encode())
    return digest.hexdigest()[:16]


class DatasetSource(Source):
    """A torch `Dataset` whose items are images or (image, label) pairs."""

    is_stored = False

    def __init__(self, dataset: Any, decode_options: DecodeOptions) -> None:
        self.dataset = dataset
        self.decode_options = decode_options
        self.location = f"the {type(dataset).__name__}"
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise InputError(f"Data must be a path, or a Dataset with a length and random access: {self.location}.")
        self.fingerprint = f"{type(dataset).__name__} of {len(dataset)}"
        self._labels: dict[str | None, list[str]] | None = None
        self._images: dict[int, Any] = {}  # kept from reading the labels, since an item yields both at once

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, index: int, min_size: int | None = None) -> np.ndarray:
        # A cached image is used once, so that a dataset's random transforms still vary between epochs.
        cached = self._images.pop(index, None)
        return self._read_item(index) if cached is None else cached

    def _read_item(self, index: int) -> np.ndarray:
        item = call_with_retries(lambda: self.dataset[index], f"item {index} of {self.location}")
        return decode_object(item[0] if isinstance(item, tuple | list) else item, self.decode_options)

    def read_identifying_bytes(self, index: int) -> bytes:
        return self._read_item(index).tobytes()

    def compute_content_digest(self) -> str | None:
        """None if its items are random."""
        first, second = (Source.compute_content_digest(self) for _ in range(2))
        return first if first == second else None

    def get_name(self, index: int) -> str:
        return str(index)

    def read_annotations(self, targets: Sequence[str] = ()) -> dict[str | None, list[str]]:
        if targets:
            raise InputError(f"{self.location} has no columns, so it has no {targets[0]!r}.")
        self._labels = self._labels or self._read_labels()
        return self._labels

    def _read_labels(self) -> dict[str | None, list[str]]:
        classes = getattr(self.dataset, "classes", None)
        kinds = set()
        cached_bytes = 0
        labels = []
        for index in range(len(self)):
            item = self.dataset[index]
            label = np.asarray(item[1] if isinstance(item, tuple | list) and len(item) > 1 else None)
            if label.ndim > 1 or not label.size or label.dtype.kind not in "iubUf":
                raise InputError(f"Item {index} of {self.location} is not an (image, class, number or vector) pair.")
            if cached_bytes < _MAX_CACHED_BYTES:
                with suppress(DecodeError):
                    self._images[index] = decode_object(item[0], self.decode_options)
                    cached_bytes += self._images[index].nbytes
            kinds.add("f" if label.size > 1 else label.dtype.kind)
            if label.size > 1:
                labels.append(str(label.tolist()))
            else:  # torchvision numbers each split's classes on their own, so compare their names
                labels.append(str(classes[label.item()] if classes and label.dtype.kind in "iu" else label.item()))
        return {"value": get_column_values(labels, "value", self.location)} if "f" in kinds else {None: labels}
