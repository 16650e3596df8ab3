"""The rows of a .smi, CSV or SDF file, each with its line."""

import re
from array import array
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from rdkit import Chem, rdBase

from sslkit.data.formats.delimited import (
    SMILES_COLUMNS,
    find_smiles_headers,
    get_column_names,
    open_text,
    read_delimited,
)
from sslkit.data.images.decode_options import DecodeError
from sslkit.data.labels.columns import get_column_key
from sslkit.data.molecules.chemistry import check_molecule_size
from sslkit.errors import InputError

MAX_RECORD_CHARACTERS = 1_000_000
_CXSMILES_EXTENSION = re.compile(r" (\|[^|\t]+\|)(?=\s|$)")


class Record(NamedTuple):
    line: int
    text: str
    columns: dict[str, str]
    is_sdf: bool = False

    def to_smiles(self) -> str:
        """Return the SMILES. For an SDF record, also fill `columns`: parsing is slow, so it runs here in a worker."""
        if not self.is_sdf:
            return self.text
        with rdBase.BlockLogs():
            unchecked = Chem.MolFromMolBlock(self.text, sanitize=False, removeHs=False)
            if unchecked:
                check_molecule_size(unchecked)
            supplier = Chem.SDMolSupplier()
            supplier.SetData(self.text + "$$$$\n")
            molecule = next(iter(supplier), None)
            if molecule is None:
                raise DecodeError("it is not a valid SDF record")
        properties = {name: molecule.GetProp(name).strip() for name in molecule.GetPropNames()}
        is_named = "name" in map(get_column_key, properties)
        self.columns.update(properties if is_named else {"name": molecule.GetProp("_Name").strip()} | properties)
        return Chem.MolToSmiles(molecule)


def read_records(path: Path) -> Iterator[Record]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return {".sdf": _read_sdf, ".smi": _read_smi, ".smiles": _read_smi}.get(suffix, _read_table)(path)


def _read_lines(path: Path) -> Iterator[tuple[int, str]]:
    with open_text(path) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_RECORD_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_RECORD_CHARACTERS:
                raise _build_length_error(path, number)
            yield number, line.rstrip("\r\n")


def _build_length_error(path: Path, line: int) -> InputError:
    return InputError(f"{path}, line {line}: the record is past the limit of {MAX_RECORD_CHARACTERS:,} characters.")


def _find_smiles_column(columns: list[str], path: Path, keys: set[str] = SMILES_COLUMNS) -> str:
    likely = [name for name in columns if get_column_key(name) in keys]
    chosen = [name for name in likely if get_column_key(name) == "smiles"] or likely
    if len(chosen) > 1:
        raise InputError(f"{path} has several columns of SMILES ({', '.join(chosen)}). Name the one to use smiles.")
    if not chosen:
        raise InputError(f"{path} has no column named smiles.")
    return chosen[0]


def _read_table(path: Path) -> Iterator[Record]:
    lines = array("q")
    keys = find_smiles_headers(path)
    table = read_delimited(path, keys, lines)
    column = _find_smiles_column(table.column_names, path, keys)
    for line, row in zip(lines, (row for part in table.to_batches() for row in part.to_pylist()), strict=True):
        yield Record(line, row.pop(column), row)


def _read_smi(path: Path) -> Iterator[Record]:
    """A SMILES string, then any name. A first line that names a column of SMILES is a header."""
    rows = ((number, line) for number, line in _read_lines(path) if line.strip() and not line.lstrip().startswith("#"))
    first = next(rows, None)
    if not first:
        return
    names = ["smiles", "name"]
    separator = "\t" if "\t" in first[1] else None
    header = first[1].strip().split(separator)
    if SMILES_COLUMNS & set(map(get_column_key, header)):
        names = get_column_names([title.strip() for title in header], path) + ["name"] * (len(header) == 1)
    elif re.match(r'(?i)\S*smiles"?[,;]|\S*[,;]"?smiles', first[1]):
        raise InputError(f"{path} has the header of a CSV file. Rename it to end in .csv.")
    else:
        rows, separator = chain([first], rows), None  # type: ignore[assignment]
    column = _find_smiles_column(names, path)
    for number, line in rows:
        # A CXSMILES extension follows its SMILES after a space, so it would shift the other cells.
        extension = _CXSMILES_EXTENSION.search(line) if separator is None else None
        text = line[: extension.start()] + line[extension.end() :] if extension else line
        cells = dict(zip(names, map(str.strip, text.split(separator, len(names) - 1)), strict=False))
        cells |= {"cxsmiles_extension": extension[1]} if extension else {}
        yield Record(number, cells.pop(column, ""), cells)


def _read_sdf(path: Path) -> Iterator[Record]:
    first = 1
    lines = list[str]()
    size = 0
    for number, line in chain(_read_lines(path), [(0, "$$$$")]):  # the last record may lack its end
        if line.strip() != "$$$$":
            lines.append(line)
            size = size + len(line) + 1
            if size > MAX_RECORD_CHARACTERS:
                raise _build_length_error(path, first)
            continue
        if any(map(str.strip, lines)):
            yield Record(first, "\n".join(lines).rstrip() + "\n\n", {}, is_sdf=True)
        first = number + 1
        lines = []
        size = 0
