"""Times batches of molecule views beside PyTorch Geometric's per-graph transforms and loader, on one core each.

    python evaluation/benchmarks/graph_views_benchmark.py MOLECULES.smi

Both start from featurised graphs in memory, and make two views of each. Install torch-geometric by hand, with a torch
release that it supports: 2.8.1 does not import on torch 2.16.
"""

import argparse
import statistics
from collections.abc import Iterator
from itertools import chain, islice, repeat
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.utils import dropout_edge, k_hop_subgraph

from sslkit.data.opening import open_molecules
from sslkit.data.sampler import SampleOrder
from sslkit.views.graph_views import GraphBatchLoader, GraphView

BATCH = 256
BATCHES = 20
ROUNDS = 5
MOLECULES = 20_000
HOPS = 4  # about half of a drug-like molecule
VIEWS = {
    "masked atoms and dropped bonds": GraphView(count=2, mask_atoms=0.1, drop_bonds=0.05),
    "the same on subgraphs": GraphView(count=2, scale=(0.3, 0.7), mask_atoms=0.1, drop_bonds=0.05),
}


class PerGraphViews(torch.utils.data.Dataset):
    def __init__(self, graphs: list[Data], view: GraphView) -> None:
        self.graphs = graphs
        self.view = view

    def __len__(self) -> int:
        return len(self.graphs)

    def __getitem__(self, index: int) -> list[Data]:
        return [self.augmented(self.graphs[index]) for _ in range(self.view.count)]

    def augmented(self, graph: Data) -> Data:
        atoms = graph.x
        edges = graph.edge_index
        bonds = graph.edge_attr
        if self.view.scale[0] < 1:
            centre = int(torch.randint(len(atoms), ()))
            near, edges, _, inside = k_hop_subgraph(centre, HOPS, edges, relabel_nodes=True, num_nodes=len(atoms))
            atoms = atoms[near]
            bonds = bonds[inside]
        edges, kept = dropout_edge(edges, self.view.drop_bonds, force_undirected=True)
        atoms = atoms.masked_fill(torch.rand(len(atoms), 1) < self.view.mask_atoms, 255)
        return Data(atoms, edges, bonds[kept])


def measure_molecules_per_second(batches: Iterator[Any]) -> float:
    started = perf_counter()
    return BATCH * sum(1 for _ in islice(batches, BATCHES)) / (perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("molecules")
    source = open_molecules(parser.parse_args().molecules)
    source = source.select_subset(np.arange(min(len(source), MOLECULES)))
    torch.set_num_threads(1)
    singles = (source.load_graphs([index]) for index in range(len(source)))
    graphs = [Data(single.atoms, single.edges, single.bonds.repeat(2, 1)) for single in singles]

    print("| molecules/s | PyTorch Geometric | sslkit | ratio |\n|---|---|---|---|")
    for title, view in VIEWS.items():
        peer = chain.from_iterable(repeat(DataLoader(PerGraphViews(graphs, view), BATCH, shuffle=True, drop_last=True)))
        loader = GraphBatchLoader(source, {"global": view}, SampleOrder(len(source), BATCH, 0), torch.device("cpu"), 0)
        own = (samples.build_views(slice(None)) for samples in loader(0, range(BATCH)))
        rounds = [(measure_molecules_per_second(peer), measure_molecules_per_second(own)) for _ in range(ROUNDS)]
        expected, actual = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {title} | {expected:,.0f} | {actual:,.0f} | {actual / expected:.0f}x |")


if __name__ == "__main__":
    main()
