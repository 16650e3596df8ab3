"""Tables of chosen samples, in a form that `--data` takes."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from sslkit.data.formats.channel_files import ChannelSource
from sslkit.data.formats.directories import FileSource
from sslkit.data.formats.selections import INDEX_COLUMN, TILE_COLUMNS, TableRows, TileSource
from sslkit.data.labels.columns import find_label_column, get_column_key
from sslkit.data.sources import Source
from sslkit.errors import InputError
from sslkit.export.feature_files import Columns


def build_sample_table(source: Source, indices: np.ndarray, results: Columns | None = None) -> Columns:
    """The columns that locate the samples, then the source's own, then `results`."""
    columns = _locate_samples(source, indices)
    own = source.table.take(indices).to_pydict() if source.columns and source.table else {}
    images, rows = (source.source, source.indices[indices]) if isinstance(source, TileSource) else (source, indices)
    if images.paths is not None and not find_label_column(list(own)):
        with suppress(InputError):  # directories that are not classes
            labels = images.read_labels()
            own["label"] = [labels[row] for row in rows.tolist()]
    added = columns | (results or {})
    taken = set(map(get_column_key, added))
    for name, values in own.items():
        while get_column_key(name) in taken:
            name = f"table_{name}"
        taken.add(get_column_key(name))
        columns[name] = values
    return columns | added


def _locate_samples(source: Source, indices: np.ndarray) -> Columns:
    if source.noun != "images" or not source.is_stored:
        return {source.name_column: list(map(source.get_name, indices.tolist()))}
    if isinstance(source, TableRows):
        columns = _locate_samples(source.source, source.indices[indices])
        if isinstance(source, TileSource):
            columns |= dict(zip(TILE_COLUMNS, source.windows[indices].T.tolist(), strict=True))
        return columns
    if isinstance(source, FileSource):
        return {"path": _list_paths(source, indices)}
    if isinstance(source, ChannelSource) and isinstance(source.files, FileSource) and (np.diff(source.ends) == 1).all():
        members = source.members.reshape(len(source), -1)[indices]
        return {
            channel: _list_paths(source.files, rows) for channel, rows in zip(source.channels, members.T, strict=True)
        }
    return {"path": [str(Path(source.location).absolute())] * len(indices), INDEX_COLUMN: indices.tolist()}


def _list_paths(source: FileSource, indices: np.ndarray) -> list[Any]:
    root = source.root.absolute()
    return [str(root / source.files[index]) for index in indices.tolist()]
