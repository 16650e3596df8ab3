"""The one check that a command's output neither replaces nor joins its inputs."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sslkit.data.images.decoding import has_image_suffix
from sslkit.data.sources import Source
from sslkit.errors import InputError
from sslkit.files import PathLike

# What runs, exports and packs are read from.
_METADATA_FILES = (
    "config.yaml",
    "config.json",
    "preprocessing.json",
    "predictor.json",
    "metrics.jsonl",
    "scores.json",
    "sslkit-pack.json",
    "samples.parquet",
    "index.bin",
)


def check_not_an_input(output: Path | None, *inputs: object) -> None:
    """Raise `InputError` if writing `output` would change any of `inputs`.

    Args:
        output: The file to be written, if there is one.
        inputs: Open sources, paths and encoder names. Other objects are not stored, and are ignored.
    """
    if output is None:
        return
    for item in inputs:
        location = _get_location(item)
        if location and location.is_dir() and has_image_suffix(output.name) and _is_inside(output, location):
            raise InputError(f"{output} would become one of the images in {location}. Write it somewhere else.")
        if output.exists() and any(_is_same_file(output, path) for path in _list_files(item, location)):
            raise InputError(f"{output} is the data itself, or another input. Choose another name for the result.")


def _get_location(item: object) -> Path | None:
    if isinstance(item, Source):
        item = item.location if item.is_stored else None
    if not isinstance(item, str | os.PathLike):
        return None
    path = Path(item).expanduser()
    return path if path.exists() else Path(re.sub(r"^hf:|(@[^@/]+)+$", "", os.fspath(item))).expanduser()


def _is_inside(path: Path, directory: Path) -> bool:
    return (path.absolute().parent.resolve() / path.name).is_relative_to(directory.resolve())


def _list_files(item: object, location: Path | None) -> Iterator[PathLike]:
    if location:
        yield from (location, *(location / name for name in _METADATA_FILES))
        yield from (*location.glob("*.safetensors"), *location.glob("checkpoints/*"), *location.glob("snapshots/*"))
    if isinstance(item, Source):
        yield from item.containers
        yield from item.get_files()


def _is_same_file(output: Path, path: PathLike) -> bool:
    with suppress(OSError, ValueError):  # a table may name files that do not exist
        return output.samefile(path)
    return False
