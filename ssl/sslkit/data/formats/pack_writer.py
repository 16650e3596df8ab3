"""Appends images to a pack's part files and to its index."""

import os
import shutil
from tempfile import TemporaryFile
from time import monotonic
from typing import IO

import numpy as np

from sslkit.data.formats.blocks import MASKED, RECORD_DTYPE
from sslkit.data.formats.packs import PackDirectory
from sslkit.data.images.decode_options import DecodeError
from sslkit.data.images.rasters import Raster, Window
from sslkit.errors import InputError

PART_BYTES = 2**32
COMMIT_SECONDS = 10


class PackWriter:
    """Records reach the index only after their blocks have reached the disk."""

    def __init__(self, directory: PackDirectory, written: np.ndarray) -> None:
        self.directory = directory
        self.pending = list[tuple[object, ...]]()
        self.committed_at = monotonic()
        self.part, offset, length = map(int, written[-1].item()[:3] if len(written) else (0, 0, 0))
        self.index = _truncate_file(directory.index, written.nbytes)
        self.file = _truncate_file(directory.get_part_path(self.part), offset + length)

    def append(self, block: tuple[bytes, tuple[int, ...], bytes]) -> None:
        kind, shape, content = block
        offset = self._start_block()
        self.file.write(content)
        self._finish_block(offset, shape, kind)

    def append_raster(self, raster: Raster, name: str) -> None:
        offset = self._start_block()
        is_masked = False
        with TemporaryFile(dir=self.directory.path) as mask:  # it follows the last row, if any value is invalid
            try:
                corner = raster.read(Window(0, 0, 1, 1))
                for band in raster.iterate_rows():
                    for row in band:  # each is copied, and a whole band's copy would double the memory
                        self.file.write(np.ascontiguousarray(row, row.dtype.newbyteorder("<")).data)
                        if np.ma.is_masked(row):
                            is_masked = True
                            mask.write(np.ascontiguousarray(np.ma.getmaskarray(row)).data)
                        else:
                            mask.seek(row.size, os.SEEK_CUR)
                    del band, row
            except DecodeError as error:
                raise InputError(f"Cannot read all of {name}: {error}.") from error
            if is_masked:
                mask.truncate()
                mask.seek(0)
                shutil.copyfileobj(mask, self.file)
        self._finish_block(offset, (*raster.shape, corner.shape[2]), corner.dtype.str[1:].encode() + MASKED * is_masked)

    def _start_block(self) -> int:
        if self.file.tell() >= PART_BYTES:
            _flush_file(self.file)
            self.file.close()
            self.part += 1
            self.file = _truncate_file(self.directory.get_part_path(self.part), 0)
        self.file.write(bytes(-self.file.tell() % 8))  # aligned for any type
        return self.file.tell()

    def _finish_block(self, offset: int, shape: tuple[int, ...], kind: bytes) -> None:
        self.pending.append((self.part, offset, self.file.tell() - offset, shape, kind))
        if monotonic() - self.committed_at > COMMIT_SECONDS:
            self._commit()

    def _commit(self) -> None:
        _flush_file(self.file)
        pending = self.pending
        self.pending = []
        self.committed_at = monotonic()
        self.index.write(np.array(pending, RECORD_DTYPE).tobytes())
        _flush_file(self.index)

    def close(self) -> None:
        with self.index, self.file:
            self._commit()


def _truncate_file(path: os.PathLike[str], length: int) -> IO[bytes]:
    file = open(path, "ab")  # noqa: PTH123, SIM115
    if file.tell() < length:
        file.close()
        raise InputError(f"{path} is truncated. Pack the data again, into another directory.")
    file.truncate(length)
    file.seek(length)
    return file


def _flush_file(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
