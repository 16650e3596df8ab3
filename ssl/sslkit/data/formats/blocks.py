"""Images stored contiguously in a few large files: tar shards, unpacked Parquet and packs."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from sslkit.data.images.decode_options import DecodeError, DecodeOptions, select_bands
from sslkit.data.images.decoding import decode_image
from sslkit.data.images.rasters import Raster, Window, is_large_image
from sslkit.data.names import Names, to_printable
from sslkit.data.sources import Source, compute_stamp
from sslkit.data.storage import BlockReader, check_file_size
from sslkit.files import PathLike

# `type` is ENCODED, UNREADABLE, or the numpy code of raw little-endian (H, W, C) pixels.
RECORD_DTYPE = np.dtype([("part", "<u4"), ("offset", "<u8"), ("length", "<u8"), ("shape", "<u4", 3), ("type", "S4")])
ENCODED = b"file"
UNREADABLE = b"bad"  # the block holds the error message
PIXEL_TYPES = (b"u1", b"u2", b"u4", b"u8", b"i1", b"i2", b"i4", b"i8", b"f4")
MASKED = b"m"  # after a pixel type: the pixels are followed by one byte each, which is 1 where they are invalid


def build_encoded_records(part: int, offsets: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    records = np.zeros(len(offsets), RECORD_DTYPE)
    records["part"] = part
    records["offset"] = offsets
    records["length"] = lengths
    records["type"] = ENCODED
    return records


class _BlockRaster(Raster):
    """Maps a window's rows anew for each read, so that the pages of earlier windows do not stay resident."""

    is_striped = True

    def __init__(self, reader: BlockReader, record: Any, decode_options: DecodeOptions) -> None:
        self._reader = reader
        self._part, self._offset, _, shape, self._kind = record.item()
        height, width, self.planes = shape.tolist()
        self.shape = height, width
        self._decode_options = decode_options

    def read(self, window: Window) -> np.ndarray:
        dtype = np.dtype(f"<{self._kind.removesuffix(MASKED).decode()}")
        pixels = self._read_array(self._offset, dtype, window)
        if self._kind.endswith(MASKED):
            mask_offset = self._offset + math.prod(self.shape) * self.planes * dtype.itemsize
            invalid = self._read_array(mask_offset, np.dtype(bool), window)
            pixels = np.ma.MaskedArray(pixels, invalid) if invalid.any() else pixels
        return select_bands(pixels, self._decode_options)

    def _read_array(self, offset: int, dtype: np.dtype[Any], window: Window) -> np.ndarray:
        row_bytes = self.shape[1] * self.planes * dtype.itemsize
        rows = self._reader.read(self._part, offset + window.top * row_bytes, window.height * row_bytes)
        return rows.view(dtype).reshape(window.height, -1, self.planes)[:, window.slices[1]].copy()


class BlockSource(Source):
    def __init__(self, parts: list[Path], records: np.ndarray, names: Names, decode_options: DecodeOptions) -> None:
        self.reader = BlockReader(parts)
        self.records = records
        self.names = names
        self.decode_options = decode_options

    def __len__(self) -> int:
        return len(self.records)

    def get_name(self, index: int) -> str:
        return to_printable(self.names[index])

    def compute_stamp(self) -> str:
        return compute_stamp((part.absolute() for part in self.reader.paths), self.records.tobytes())

    def read_encoded(self, index: int) -> bytes:
        kind, block = self._read_block(index)
        return block.tobytes() if kind == ENCODED else super().read_encoded(index)

    def read(self, index: int, min_size: int | None = None) -> np.ndarray:
        return self.read_with(index, self.decode_options, min_size)

    def read_with(self, index: int, decode_options: DecodeOptions, min_size: int | None) -> np.ndarray:
        kind, block = self._read_block(index)
        if kind == ENCODED:
            return decode_image(block.tobytes(), decode_options, min_size)
        shape = self.records["shape"][index]
        dtype = np.dtype(f"<{kind.removesuffix(MASKED).decode()}")
        byte_count = int(shape.prod()) * dtype.itemsize
        pixels = block[:byte_count].view(dtype).reshape(shape)
        if kind.endswith(MASKED):
            pixels = np.ma.MaskedArray(pixels, block[byte_count:].view(bool).reshape(shape))
        return select_bands(pixels, decode_options)

    def open_windowed(self, index: int) -> Raster | None:
        return self.open_windowed_with(index, self.decode_options)

    def open_windowed_with(self, index: int, decode_options: DecodeOptions) -> Raster | None:
        record = self.records[index]
        is_large = record["type"] not in (ENCODED, UNREADABLE) and is_large_image(*record["shape"].tolist())
        return _BlockRaster(self.reader, record, decode_options) if is_large else None

    def get_files(self) -> Iterable[PathLike]:
        return self.reader.paths

    def _read_block(self, index: int) -> tuple[bytes, np.ndarray]:
        part, offset, length, _, kind = self.records[index].item()
        check_file_size(length)
        block = self.reader.read(part, offset, length)
        if kind == UNREADABLE:
            raise DecodeError(block.tobytes().decode(errors="replace"))
        return kind, block
