"""Reads bytes with retries, and distinguishes a missing file from an unavailable file system."""

import errno
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from sslkit.data.images.decode_options import MAX_FILE_BYTES, DecodeError
from sslkit.errors import StorageUnavailableError

RETRY_DELAYS = (0.1, 0.5, 2, 5, 15)  # seconds
_FILE_ERROR_CODES = frozenset({errno.ENOENT, errno.EACCES, errno.EPERM, errno.EISDIR, errno.ELOOP})
_MAX_OPEN_FILES = 128
_MAPPED_BYTES = 2**22


def call_with_retries[T](read: Callable[[], T], name: object) -> T:
    for delay in (*RETRY_DELAYS, None):
        try:
            return read()
        except OSError as error:
            if _is_file_error(error):
                raise DecodeError(error.strerror or str(error)) from error
            if delay is None:
                raise StorageUnavailableError(
                    f"Cannot read {name}, after {len(RETRY_DELAYS)} retries: {error.strerror}."
                ) from error
            time.sleep(delay)
    raise AssertionError


def _is_file_error(error: OSError) -> bool:
    """A lost mount or an expired ticket also makes files missing or forbidden, but their directories too."""
    if error.errno is None:  # from a decoder, not from the system
        return True
    directory = Path(os.fsdecode(error.filename)).parent if isinstance(error.filename, str | bytes | Path) else Path()
    return error.errno in _FILE_ERROR_CODES and os.access(directory, os.R_OK)


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise DecodeError(f"its {size:,} bytes are past the limit of {MAX_FILE_BYTES:,}")


class _OpenFiles(dict[int, IO[bytes]]):
    """File handles by part number, for one thread of one process: a handle's position cannot be shared."""

    def __init__(self) -> None:
        self.pid = os.getpid()

    def __del__(self) -> None:
        for file in self.values():
            file.close()


class BlockReader:
    """Reads parts of a few large files. It keeps them open, because cluster file systems are slow to open one."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self._thread_state = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockReader, (self.paths,)

    def read(self, part: int, offset: int, length: int) -> np.ndarray:
        """Read bytes. A long block is memory-mapped, so that reading a tile touches only its own pages."""

        def read_once() -> np.ndarray:
            try:
                file: Any = self._get_open_file(part)
                if length >= _MAPPED_BYTES:
                    if os.fstat(file.fileno()).st_size >= offset + length:
                        return np.asarray(np.memmap(file, np.uint8, "c", offset, length))
                else:
                    block = np.empty(length, np.uint8)
                    file.seek(offset)
                    if file.readinto(block) == length:
                        return block
                raise OSError(errno.EIO, "the file ends too soon")
            except OSError as error:
                self._thread_state.files = _OpenFiles()  # a handle may have gone stale
                raise OSError(errno.EIO, error.strerror) from error  # a shard is never one sample's fault

        return call_with_retries(read_once, self.paths[part])

    def _get_open_file(self, part: int) -> IO[bytes]:
        files = getattr(self._thread_state, "files", None)
        if files is None or files.pid != os.getpid() or len(files) > _MAX_OPEN_FILES:
            files = self._thread_state.files = _OpenFiles()
        if part not in files:
            files[part] = self.paths[part].open("rb", buffering=0)
        return files[part]
