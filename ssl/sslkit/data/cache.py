"""A disk cache of unpacked copies and indexes, for files without random access. Every entry can be rebuilt."""

import os
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import IO

import numpy as np

from sslkit import __version__
from sslkit.errors import InputError
from sslkit.files import atomic_write

_VERSION = 2


def get_cache_directory() -> Path:
    directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "sslkit")
    return Path(os.environ.get("SSLKIT_CACHE") or directory).expanduser().absolute()


def load_or_compute(original: Path, purpose: str, write: Callable[[IO[bytes]], object]) -> Path:
    """The path of the cache entry that `write` derives from `original`. It is rebuilt when `original` changes."""
    status = original.stat()
    # Copying with `cp -p` or unpacking can restore a file's size and mtime, but not its ctime.
    identity = ascii(
        [_VERSION, str(original.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, purpose]
    )
    path = get_cache_directory() / f"{original.name[:50]}-{sha256(identity.encode()).hexdigest()[:16]}"
    if not path.exists():
        try:
            get_cache_directory().mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds copies of the user's images
            with atomic_write(path) as partial, partial.open("wb") as file:
                write(file)
        except OSError as error:
            if error.errno is None:  # from a decompressor, for the caller to explain
                raise
            advice = "Set SSLKIT_CACHE to another directory."
            raise InputError(f"Cannot unpack {original} into {path.parent}: {error.strerror}. {advice}") from error
    return path


def load_or_compute_array(name: str, key: str | None, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """`compute()`, cached under `key` unless that is None. The cache is optional here, so its errors are ignored."""
    if key is None:
        return compute()
    digest = sha256(ascii([_VERSION, __version__, key]).encode()).hexdigest()[:32]
    path = get_cache_directory() / name / f"{digest}.npy"
    with suppress(OSError, ValueError, EOFError):
        return np.load(path)
    values = compute()
    with suppress(OSError):
        get_cache_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_write(path) as partial, partial.open("wb") as file:
            np.save(file, values)
    return values
