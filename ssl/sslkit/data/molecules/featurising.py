"""Turns records into one Arrow table of graphs, on all cores."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from sslkit.console import show_progress
from sslkit.data.formats.delimited import MAX_COLUMNS
from sslkit.data.graphs import ATOM, BOND, PackedGraphs, Standardisation
from sslkit.data.images.decode_options import DecodeError
from sslkit.data.molecules.chemistry import build_graph, parse_smiles, standardise_smiles
from sslkit.data.molecules.records import Record
from sslkit.data.workers import map_in_workers
from sslkit.distributed.cores import count_usable_cores
from sslkit.errors import InputError

USER_COLUMN_PREFIX = "column:"  # before the names of the file's own columns
_TEXT = pa.large_string()
_BYTES = pa.large_binary()
_GRAPH_SCHEMA = pa.schema(
    {
        "line": pa.int64(),
        "smiles": _TEXT,
        "structure": _TEXT,
        "problem": _TEXT,
        "atoms": _BYTES,
        "bonds": _BYTES,
        "molecule": _BYTES,  # in RDKit's binary format, which loads ten times as fast as SMILES
    }
)
GRAPH_COLUMNS = _GRAPH_SCHEMA.names
_MOLECULES_PER_JOB = 200


def map_in_chunks(
    work: Callable[[list[Any]], Any], items: Iterable[Any], title: str, total: int = 0, is_parallel: bool = True
) -> Iterator[Any]:
    """`work` on one list of items after another, in parallel if there are several."""
    remaining = iter(items)
    jobs = iter(lambda: list(islice(remaining, _MOLECULES_PER_JOB)), [])
    first = list(islice(jobs, 3))
    workers = count_usable_cores() if is_parallel and len(first) > 2 and count_usable_cores() > 1 else 0
    with show_progress(title) as show:
        for done, result in enumerate(map_in_workers(work, chain(first, jobs), workers, prefetch=2)):
            show(done * _MOLECULES_PER_JOB / total if total else 0, f"{done * _MOLECULES_PER_JOB:,} molecules")
            yield result


def _featurise_chunk(standardisation: Standardisation, records: list[Record]) -> pa.Table:
    rows = []
    for record in records:
        try:
            smiles = record.to_smiles()
            structure = standardise_smiles(smiles, standardisation)
            molecule = parse_smiles(structure)
            atoms, bonds = build_graph(molecule)
            row = {"line": record.line, "smiles": smiles, "structure": structure if structure != smiles else None}
            rows.append(row | {"atoms": atoms, "bonds": bonds, "molecule": molecule.ToBinary()})
        except DecodeError as error:
            rows.append({"line": record.line, "smiles": "", "problem": str(error), "atoms": b"", "bonds": b""})
    table = pa.Table.from_pylist(rows, _GRAPH_SCHEMA)
    column_names = dict.fromkeys(name for record in records for name in record.columns)
    if len(column_names) > MAX_COLUMNS:
        raise InputError(f"The molecules from line {records[0].line} have more than {MAX_COLUMNS:,} properties.")
    user_columns = {
        USER_COLUMN_PREFIX + name: pa.array([record.columns.get(name, "") for record in records], _TEXT)
        for name in column_names
    }
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | user_columns)


def featurise_records(records: Iterable[Record], standardisation: Standardisation = "none") -> pa.Table:
    """Return a single-chunk table. A row with a `problem` has no atoms. `structure` is its changed SMILES."""
    parts = [
        _GRAPH_SCHEMA.empty_table(),
        *map_in_chunks(partial(_featurise_chunk, standardisation), records, "featurising"),
    ]
    return pa.concat_tables(parts, promote_options="default").combine_chunks()


def build_packed_graphs(table: pa.Table) -> PackedGraphs:
    """Views of the table's own memory."""
    parts = []
    for name, record in (("atoms", ATOM), ("bonds", BOND)):
        _, offsets, values = table[name].chunk(0).buffers()
        starts = np.frombuffer(offsets, np.int64, len(table) + 1) // record.itemsize
        parts += [np.frombuffer(values or b"", record, starts[-1]), starts]
    return PackedGraphs(*parts)
