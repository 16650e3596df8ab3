"""The directory that `sslkit pack` writes."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from sslkit.data.formats.blocks import ENCODED, MASKED, PIXEL_TYPES, RECORD_DTYPE, UNREADABLE, BlockSource
from sslkit.data.images.decode_options import DecodeOptions
from sslkit.data.images.rasters import Raster
from sslkit.data.names import Names
from sslkit.data.sources import Source
from sslkit.errors import InputError
from sslkit.files import check_format_version

FORMAT_VERSION = 2  # adds masked blocks, band selection and the manifest's `content` and `stamp`
MANIFEST = "sslkit-pack.json"
NAME_COLUMN = "__name__"
_UNCHANGED = DecodeOptions()


class PackSource(BlockSource):
    content_digest: str | None  # of the data that was packed
    packed_decode_options: DecodeOptions

    def compute_content_digest(self) -> str | None:
        return self.content_digest

    def set_decode_options(self, decode_options: DecodeOptions) -> None:
        """Refuse settings that the stored pixels contradict. What packing applied is not applied again."""
        names = ["channels", "axes", "projection", "bands"]
        for name in names if self.is_decoded else names[:1]:
            packed = getattr(self.packed_decode_options, name)
            requested = getattr(decode_options, name)
            if packed and requested and requested != packed:
                raise InputError(
                    f"{self.location} was packed with data.{name} = {packed}, so it cannot be {requested}."
                )
        self.decode_options = decode_options.model_copy(
            update={"bands": decode_options.bands or self.packed_decode_options.bands or ()}
        )

    def read(self, index: int, min_size: int | None = None) -> np.ndarray:
        return self.read_with(index, self._get_remaining_options(), min_size)

    def open_windowed(self, index: int) -> Raster | None:
        return self.open_windowed_with(index, self._get_remaining_options())

    def _get_remaining_options(self) -> DecodeOptions:
        return _UNCHANGED if self.is_decoded and self.packed_decode_options.bands else self.decode_options


class PackDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / MANIFEST
        self.index = path / "index.bin"
        self.table = path / "samples.parquet"

    def get_part_path(self, number: int) -> Path:
        return self.path / f"part-{number:05d}.bin"

    def read_manifest(self) -> dict[str, Any]:
        try:
            manifest = dict(json.loads(self.manifest.read_bytes()))
            check_format_version(manifest["format_version"], FORMAT_VERSION, self.path)
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self.manifest} is damaged. Pack the data again, into another directory.") from None
        return manifest

    def read_records(self) -> np.ndarray:
        """The complete index records. Their blocks were flushed before them."""
        count = self.index.stat().st_size // RECORD_DTYPE.itemsize if self.index.exists() else 0
        return np.fromfile(self.index, RECORD_DTYPE, count) if count else np.zeros(0, RECORD_DTYPE)

    def open(self, decode_options: DecodeOptions) -> Source:
        import pyarrow as pa
        from pyarrow import parquet

        manifest = self.read_manifest()
        records = self.read_records()
        try:
            if len(records) < manifest["samples"]:
                done = f"{len(records):,} of {manifest['samples']:,} images"
                raise InputError(f"{self.path} is unfinished ({done}). Run the same sslkit pack command again.")
            with self.table.open("rb") as file:
                table = parquet.read_table(file)
            source = PackSource(
                self._validate_parts(records), records, Names(table[NAME_COLUMN].to_pylist()), decode_options
            )
            source.fingerprint = manifest["fingerprint"]
            source.channels = tuple(manifest["channels"])
            source.is_decoded = not manifest["options"]["keep_encoded"]
            source.content_digest = manifest.get("content")
            source.packed_decode_options = DecodeOptions(
                **manifest["options"]["reading"] | {"channels": source.channels}
            )
            if len(table) != len(records):
                raise ValueError("its index and its table differ in length")
        except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.path} is damaged, or was not copied whole: {error}.") from error
        for name in (
            ("axes", "projection", "alpha_is_data") if source.is_decoded and not decode_options.is_resolved else ()
        ):
            if getattr(decode_options, name) and not getattr(source.packed_decode_options, name):
                raise InputError(f"{self.path} was decoded without data.{name}. Pack the data again with that setting.")
        source.location = str(self.path)
        source.table = table.drop_columns([NAME_COLUMN])
        return source

    def _validate_parts(self, records: np.ndarray) -> list[Path]:
        widths = np.zeros(len(records), np.uint64)
        for kind in PIXEL_TYPES:
            widths[records["type"] == kind] = int(kind[1:])
            widths[records["type"] == kind + MASKED] = int(kind[1:]) + 1
        is_raw = ~np.isin(records["type"], [ENCODED, UNREADABLE])
        if (records["shape"].prod(1, dtype=np.uint64) * widths != records["length"])[is_raw].any():
            raise ValueError("its index has lengths that contradict its shapes")
        parts: list[Path] = []
        for number in range(int(records["part"].max()) + 1):
            within = records[records["part"] == number]
            if self.get_part_path(number).stat().st_size < (within["offset"] + within["length"]).max(initial=0):
                raise ValueError(f"{self.get_part_path(number).name} is truncated")
            parts.append(self.get_part_path(number))
        return parts
