"""Reads CSV and TSV files. Every cell stays text."""

import csv
import gzip
import re
import zlib
from collections.abc import Iterator, MutableSequence
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import islice, zip_longest
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from sslkit.data.images.decoding import has_image_suffix
from sslkit.data.labels.columns import MISSING, MISSING_AMONG_NUMBERS, get_column_key
from sslkit.errors import InputError

MAX_COLUMNS = 10_000
SMILES_COLUMNS = {
    "smiles",
    "smi",
    "mol",
    "canonical_smiles",
    "isomeric_smiles",
    "canonicalsmiles",
    "isomericsmiles",
}
_DELIMITERS = ",;\t|"
_HEAD_LINES = 50  # the header must lie within these
_MIN_SMILES_FRACTION = 0.8
_NUMBER = re.compile(r"[<>=\s+-]*\d[\d.,]*")
_ROWS_PER_CHUNK = 20_000


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            yield file
    except (UnicodeDecodeError, csv.Error):
        advice = "CSV UTF-8" if path.suffix.lower() == ".csv" else "UTF-8"
        raise InputError(f"{path} is not UTF-8 text. Save it as {advice}.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file: {error}.") from None


def has_smiles_column(path: Path) -> bool:
    """A table of images may give each one's compound, so a column of SMILES is not enough."""
    cells = [cell for rows in _split_head(path) for row in rows for cell in row]
    return not any(map(has_image_suffix, cells)) and bool(find_smiles_headers(path))


def _split_head(path: Path) -> list[list[list[str]]]:
    """The first rows, as each delimiter would split them."""
    with open_text(path) as file:
        head = list(islice(file, _HEAD_LINES))
        return [[[cell.strip() for cell in row] for row in csv.reader(head, delimiter=mark)] for mark in _DELIMITERS]


def find_smiles_headers(path: Path) -> set[str]:
    """The keys of the usual headers that `path` has, or else of the headers above cells that parse as SMILES."""
    layouts = _split_head(path)
    usual = SMILES_COLUMNS & {get_column_key(cell) for rows in layouts for row in rows for cell in row}
    if usual or not find_spec("rdkit"):
        return usual
    from sslkit.data.molecules.chemistry import is_smiles

    headers = set()
    rows = max(layouts, key=lambda rows: sum(map(len, rows)))
    for column_index, column in enumerate(zip_longest(*rows, fillvalue="")):
        valid_rows = [row_index for row_index, cell in enumerate(column) if cell and is_smiles(cell)]
        # Flags such as N, and codes such as CN, parse too.
        if not any(len(column[row_index]) > 2 for row_index in valid_rows):
            continue
        first = valid_rows[0]
        cell_count = sum(map(bool, column[first:]))
        if any(column[:first]) and len(valid_rows) >= _MIN_SMILES_FRACTION * cell_count:
            header = _choose_header_row(rows[:first], column[:first])
            headers.add(get_column_key(header[column_index]))
    return headers


def _choose_header_row(rows: list[list[str]], column: tuple[str, ...]) -> list[str]:
    """Of the `rows` above the first valid SMILES in `column`, which may include titles and records with invalid ones.

    A header has no numbers, is wider than a title, and lies after the blank line that ends any metadata.
    """
    ranked = []
    blank_count = 0
    for row, cell in zip(rows, column, strict=True):
        blank_count += not any(row)
        if cell:
            has_number = any(map(_NUMBER.fullmatch, row))
            ranked.append(((not has_number, blank_count, sum(map(bool, row))), row))
    return max(ranked, key=itemgetter(0))[1]


def read_delimited(path: Path, sample_columns: set[str], lines: MutableSequence[int] | None = None) -> pa.Table:
    """`sample_columns` are the header keys that identify samples. `lines` receives each row's line number."""
    with open_text(path) as file:
        head = list(islice(file, _HEAD_LINES))
        layouts = {delimiter: _read_header(head, delimiter, sample_columns) for delimiter in _DELIMITERS}
        delimiter = max(layouts, key=lambda candidate: sum(map(bool, layouts[candidate][1])))
        skipped, header = layouts[delimiter]
        if not header:
            raise InputError(
                f"{path} has no header over a column of image files or of SMILES. "
                "Add one, such as path,label or smiles,label."
            )
        file.seek(0)
        reader = csv.reader(islice(file, skipped, None), delimiter=delimiter, skipinitialspace=True, strict=True)
        names = get_column_names(header, path)

        def iterate_rows() -> Iterator[list[str]]:
            for row in _iterate_nonempty_rows(reader, len(names), delimiter):
                if lines is not None:
                    lines.append(skipped + reader.line_num)
                yield row

        try:
            table = _build_table(iterate_rows(), names)
        except csv.Error as error:
            raise InputError(f"{path}, line {skipped + reader.line_num}: {error}.") from None
    if delimiter == ";":  # elsewhere, 1,2 is as likely to be a list
        table = pa.table([_replace_decimal_commas(column) for column in table.columns], names)
    unused = [name for name, title in zip(names, header, strict=True) if not title and not any(table[name].to_pylist())]
    return table.drop_columns(unused)


def _read_header(head: list[str], delimiter: str, sample_columns: set[str]) -> tuple[int, list[str]]:
    """Return the number of lines before the first row, and the header.

    The header is the last line above the first file name that has one of `sample_columns`, or else the line just above
    that file name. In a table without file names, it is the first line that has one of `sample_columns`.
    """
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    known = list[tuple[int, list[str]]]()
    latest = None
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(map(has_image_suffix, cells)):
            is_bare_list = len(cells) == 1 and not set(cells[0]) & set(_DELIMITERS)
            return known[-1] if known else latest or (0, ["path"] if is_bare_list else [])
        if any(cells):
            latest = reader.line_num, cells
            known += [latest] if sample_columns & set(map(get_column_key, cells)) else []
    return known[0] if known else (0, [])


def _iterate_nonempty_rows(rows: Iterator[list[str]], width: int, delimiter: str) -> Iterator[list[str]]:
    for row in rows:
        cells = [cell.strip() for cell in row]
        if any(cells[width:]):
            raise csv.Error(f"it has {len(cells)} cells and the header {width}. Quote any {delimiter!r}")
        if any(cells):
            yield cells[:width] + [""] * (width - len(cells))


def get_column_names(header: list[str], path: Path) -> list[str]:
    if len(header) > MAX_COLUMNS:
        raise InputError(f"{path} has more than the limit of {MAX_COLUMNS:,} columns.")
    names: dict[str, str] = {}
    for index, title in enumerate(header, 1):
        name = title or f"column_{index}"
        if get_column_key(name) in names:
            raise InputError(f"{path} has two columns named {name!r}.")
        names[get_column_key(name)] = name
    return list(names.values())


def _build_table(rows: Iterator[list[str]], names: list[str]) -> pa.Table:
    schema = pa.schema([(name, pa.string()) for name in names])
    chunks = []
    while chunk := list(islice(rows, _ROWS_PER_CHUNK)):
        chunks.append(pa.record_batch(list(zip(*chunk, strict=True)), schema))
    return pa.Table.from_batches(chunks, schema)


def _replace_decimal_commas(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert a numeric column's decimal commas, unless every comma could be a thousands separator."""

    def matches_all(pattern: str) -> bool:
        missing = "|".join(sorted(MISSING | MISSING_AMONG_NUMBERS))
        return bool(pc.all(pc.match_substring_regex(column, f"^({pattern}|{missing})?$")).as_py())

    is_decimal = matches_all(r"[-+]?\d*(,\d+)?([eE][-+]?\d+)?") and not matches_all(r"[-+]?([1-9]\d?\d?,\d\d\d|\d+)")
    return pc.replace_substring(column, ",", ".") if is_decimal else column
