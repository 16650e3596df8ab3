"""WebDataset shards and other tar files, read in place through an index."""

import gzip
import json
import re
import shutil
import tarfile
import zlib
from collections import Counter, defaultdict
from contextlib import suppress
from os.path import commonprefix
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from sslkit.console import logger, show_progress
from sslkit.data.cache import get_cache_directory, load_or_compute
from sslkit.data.formats.blocks import BlockSource, build_encoded_records
from sslkit.data.images.decode_options import DecodeOptions
from sslkit.data.images.decoding import has_image_suffix
from sslkit.data.names import Names, is_ignored_file, to_printable
from sslkit.data.sources import Source, compute_fingerprint
from sslkit.data.workers import map_in_workers
from sslkit.distributed.cores import count_usable_cores
from sslkit.errors import InputError

_LOCATION_COLUMNS = ["__name__", "__offset__", "__length__"]
_MAX_METADATA_BYTES = 100_000
_MAX_COLUMNS = 200


def open_tar_shards(shards: list[Path], location: str, decode_options: DecodeOptions) -> Source:
    if any(shard.suffix.lower() != ".tar" for shard in shards):
        logger.info(f"Compressed shards are read from unpacked copies in {get_cache_directory()}.")
    parts = []
    records = []
    tables = []
    names = Names()
    inner = Names()
    with show_progress("indexing") as show:
        workers = min(count_usable_cores(), len(shards), 16) if len(shards) > 4 else 0
        for number, (part, index) in enumerate(map_in_workers(_load_index, shards, workers)):
            with index.open("rb") as file:
                table = parquet.read_table(file)
            parts.append(part)
            records.append(
                build_encoded_records(number, table["__offset__"].to_numpy(), table["__length__"].to_numpy())
            )
            for name in table["__name__"].to_pylist():
                inner.append(name)
                names.append(f"{shards[number]}/{name}")
            tables.append(table)
            show(number / len(shards), f"{number + 1:,} shards")
    if not len(names):
        raise InputError(f"No images in {location}.")
    if not decode_options.channel_pattern:
        _check_one_image_per_sample(inner, location)
    source = BlockSource(parts, np.concatenate(records), names, decode_options)
    source.location = location
    source.fingerprint = compute_fingerprint(inner, source.records["length"].tolist())
    source.table = pa.concat_tables(tables, promote_options="default").drop_columns(_LOCATION_COLUMNS)
    shared = commonprefix([min(inner), max(inner)]).rfind("/") + 1  # noqa: RUF071
    source.paths = Names(name[shared:] for name in inner)
    return source


def _get_sample_key(name: str) -> str:
    """The name without its extensions. Unlike in WebDataset, a part such as the `5uM` of `0.5uM` is not one."""
    return re.sub(r"(\.[^\W\d]\w*)+$", "", name)


def _get_stem(name: str) -> str:
    return name.rpartition(".")[0]


def _check_one_image_per_sample(names: Names, location: str) -> None:
    """Otherwise masks would be trained on as images."""
    head = [names[index] for index in range(min(len(names), 100))]
    kinds = Counter(name.removeprefix(f"{_get_sample_key(name)}.") for name in head)
    if len(set(map(_get_sample_key, head))) <= len(head) / 2 + 1 and len(kinds) > 1 and min(kinds.values()) > 1:
        first, second = list(kinds)[:2]
        raise InputError(
            f"The samples in {location} hold several images (.{first} and .{second}). Choose with a pattern, as in "
            rf"--set 'data.channel_pattern=\.([^/]+)$' --set data.channels={first}"
        )


def _load_index(shard: Path) -> tuple[Path, Path]:
    """The uncompressed shard and its index."""

    def unpack(file: IO[bytes]) -> None:
        with gzip.open(shard) as stream:
            shutil.copyfileobj(stream, file)

    try:
        plain = shard if shard.suffix.lower() == ".tar" else load_or_compute(shard, "tar", unpack)
        return plain, load_or_compute(shard, "index", lambda file: parquet.write_table(_build_index(plain), file))
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{shard} is damaged, or is not a tar file: {error}.") from error


def _build_index(shard: Path) -> pa.Table:
    """A row per image: its offset and length, its .cls file, and the scalar entries of its .json file."""
    entries = list[tuple[str, int, int]]()
    sidecars = defaultdict[str, dict[str, str]](dict)
    with shard.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            name = to_printable(member.name.removeprefix("./"))
            if not (member.isfile() or member.islnk()) or any(map(is_ignored_file, name.split("/"))):
                continue
            if has_image_suffix(name):
                content = archive.getmember(member.linkname) if member.islnk() else member
                entries.append((name, content.offset_data, content.size))
            elif name.endswith((".cls", ".json")) and member.isfile() and member.size <= _MAX_METADATA_BYTES:
                file.seek(member.offset_data)
                sidecars[_get_stem(name)] |= _parse_metadata(name, file.read(member.size))
        file.seek(archive.offset)
        # Tarfile treats a truncated or bad header as the end.
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it ends without its closing block")
    # A sidecar with an image's own stem describes only that image. Any other describes all images of its sample.
    shared = defaultdict[str, dict[str, str]](dict)
    for stem in sorted(sidecars.keys() - {_get_stem(name) for name, _, _ in entries}):
        shared[_get_sample_key(stem)] |= sidecars[stem]
    rows = [
        shared.get(_get_sample_key(name), {})
        | sidecars.get(_get_sample_key(name), {})
        | sidecars.get(_get_stem(name), {})
        for name, _, _ in entries
    ]
    columns = [key for key, _ in Counter(key for row in rows for key in row).most_common(_MAX_COLUMNS)]
    types = [pa.string(), pa.int64(), pa.int64()]
    return pa.table(
        {key: pa.array([row.get(key) for row in rows], pa.string()) for key in columns}
        | {
            key: pa.array([entry[index] for entry in entries], types[index])
            for index, key in enumerate(_LOCATION_COLUMNS)
        }
    )


def _parse_metadata(name: str, content: bytes) -> dict[str, str]:
    if name.endswith(".cls"):
        return {"cls": content.decode(errors="replace").strip()}
    with suppress(ValueError, AttributeError, RecursionError):  # bad metadata does not invalidate the image
        return {key: str(value) for key, value in json.loads(content).items() if isinstance(value, str | int | float)}
    return {}
