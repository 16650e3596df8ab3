"""A table with a column of paths, or with one such column per channel."""

import re
import unicodedata
from array import array
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa

from sslkit.console import logger
from sslkit.data.formats.channel_files import ChannelSource
from sslkit.data.formats.delimited import read_delimited
from sslkit.data.formats.directories import MISSING_SIZE, FileSource, get_file_size
from sslkit.data.formats.selections import INDEX_COLUMN, apply_tile_columns, open_container_rows
from sslkit.data.images.decode_options import DecodeOptions
from sslkit.data.images.decoding import has_image_suffix
from sslkit.data.labels.columns import find_column, get_column_key
from sslkit.data.names import Names
from sslkit.data.sources import Source, compute_fingerprint
from sslkit.errors import InputError

_PATH_COLUMNS = (
    "path",
    "paths",
    "image_path",
    "file_path",
    "filepath",
    "file",
    "file_name",
    "filename",
    "image",
    "img",
)
_INSPECTED_ROWS = 100


def open_delimited(path: Path, decode_options: DecodeOptions, open_container: Callable[[Path], Source]) -> Source:
    table = read_delimited(path, {*_PATH_COLUMNS, *map(get_column_key, decode_options.channels)})
    if table.column_names[:2] == ["path", INDEX_COLUMN]:
        return apply_tile_columns(open_container_rows(path, table, open_container))
    return apply_tile_columns(build_table_source(path, table, decode_options))


def build_table_source(path: Path, table: pa.Table, decode_options: DecodeOptions) -> Source:
    """Relative paths start from the table's own directory."""
    if not len(table):
        raise InputError(f"No images in {path}: it has no rows.")
    columns = _find_path_columns(path, table, decode_options)
    directory = str(path.parent)
    names = Names()
    sizes = array("q")
    kept = array("q")
    rows = (
        row for part in table.select(columns).to_batches(10_000) for row in zip(*part.to_pydict().values(), strict=True)
    )
    for number, row in enumerate(rows):
        files = [_resolve_path(directory, str(cell or "")) for cell in row]
        # Other rows hold units, totals or remarks.
        if any(size != MISSING_SIZE or has_image_suffix(name) for name, size in files):
            kept.append(number)
            for name, size in files:
                names.append(name)
                sizes.append(size)
    if not kept:
        raise InputError(f"The column {columns[0]!r} of {path} names no image file. Give each path with its suffix.")
    if len(kept) < len(table):
        logger.info(f"Ignoring {len(table) - len(kept):,} rows of {path} that name no image file.")
        table = table.take(np.array(kept))
    if max(sizes) == MISSING_SIZE:
        advice = "Write its paths relative to the table's directory, or in full for this machine"
        example = names[0] if re.match(r"[A-Za-z]:/", names[0]) else path.parent / names[0]
        raise InputError(f"None of the files in {path} exists, such as {example}. {advice}.")
    source: Source = FileSource(path.parent, names, sizes, decode_options)
    source.location = str(path)
    source.fingerprint = compute_fingerprint((name.rpartition("/")[2] for name in names), sizes)
    if len(columns) > 1:
        source = ChannelSource(source, np.arange(len(names)), np.arange(len(names) + 1), tuple(columns), decode_options)
    source.table = table.drop_columns(columns)
    source.channels = decode_options.channels if _are_channels_columns(table, decode_options) else ()
    return source


def _are_channels_columns(table: pa.Table, decode_options: DecodeOptions) -> bool:
    """Whether `decode_options.channels` lists columns of paths, and not bands or a pattern's values."""
    if set(map(get_column_key, decode_options.channels)) & set(map(get_column_key, table.column_names)):
        return True
    return bool(decode_options.channels) and decode_options.is_resolved and not decode_options.channel_pattern


def _find_path_columns(path: Path, table: pa.Table, decode_options: DecodeOptions) -> list[str]:
    head = table.slice(0, _INSPECTED_ROWS).to_pydict()
    by_content = [name for name, cells in head.items() if any(has_image_suffix(str(cell)) for cell in cells)]
    if _are_channels_columns(table, decode_options):
        try:
            return [find_column(table.column_names, name, str(path)) for name in decode_options.channels]
        except InputError as error:
            raise InputError(f"{error} data.channels lists the columns of paths, in order.") from None
    by_name = [name for name in table.column_names if get_column_key(name) in _PATH_COLUMNS]
    choices = by_content or by_name
    if len(choices) == 1:
        return choices
    if not choices:
        raise InputError(f"{path} has no column of image files. Name it path, or give its name in data.channels.")
    raise InputError(
        f"{path} has several columns of files. Give the one to use, or one per channel, as in "
        f"--set 'data.channels=[{', '.join(choices)}]'."
    )


def _resolve_path(directory: str, cell: str) -> tuple[str, int]:
    """Return the path and the file's size, trying other separators and Unicode forms for tables from other systems."""
    name = cell.strip()
    if not name:
        return name, MISSING_SIZE
    size = get_file_size(name if name.startswith("/") else f"{directory}/{name}")
    if size == MISSING_SIZE:
        name = re.sub(r"^~(?=/)", lambda _: str(Path.home()), name.replace("\\", "/"))
        for spelling in dict.fromkeys(unicodedata.normalize(form, name) for form in ("NFC", "NFD")):
            size = get_file_size(str(Path(directory, spelling)))
            if size != MISSING_SIZE:
                return spelling, size
    return name, size
