"""Locates the repository directories that ship in the wheel."""

from pathlib import Path

_PACKAGE = Path(__file__).parent


def get_resource_directory(name: str) -> Path:
    in_wheel = _PACKAGE / "shipped_files" / name
    return in_wheel if in_wheel.is_dir() else _PACKAGE.parents[1] / name
