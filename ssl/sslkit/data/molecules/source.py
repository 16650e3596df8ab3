"""A file or a list of molecules, featurised once."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from rdkit import __version__ as rdkit_version
from rdkit.Chem import Mol

from sslkit.console import is_first_process, logger
from sslkit.data.cache import load_or_compute, load_or_compute_array
from sslkit.data.graphs import Graphs, Standardisation
from sslkit.data.images.decode_options import DecodeError
from sslkit.data.molecules import chemistry, descriptors
from sslkit.data.molecules.featurising import (
    GRAPH_COLUMNS,
    USER_COLUMN_PREFIX,
    build_packed_graphs,
    featurise_records,
    map_in_chunks,
)
from sslkit.data.molecules.records import Record, read_records
from sslkit.data.skipping import exceeds_unreadable_limit
from sslkit.data.sources import Source
from sslkit.errors import InputError

_FORMAT = f"graphs 4, RDKit {rdkit_version}"
_MAX_LISTED = 100
_CACHED_CHUNK_SIZE = 10_000
_DESCRIPTOR_LIMIT = 6  # standard deviations


_CHEMICAL_TARGETS = {
    "bits": (descriptors.compute_packed_bits, "fingerprinting"),
    "descriptors": (descriptors.compute_pretraining_descriptors, "computing descriptors"),
    "motifs": (descriptors.count_motifs, "finding functional groups"),
    "properties": (descriptors.compute_properties, "computing properties"),
}


class MoleculeSource(Source):
    """The rows that could be parsed. Each is named by its SMILES, and has its `line` among its columns."""

    noun = "molecules"
    name_column = "smiles"
    identity_description = "SMILES or order"
    is_decoded = True

    def __init__(self, rows: pa.Table, location: str, path: Path | None = None) -> None:
        self.location = location
        self._path = path
        self._records = rows
        self.is_stored = bool(path)
        self.unparsable = _get_parse_errors(rows, location)
        self._smiles = rows["smiles"].chunk(0)
        self._structures = rows["structure"].chunk(0)
        self._graphs = build_packed_graphs(rows)
        self._rows = np.flatnonzero(np.diff(self._graphs.atom_starts))
        user_columns = {
            name.removeprefix(USER_COLUMN_PREFIX): rows[name]
            for name in rows.column_names
            if name.startswith(USER_COLUMN_PREFIX)
        }
        self.table = pa.table({"file_line" if "line" in user_columns else "line": rows["line"]} | user_columns).take(
            self._rows
        )
        digest = sha256(self._graphs.count_atoms(self._rows).tobytes())
        digest.update(self._smiles.buffers()[2])
        self.fingerprint = digest.hexdigest()[:16]

    def __len__(self) -> int:
        return len(self._rows)

    def get_name(self, index: int) -> str:
        return str(self._smiles[self._rows[index]].as_py())

    def get_structure(self, index: int) -> str:
        """The SMILES that features are computed from."""
        return self._structures[self._rows[index]].as_py() or self.get_name(index)

    def read(self, index: int, min_size: int | None = None) -> np.ndarray:
        raise InputError(f"{self.location} holds molecules, and images are needed here.")

    def compute_content_digest(self) -> None:
        """The fingerprint already covers every SMILES."""

    def select_subset(self, indices: np.ndarray) -> "MoleculeSource":
        assert self.table is not None
        part = copy(self)
        part._rows = self._rows[indices]
        part.table = self.table.take(indices)
        return part

    def load_graphs(self, indices: Sequence[int] | np.ndarray) -> Graphs:
        return self._graphs.take(self._rows[np.asarray(indices, np.int64)])

    def count_atoms(self) -> np.ndarray:
        return self._graphs.count_atoms(self._rows)

    def compute_descriptors[T](self, describe: Callable[[Any], T], title: str, is_parallel: bool = True) -> list[T]:
        """`describe` of each RDKit molecule."""
        column = self._records["molecule"].chunk(0)
        molecules = (column[row].as_py() for row in self._rows)
        parts = map_in_chunks(partial(_describe_chunk, describe), molecules, title, len(self), is_parallel)
        return [descriptor for part in parts for descriptor in part]

    def compute_identities(self) -> list[int]:
        return self.compute_descriptors(chemistry.compute_identity, "identifying")

    def compute_scaffolds(self, strip_salts: bool = True) -> list[str]:
        describe = chemistry.compute_parent_scaffold if strip_salts else chemistry.compute_scaffold
        return self.compute_descriptors(describe, "finding scaffolds")

    def compute_parent_identities(self) -> np.ndarray:
        """Equal for all salts of one molecule."""
        return self.compute_table(chemistry.compute_parent_identity, "identifying")

    def compute_table(
        self,
        describe: Callable[..., np.ndarray],
        title: str,
        *arguments: Any,
        is_cached: bool = True,
        is_parallel: bool = True,
    ) -> np.ndarray:
        """`describe(molecule, *arguments)` of each. A file's are cached in chunks, so that a stopped job resumes."""
        _, first_indices, inverse = np.unique(self._rows, return_index=True, return_inverse=True)
        parts = []
        for start in range(0, len(first_indices), _CACHED_CHUNK_SIZE):
            chunk = self.select_subset(first_indices[start : start + _CACHED_CHUNK_SIZE])
            key = ascii([_FORMAT, describe.__name__, arguments, list(map(chunk.get_structure, range(len(chunk))))])
            compute = partial(
                chunk._stack_descriptors, lambda molecule: describe(molecule, *arguments), title, is_parallel
            )
            parts.append(load_or_compute_array("molecules", key if is_cached and self.is_stored else None, compute))
            if len(first_indices) > _CACHED_CHUNK_SIZE:
                logger.info(f"{title}: {start + len(chunk):,} of {len(first_indices):,} molecules")
        return np.concatenate(parts)[inverse]

    def _stack_descriptors(self, describe: Callable[[Any], np.ndarray], title: str, is_parallel: bool) -> np.ndarray:
        return np.stack(self.compute_descriptors(describe, title, is_parallel))

    def compute_chemical_targets(self, name: str) -> np.ndarray:
        """`motifs` are counts of functional groups, and `bits` packed fingerprints. The others are standardised."""
        describe, title = _CHEMICAL_TARGETS[name]
        values = self.compute_table(describe, title)
        if values.dtype.kind != "f":
            return values
        np.nan_to_num(values, copy=False)
        if name == "descriptors":  # a few extreme molecules would otherwise set the scale
            values.clip(*np.quantile(values[:: 1 + len(values) // 50_000], (1e-4, 1 - 1e-4), axis=0), out=values)
        scale = values.std(0, float).clip(1e-3)
        values -= values.mean(0, float)
        values /= scale
        return values.clip(-_DESCRIPTOR_LIMIT, _DESCRIPTOR_LIMIT, out=values) if name == "descriptors" else values

    def append(self, others: Sequence["MoleculeSource"], repeats: int) -> "MoleculeSource":
        """A source that also has each molecule of `others`, `repeats` times. It has none of their columns."""
        parts = [source._records.select(GRAPH_COLUMNS).take(source._rows) for source in (self, *others)]
        joined = MoleculeSource(pa.concat_tables(parts).combine_chunks(), self.location, self._path)
        added = np.arange(len(self), len(joined))
        return joined.select_subset(np.concatenate([np.arange(len(self)), np.tile(added, repeats)]))


def _describe_chunk[T](describe: Callable[[Any], T], molecules: list[bytes]) -> list[T]:
    return [describe(Mol(binary)) for binary in molecules]  # type: ignore[call-overload]


def _get_parse_errors(rows: pa.Table, location: str) -> dict[int, str]:
    if not len(rows):
        raise InputError(f"No molecules in {location}: it has no rows.")
    reasons = dict(zip(*rows.select(["line", "problem"]).drop_null().to_pydict().values(), strict=True))
    listed = [f"line {line}: {reason}" for line, reason in list(reasons.items())[:_MAX_LISTED]]
    if exceeds_unreadable_limit(len(reasons), len(rows)):
        counts = f"{len(reasons):,} of {len(rows):,}"
        raise InputError(f"Too many molecules in {location} cannot be read ({counts}). For example {listed[0]}.")
    if not is_first_process():
        return reasons
    for item in listed:
        logger.warning(f"skipping {location}, {item}")
    further = list(reasons)[_MAX_LISTED:]
    if further:
        logger.warning(f"also skipping these lines of {location}: {', '.join(map(str, further))}")
    return reasons


def open_molecule_file(path: Path, standardisation: Standardisation) -> MoleculeSource:
    def write(file: IO[bytes]) -> None:
        table = featurise_records(read_records(path), standardisation)
        with pa.ipc.new_file(file, table.schema) as writer:
            writer.write_table(table)

    packed = pa.memory_map(str(load_or_compute(path, f"{_FORMAT}, {standardisation}", write)))
    return MoleculeSource(pa.ipc.open_file(packed).read_all(), str(path), path)


def open_molecule_list(smiles: Sequence[str], standardisation: Standardisation) -> MoleculeSource:
    records = (Record(line, text.strip() if isinstance(text, str) else "", {}) for line, text in enumerate(smiles, 1))
    return MoleculeSource(featurise_records(records, standardisation), "the list")


def build_graphs(smiles: Sequence[str], standardisation: Standardisation = "none") -> Graphs:
    """Return a graph for every SMILES, or raise `DecodeError`."""
    table = featurise_records((Record(line, text.strip(), {}) for line, text in enumerate(smiles)), standardisation)
    if not len(table) or (problems := table["problem"].drop_null().to_pylist()):
        raise DecodeError(problems[0] if len(table) else "there are none")
    return build_packed_graphs(table).take(np.arange(len(table)))
