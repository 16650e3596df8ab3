"""Parquet files: tables of paths, and Hugging Face's, which hold the images themselves."""

import json
from array import array
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from sslkit.console import logger, show_progress
from sslkit.data.cache import get_cache_directory, load_or_compute
from sslkit.data.formats.blocks import BlockSource, build_encoded_records
from sslkit.data.formats.tables import build_table_source
from sslkit.data.images.decode_options import DecodeOptions
from sslkit.data.labels.columns import find_column, get_column_key
from sslkit.data.names import Names
from sslkit.data.sources import Source, compute_fingerprint
from sslkit.errors import InputError


def open_parquet(shards: list[Path], location: str, decode_options: DecodeOptions) -> Source:
    try:
        with shards[0].open("rb") as file:
            schema = parquet.read_schema(file)
        embedded = [field.name for field in schema if _is_image_column(field.type)]
        if embedded:
            return _open_embedded_images(
                shards, _find_image_column(embedded, location, decode_options), embedded, location, decode_options
            )
        source = build_table_source(
            shards[0], _concatenate_tables([_read_columns(shard, []) for shard in shards]), decode_options
        )
    except (pa.ArrowException, KeyError, ValueError, AttributeError) as error:
        raise InputError(f"{location} is damaged, or is not Parquet with one set of columns: {error}") from error
    source.location = location
    return source


def _is_image_column(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary()) or (pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0)


def _find_image_column(embedded: list[str], location: str, decode_options: DecodeOptions) -> str:
    if len(embedded) == 1:
        return embedded[0]
    if len(decode_options.channels) != 1:
        raise InputError(f"{location} has several columns of images. Choose one, as in data.channels={embedded[0]}.")
    return find_column(embedded, decode_options.channels[0], location)


def _concatenate_tables(tables: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="permissive")


def _read_columns(shard: Path, excluded: list[str]) -> pa.Table:
    """Read the table, with Hugging Face's class indices replaced by names. -1 is unlabelled."""
    with shard.open("rb") as file:
        reader = parquet.ParquetFile(file)
        table = reader.read([name for name in reader.schema_arrow.names if name not in excluded])
        metadata = json.loads((reader.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    for name, feature in metadata.get("info", {}).get("features", {}).items():
        if isinstance(feature, dict) and feature.get("names") and name in table.column_names:
            classes = dict(enumerate(feature["names"]))
            named = pa.array([classes.get(index) for index in table[name].to_pylist()], pa.string())
            table = table.set_column(table.column_names.index(name), name, named)
    return table


def _open_embedded_images(
    shards: list[Path], column: str, excluded: list[str], location: str, decode_options: DecodeOptions
) -> Source:
    logger.info(
        f"Parquet cannot be read one image at a time, so they are read from unpacked copies in {get_cache_directory()}."
    )
    parts = []
    records = []
    names = Names()
    with show_progress("unpacking") as show:
        for number, shard in enumerate(shards):
            parts.append(load_or_compute(shard, f"images of {column}", partial(_extract_images, shard, column)))
            with shard.open("rb") as file:
                rows = parquet.read_metadata(file).num_rows
            lengths = np.fromfile(parts[-1], np.int64, offset=parts[-1].stat().st_size - 8 * rows)
            records.append(build_encoded_records(number, lengths.cumsum() - lengths, lengths))
            for row in range(rows):
                names.append(f"{shard}/{row}")
            show(number / len(shards), f"{number + 1:,} shards")
    source = BlockSource(parts, np.concatenate(records), names, decode_options)
    source.location = location
    source.table = _concatenate_tables([_read_columns(shard, excluded) for shard in shards])
    source.channels = (
        decode_options.channels
        if list(map(get_column_key, decode_options.channels)) == [get_column_key(column)]
        else ()
    )
    source.fingerprint = compute_fingerprint([""] * len(source), source.records["length"].tolist())
    return source


def _extract_images(shard: Path, column: str, out: IO[bytes]) -> None:
    """The images' bytes, then their lengths."""
    lengths = array("q")
    with shard.open("rb") as file:
        for rows in parquet.ParquetFile(file, buffer_size=2**20).iter_batches(64, columns=[column]):
            cells: list[Any] = rows[column].to_pylist()
            lengths.extend(out.write((cell["bytes"] if isinstance(cell, dict) else cell) or b"") for cell in cells)
    out.write(lengths)
