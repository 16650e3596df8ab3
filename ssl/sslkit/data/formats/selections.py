"""Tables that select samples of a container, or tiles of images. `curate` and `select` write them."""

import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa

from sslkit.data.images.decode_options import DecodeError, DecodeOptions, check_image_size
from sslkit.data.images.rasters import Raster, Window
from sslkit.data.images.standalone import compute_tile_origins
from sslkit.data.skipping import SkippedSamples
from sslkit.data.sources import Source, Subset, compute_stamp
from sslkit.errors import InputError

INDEX_COLUMN = "sample_index"
TILE_COLUMNS = ("tile_top", "tile_left", "tile_size")


class TableRows(Subset):
    """Samples of another source, with the columns of the table that lists them."""

    read_annotations = Source.read_annotations
    read_group_column = Source.read_group_column
    columns = Source.columns

    def __init__(self, source: Source, indices: np.ndarray, table: pa.Table | None, location: str) -> None:
        super().__init__(source, indices)
        self.table = table
        self.location = location
        self.fingerprint = compute_stamp([], source.fingerprint.encode(), indices.tobytes())[:16]

    def set_decode_options(self, decode_options: DecodeOptions) -> None:
        self.source.set_decode_options(decode_options)
        self.decode_options = self.source.decode_options


class TileSource(TableRows):
    """Each sample is a square window of an image."""

    def __init__(
        self, source: Source, indices: np.ndarray, windows: np.ndarray, table: pa.Table | None, location: str
    ) -> None:
        """`windows` has a row of `TILE_COLUMNS` for each of `indices`."""
        super().__init__(source, indices, table, location)
        self.windows = windows
        self.fingerprint = compute_stamp([], self.fingerprint.encode(), windows.tobytes())[:16]

    def read(self, index: int, min_size: int | None = None) -> np.ndarray:
        top, left, size = self.windows[index].tolist()
        check_image_size(size, size)
        raster = self._open_image(int(self.indices[index]))
        if top >= raster.shape[0] or left >= raster.shape[1]:
            raise DecodeError(f"its tile at row {top} and column {left} lies outside it")
        return raster.read(raster.clip(Window(top, left, size, size)))

    def get_name(self, index: int) -> str:
        top, left, size = self.windows[index].tolist()
        return f"{super().get_name(index)}[{top}:{top + size}, {left}:{left + size}]"

    def _open_image(self, index: int) -> Raster:
        """The last one stays open, since a table lists an image's tiles together."""
        key = self, self.source.get_name(index)
        if getattr(_LATEST, "key", None) != key:
            _LATEST.raster = self.source.open_raster(index)
            _LATEST.key = key
        return _LATEST.raster

    open_windowed = Source.open_windowed
    open_raster = Source.open_raster
    get_path = Source.get_path

    def compute_stamp(self) -> str | None:
        images = super().compute_stamp()
        return images and compute_stamp([], images.encode(), self.windows.tobytes())


_LATEST = threading.local()


def list_tiles(source: Source, tile: int) -> TileSource:
    """All tiles of all readable images."""
    indices = []
    windows = []
    skipped = SkippedSamples(source, len(source))
    for index in range(len(source)):
        try:
            origins = compute_tile_origins(source.open_raster(index).shape, tile)
        except DecodeError as error:
            skipped.add({index: str(error)})
            continue
        indices += [index] * len(origins)
        windows += [(*origin, tile) for origin in origins]
    table = source.table.take(indices) if source.columns and source.table else None
    return TileSource(source, np.array(indices), np.array(windows), table, source.location)


def read_index_column(table: pa.Table, column: str, location: object) -> np.ndarray:
    cells = [str(cell) for cell in table[column].to_pylist()]
    invalid = next((cell for cell in cells if not (cell.isdecimal() and len(cell) < 19)), None)
    if invalid is not None:
        raise InputError(f"The column {column!r} of {location} holds {invalid!r}, and needs whole numbers from 0.")
    return np.array(list(map(int, cells)), np.int64)


def apply_tile_columns(source: Source) -> Source:
    """`source` itself, unless its table says which tile of its image each row is."""
    table = source.table
    if table is None or not set(TILE_COLUMNS) <= set(source.columns):
        return source
    windows = np.column_stack([read_index_column(table, name, source.location) for name in TILE_COLUMNS])
    return TileSource(source, np.arange(len(source)), windows, table.drop_columns(list(TILE_COLUMNS)), source.location)


def open_container_rows(path: Path, table: pa.Table, open_container: Callable[[Path], Source]) -> Source:
    """Its first column names one container, such as a pack or an array file, and `INDEX_COLUMN` its samples."""
    containers = set(table.column(0).to_pylist())
    if len(containers) != 1:
        raise InputError(f"{path} has the column {INDEX_COLUMN}, so all its rows must name one container.")
    location = path.parent / containers.pop()
    if location.suffix.lower() in (".csv", ".tsv", ".txt"):
        raise InputError(f"{path} selects rows of {location}, which is a table itself.")
    container = open_container(location)
    indices = read_index_column(table, INDEX_COLUMN, path)
    if indices.max() >= len(container):
        raise InputError(f"{path} selects sample {indices.max():,}, and {location} has {len(container):,}.")
    return TableRows(container, indices, table.drop_columns([table.column_names[0], INDEX_COLUMN]), str(path))
