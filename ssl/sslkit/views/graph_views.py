"""Augmented views of molecules, made for a whole batch at once."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from sslkit.data.graphs import MAX_ATOMS, Graphs
from sslkit.data.sampler import SampleOrder
from sslkit.data.workers import map_in_workers
from sslkit.randomness import Keys
from sslkit.settings import Fraction, Settings
from sslkit.views.view import FractionRange, ViewBatch

if TYPE_CHECKING:
    from sslkit.data.molecules.source import MoleculeSource


class GraphView(Settings):
    """A group of `count` views of a molecule."""

    count: NonNegativeInt = 1
    scale: FractionRange = (1.0, 1.0)  # the fraction of its atoms, nearest to a drawn one first
    mask_atoms: Fraction = 0.0  # the chance for each
    drop_bonds: Fraction = 0.0


def build_multi_crop_views(global_count: int, local_count: int | None = None) -> dict[str, GraphView]:
    """For methods that compare views: most of a molecule, and a fragment of it."""
    views = {"global": GraphView(count=global_count, scale=(0.7, 1.0), mask_atoms=0.1, drop_bonds=0.05)}
    if local_count is not None:
        views["local"] = GraphView(count=local_count, scale=(0.3, 0.7), mask_atoms=0.05)
    return views


def augment_graphs(graphs: Graphs, view: GraphView, keys: Keys) -> Graphs:
    """With a key for each graph."""
    if view.mask_atoms:
        graphs = replace(graphs, masked=keys.fork("mask").uniform_each(graphs.owners) < view.mask_atoms)
    if view.scale[0] == 1 and not view.drop_bonds:
        return graphs
    atoms = _crop_graphs(graphs, view, keys) if view.scale[0] < 1 else torch.ones_like(graphs.masked)
    bonds = keys.fork("bonds").uniform_each(graphs.owners.index_select(0, graphs.ends[0])) >= view.drop_bonds
    return graphs.select_subgraphs(atoms, bonds)


def _crop_graphs(graphs: Graphs, view: GraphView, keys: Keys) -> Tensor:
    minimum, maximum = view.scale
    centre, size = keys.fork("crop").uniform(2).T
    atom_counts = ((minimum + (maximum - minimum) * size) * graphs.sizes).round().long().clamp_min(1)
    ties = (keys.fork("ties").uniform_each(graphs.owners) * 2**24).long()
    hops = graphs.count_hops_from(graphs.sample_atoms(centre))
    order = ((graphs.owners * (MAX_ATOMS + 2) + hops) * 2**24 + ties).argsort(stable=True)
    is_near = torch.arange(len(order)) < (graphs.first_atoms + atom_counts).index_select(0, graphs.owners)
    return torch.empty_like(is_near).index_copy_(0, order, is_near)


@dataclass
class GraphSamples:
    indices: Tensor
    groups: dict[str, ViewBatch]  # on the host
    device: torch.device
    geometry: dict[str, Tensor] = field(default_factory=dict)

    def build_views(self, rows: slice, fraction: float = 1.0) -> dict[str, ViewBatch]:
        start, stop, _ = rows.indices(len(self.indices))
        views = {}
        for name, group in self.groups.items():
            part = slice(start * group.count, stop * group.count)
            views[name] = ViewBatch(group.inputs[part].to(self.device), group.count, group.keys[part].to(self.device))
        return views


@dataclass(frozen=True)
class GraphBatchLoader:
    source: "MoleculeSource"
    groups: dict[str, GraphView]
    order: SampleOrder
    device: torch.device
    workers: int
    derive_views: Callable[[dict[str, ViewBatch]], dict[str, ViewBatch]] = dict

    def __call__(self, first_step: int, positions: range) -> Generator[GraphSamples]:
        """The samples at `positions` of each global batch, without end."""
        with closing(map_in_workers(partial(self.build_batch, positions), count(first_step), self.workers)) as batches:
            yield from batches

    def build_batch(self, positions: range, step: int) -> GraphSamples:
        indices = self.order.get_indices(step, positions)
        keys = Keys.at(self.order.seed, step, positions)
        groups = {}
        for name, view in self.groups.items():
            group_keys = keys.fork(name).split(view.count)
            groups[name] = ViewBatch(
                augment_graphs(self.source.load_graphs(indices.repeat(view.count)), view, group_keys),
                view.count,
                group_keys,
            )
        return GraphSamples(torch.from_numpy(indices), self.derive_views(groups), self.device)
