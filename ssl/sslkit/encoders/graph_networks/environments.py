"""Groups atoms whose neighbourhoods are equal, so that message passing computes each state once.

After k layers, an atom's state depends only on its Weisfeiler-Lehman class of height k. In a batch of drug-like
molecules most atoms share their class with another, so this saves about half of the work, in training too.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sslkit.data.graphs import ATOM_VALUES, BOND_VALUES, Graphs


class Environments(NamedTuple):
    """The classes of one height, in terms of those of the height before."""

    classes: Tensor  # (atoms,)
    centres: Tensor  # (classes,) the earlier class of each
    edges: Tensor  # (2, E) from earlier classes to these
    edge_rows: Tensor  # (E,) into `Graphs.edges`


def group_atoms(graphs: Graphs) -> tuple[Tensor, Tensor]:
    """By their own features: one atom of each class, and each atom's class."""
    codes = np.ravel_multi_index((*graphs.atoms.numpy().T, graphs.masked.numpy()), (*ATOM_VALUES.values(), 2))
    return _group_equal_values(codes)


def _group_equal_values(values: np.ndarray) -> tuple[Tensor, Tensor]:
    _, representatives, classes = np.unique(values, return_index=True, return_inverse=True)
    return torch.from_numpy(representatives), torch.from_numpy(classes)


def iterate_environments(graphs: Graphs, classes: Tensor) -> Iterator[Environments]:
    """Refine `classes` by one bond at a time."""
    edges = graphs.edges
    sources, targets = edges.numpy()
    bond_codes = np.ravel_multi_index(graphs.bonds.repeat(2, 1).numpy().T, tuple(BOND_VALUES.values()))
    while True:
        # Each atom's own class, then its neighbours' classes and bonds in ascending order.
        messages = classes.numpy()[sources] * np.prod(list(BOND_VALUES.values())) + bond_codes
        order = np.lexsort((messages, targets))
        sorted_targets = targets[order]
        columns = 1 + np.arange(len(order)) - np.searchsorted(sorted_targets, sorted_targets)
        signatures = np.full((len(classes), 1 + columns.max(initial=0)), -1)
        signatures[:, 0] = classes.numpy()
        signatures[sorted_targets, columns] = messages[order]
        rows = signatures.view(f"V{signatures.shape[1] * signatures.itemsize}")[:, 0]
        representatives, refined = _group_equal_values(rows)
        edge_rows = (representatives[refined[edges[1]]] == edges[1]).nonzero()[:, 0]
        class_edges = torch.stack([classes[edges[0, edge_rows]], refined[edges[1, edge_rows]]])
        yield Environments(refined, classes[representatives], class_edges, edge_rows)
        classes = refined
