"""Molecular graphs: a batch as one disconnected graph, and a whole dataset in packed arrays."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from sslkit.transfers import copy_to_device

# How many values each feature takes. Saved encoders depend on these, and on their order.
ATOM_VALUES = {
    "element": 119,
    "degree": 8,
    "charge": 7,
    "hydrogens": 5,
    "hybridisation": 6,
    "aromatic": 2,
    "handedness": 3,
    "smallest_ring": 8,
}
BOND_VALUES = {"order": 5, "conjugated": 2, "stereo": 3, "in_ring": 2}
ATOM = np.dtype([("features", "u1", len(ATOM_VALUES)), ("rings", "<i8")])
BOND = np.dtype([("ends", "<u2", 2), ("features", "u1", len(BOND_VALUES))])
MAX_ATOMS = 1000
MAX_RINGS = 63
Standardisation = Literal["none", "salts", "full"]


@dataclass(frozen=True)
class Graphs:
    """Atoms and bonds come in the order of their molecules."""

    sizes: Tensor  # (N,) atoms in each molecule
    owners: Tensor  # (atoms,) each atom's molecule
    atoms: Tensor  # (atoms, len(ATOM_VALUES)) uint8
    rings: Tensor  # (atoms,) a bit for each of its molecule's rings that an atom lies in
    masked: Tensor  # (atoms,) whether the atom's features are hidden from the encoder
    ends: Tensor  # (2, bonds) atoms, with each bond once
    bonds: Tensor  # (bonds, len(BOND_VALUES)) uint8
    max_size: int  # the largest of `sizes`, or 1. It stays on the host, so that padding does not wait for the device
    marked: Tensor | None = None  # (atoms,) those that a method reads

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, rows: slice) -> "Graphs":
        start, stop, _ = rows.indices(len(self))
        if stop - start == len(self):
            return self
        part = self.select_subgraphs((self.owners >= start) & (self.owners < stop))
        return replace(part, sizes=part.sizes[rows], owners=part.owners - start)

    def to(self, device: torch.device | str) -> "Graphs":
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        moved: dict[str, Any] = {name: copy_to_device(value, torch.device(device)) for name, value in tensors.items()}
        return replace(self, **moved)

    @property
    def first_atoms(self) -> Tensor:
        return self.sizes.cumsum(0) - self.sizes

    @property
    def edges(self) -> Tensor:
        """(2, 2 * bonds): the bonds one way, then the other."""
        return torch.cat([self.ends, self.ends.flip(0)], dim=1)

    @property
    def positions(self) -> Tensor:
        """Of each atom within its molecule."""
        return torch.arange(len(self.owners), device=self.owners.device) - self.first_atoms[self.owners]

    def pad_atoms(self, values: Tensor) -> Tensor:
        """(atoms, ...) to (N, the largest molecule's atom count, ...), padded with zeros."""
        padded = values.new_zeros(len(self), self.max_size, *values.shape[1:])
        return padded.index_put((self.owners, self.positions), values)

    def pool_sum(self, values: Tensor) -> Tensor:
        """(atoms, ...) to (N, ...)."""
        return values.new_zeros(len(self), *values.shape[1:]).index_add_(0, self.owners, values)

    def pool_max(self, values: Tensor) -> Tensor:
        """(atoms, D) to (N, D)."""
        owners = self.owners[:, None].expand_as(values)
        empty = values.new_zeros(len(self), values.shape[1])
        return empty.scatter_reduce(0, owners, values, "amax", include_self=False)

    def pool_mean(self, values: Tensor, among: Tensor | None = None) -> Tensor:
        """(atoms, D) to (N, D), over the atoms that `among` marks. Zero for a molecule without any."""
        if among is None:
            return self.pool_sum(values) / self.sizes.clamp_min(1)[:, None]
        return self.pool_sum(values * among[:, None]) / self.pool_sum(among.long()).clamp_min(1)[:, None]

    def select_subgraphs(self, atoms: Tensor, bonds: Tensor | None = None) -> "Graphs":
        """Keep the atoms and bonds that the boolean masks select. They keep their features. This is for the host."""
        joined = atoms.index_select(0, self.ends[0]) & atoms.index_select(0, self.ends[1])
        kept = atoms.nonzero()[:, 0]
        kept_bonds = (joined if bonds is None else joined & bonds).nonzero()[:, 0]
        per_atom = {name: getattr(self, name).index_select(0, kept) for name in ("owners", "atoms", "rings", "masked")}
        ends = (atoms.cumsum(0) - 1).take(self.ends[:, kept_bonds])
        sizes = self.pool_sum(atoms.long())
        marked = None if self.marked is None else self.marked[kept]
        return Graphs(
            sizes,
            ends=ends,
            bonds=self.bonds.index_select(0, kept_bonds),
            max_size=max(1, int(sizes.max())),
            marked=marked,
            **per_atom,
        )

    def sample_atoms(self, draws: Tensor) -> Tensor:
        """An atom of each molecule, from (N,) numbers in [0, 1)."""
        return self.first_atoms + (draws.double() * self.sizes).long()

    def count_hops_from(self, atoms: Tensor, maximum: int = MAX_ATOMS) -> Tensor:
        """Each atom's distance in bonds from its molecule's entry of `atoms`, capped at `maximum` + 1."""
        sources, targets = self.edges
        hops = torch.full_like(self.owners, maximum + 1).index_fill_(0, atoms, 0)
        for distance in range(1, maximum + 1):
            reached = targets[hops.index_select(0, sources) == distance - 1]
            reached = reached[hops.index_select(0, reached) > maximum]
            if not len(reached):
                break
            hops.index_fill_(0, reached, distance)
        return hops


def encode_one_hot(features: Tensor, values: dict[str, int], dtype: torch.dtype) -> Tensor:
    """(rows, features) to (rows, all their values)."""
    counts = torch.tensor(list(values.values())).to(features.device, non_blocking=True)
    hot = torch.zeros(len(features), sum(values.values()), dtype=dtype, device=features.device)
    return hot.scatter_(1, features + (counts.cumsum(0) - counts), 1)


@dataclass(frozen=True)
class PackedGraphs:
    atoms: np.ndarray  # of ATOM
    atom_starts: np.ndarray  # (molecules + 1,)
    bonds: np.ndarray  # of BOND, whose ends count from their molecule's first atom
    bond_starts: np.ndarray

    def count_atoms(self, rows: np.ndarray) -> np.ndarray:
        return self.atom_starts[rows + 1] - self.atom_starts[rows]

    def take(self, rows: np.ndarray) -> Graphs:
        atoms, sizes = _gather_ragged(self.atoms, self.atom_starts, rows)
        bonds, bond_counts = _gather_ragged(self.bonds, self.bond_starts, rows)
        ends = bonds["ends"].T + (sizes.cumsum() - sizes).repeat(bond_counts)
        owners = np.arange(len(rows)).repeat(sizes)
        masked = np.zeros(len(atoms), bool)
        parts = sizes, owners, atoms["features"], atoms["rings"], masked, ends, bonds["features"]
        arguments: list[Any] = [torch.from_numpy(part.copy()) for part in parts] + [int(sizes.max(initial=1))]
        return Graphs(*arguments)


def _gather_ragged(records: np.ndarray, starts: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    counts = starts[rows + 1] - starts[rows]
    return records.take(np.arange(counts.sum()) + (starts[rows] - counts.cumsum() + counts).repeat(counts)), counts
