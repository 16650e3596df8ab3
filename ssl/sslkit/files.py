"""Atomic writes and checks on output paths."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from sslkit.errors import InputError

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once it is complete and flushed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        yield partial
        _sync_path(partial, os.O_RDWR)
        replace_durably(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def replace_durably(source: Path, destination: Path) -> None:
    source.replace(destination)
    if os.name == "posix":
        _sync_path(destination.parent, os.O_RDONLY)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(text, "utf-8", "backslashreplace")


def _sync_path(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def resolve_output_path(requested: PathLike, *, directory: bool) -> Path:
    """Check that `requested` is writable, before the work that produces it."""
    path = Path(requested).expanduser()
    if path.exists() and path.is_dir() != directory:
        raise InputError(f"{path} is a {'file, not a directory' if directory else 'directory, not a file'}.")
    parent_directory = next(
        parent for parent in (path.absolute() / "_" if directory else path.absolute()).parents if parent.exists()
    )
    if not parent_directory.is_dir() or not os.access(parent_directory, os.W_OK):
        raise InputError(f"Cannot write {path}: {parent_directory} is not a writable directory.")
    return path


def resolve_table_path(requested: PathLike | None) -> Path | None:
    if requested is not None and Path(requested).suffix.lower() != ".csv":
        raise InputError(f"The result is a table, so {requested} must end in .csv.")
    return None if requested is None else resolve_output_path(requested, directory=False)


def resolve_new_directory(requested: PathLike) -> Path:
    """A writable directory that does not exist yet, or is empty."""
    directory = resolve_output_path(requested, directory=True)
    check_no_other_files(directory)
    return directory


def check_format_version(version: int, supported_version: int, path: Path) -> None:
    if version > supported_version:
        raise InputError(f"{path} was written by a newer sslkit. Upgrade to open it.")


def check_no_other_files(directory: Path, allowed_names: Collection[str] = ()) -> None:
    """Refuse an output directory that holds anything but hidden files and `allowed_names`."""
    other_names = sorted(entry.name for entry in directory.glob("[!._]*") if entry.name not in allowed_names)
    if other_names:
        raise InputError(f"{directory} already holds other files ({other_names[0]}). Choose a new or empty directory.")


def write_files(directory: Path, contents: Mapping[str, bytes]) -> None:
    """Each file atomically, in order."""
    for name, content in contents.items():
        with atomic_write(directory / name) as partial:
            partial.write_bytes(content)
