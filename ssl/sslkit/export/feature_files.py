"""Writes features beside the names of their samples."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import numpy as np

from sslkit.errors import InputError
from sslkit.files import atomic_write

if TYPE_CHECKING:
    import pyarrow as pa

MAX_PADDED_BYTES = 2**28
SUFFIXES = (".npz", ".parquet", ".csv")
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"[-+]?\d*\.?\d*([eE][-+]?\d+)?")
_RESERVED_COLUMNS = re.compile(r"features|feature_\d+")
Columns = dict[str, list[Any]]


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"Cannot tell which format to write {path} in. End its name in {', '.join(SUFFIXES)}.")


def check_text_fits(path: Path, table: "pa.Table") -> None:
    """An .npz pads every cell of a text column to the longest, and `numpy.load` holds all of that in memory."""
    for name in table.column_names if path.suffix.lower() == ".npz" else ():
        lengths = [len(str(value)) for value in table[name].to_pylist()]
        padded_bytes = 4 * len(lengths) * max(lengths)
        if padded_bytes > max(MAX_PADDED_BYTES, 40 * sum(lengths)):
            raise InputError(
                f"The column {name!r} has a cell of {max(lengths):,} characters, which would pad it to "
                f"{padded_bytes / 1e6:,.0f} MB in an .npz file. Write .parquet or .csv instead."
            )


def write_features(path: Path, features: np.ndarray, paths: list[str], columns: Columns, key: str = "paths") -> None:
    suffix = path.suffix.lower()
    columns = {
        f"table_{name}" if name == key or _RESERVED_COLUMNS.fullmatch(name) else name: values
        for name, values in columns.items()
    }
    if suffix == ".csv":
        # "./" keeps a spreadsheet from reading a formula, and names the same file.
        paths = [f"./{name}" if name.startswith(_FORMULA_PREFIXES) else name for name in paths]
        numbers = {f"feature_{index}": column for index, column in enumerate(features.T)}
        write_csv(path, {key: paths, **columns, **numbers})
        return
    with atomic_write(path) as partial, partial.open("wb") as file:
        if suffix == ".npz":
            # Not np.savez, which takes names as keywords, and a column may be called `file`.
            with ZipFile(file, "w") as archive:
                for name, values in {"features": features, key: paths, **columns}.items():
                    _write_member(archive, re.sub(r"[/\\]", "_", f"{name}.npy"), values)
        else:
            import pyarrow as pa
            from pyarrow import parquet

            vectors = pa.FixedSizeListArray.from_arrays(features.ravel(), features.shape[1])
            table = pa.table({key: paths, **columns, "features": vectors})
            # A dictionary of features would cost memory, since floats do not repeat.
            parquet.write_table(table, file, use_dictionary=[key, *columns])


def write_csv(path: Path, columns: dict[str, Any]) -> None:
    """Text that a spreadsheet would take for a formula gets an apostrophe."""
    import pyarrow as pa
    from pyarrow import csv

    safe = {
        _escape_formula(name): column if isinstance(column, np.ndarray) else list(map(_escape_formula, column))
        for name, column in columns.items()
    }
    with atomic_write(path) as partial, partial.open("wb") as file:
        csv.write_csv(pa.table(safe), file)


def _write_member(archive: ZipFile, name: str, values: Any) -> None:
    """Numbers or text, since anything else would have to be pickled. Text is padded in chunks, and compressed."""
    if not isinstance(values, np.ndarray) and all(value is None or isinstance(value, int | float) for value in values):
        values = np.array([np.nan if value is None else value for value in values])
    if isinstance(values, np.ndarray):
        with archive.open(name, "w", force_zip64=True) as member:
            np.lib.format.write_array(member, values, allow_pickle=False)
        return
    texts = ["" if value is None else str(value) for value in values]
    dtype = np.dtype(f"<U{max(1, *map(len, texts))}")
    entry = ZipInfo(name)
    chunk_length = max(1, 2**22 // dtype.itemsize)
    entry.compress_type = ZIP_DEFLATED
    with archive.open(entry, "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": dtype.str, "fortran_order": False, "shape": (len(texts),)}
        )
        for start in range(0, len(texts), chunk_length):
            member.write(np.array(texts[start : start + chunk_length], dtype).tobytes())


def _escape_formula(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = str(value)
    is_formula = text.startswith(_FORMULA_PREFIXES) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text
