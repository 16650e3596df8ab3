"""The base class of graph networks: atom embedding and pooling.

No network has BatchNorm, so a molecule's features never depend on the rest of its batch, even in training.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from sslkit.data.graphs import ATOM_VALUES, BOND_VALUES, Graphs, encode_one_hot
from sslkit.encoders.graph_networks.architecture import GraphArchitecture

BOND_WIDTH = sum(BOND_VALUES.values())
_TYPICAL_ATOMS = 25  # brings a sum to the size of a mean


def build_feed_forward(width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))


class GraphNetwork(nn.Module, ABC):
    def __init__(self, architecture: GraphArchitecture) -> None:
        super().__init__()
        self.pooling = architecture.pooling
        self.embedding = nn.Linear(sum(ATOM_VALUES.values()) + 1, architecture.width, bias=False)
        nn.init.normal_(self.embedding.weight, std=len(ATOM_VALUES) ** -0.5)
        self.layers = nn.ModuleList()
        self.norm = nn.LayerNorm(architecture.width)

    @abstractmethod
    def refine(self, atoms: Tensor, bonds: Tensor, graphs: Graphs) -> Tensor:
        """(atoms, width), from their embeddings and the one-hot features of `graphs.edges`."""

    def encode_atoms(self, graphs: Graphs) -> Tensor:
        """(atoms, width)."""
        dtype = self.norm.weight.dtype
        masked = graphs.masked[:, None]
        shown = torch.cat([encode_one_hot(graphs.atoms, ATOM_VALUES, dtype) * ~masked, masked], dim=1)
        bonds = encode_one_hot(graphs.bonds, BOND_VALUES, dtype).repeat(2, 1)
        return self.norm(self.refine(self.embedding(shown).to(dtype), bonds, graphs))

    def pool(self, atoms: Tensor, graphs: Graphs) -> Tensor:
        pools = {
            "mean": graphs.pool_mean,
            "sum": lambda values: graphs.pool_sum(values) / _TYPICAL_ATOMS,
            "max": graphs.pool_max,
        }
        return torch.cat([pools[name](atoms) for name in self.pooling.split("+")], dim=1)

    def forward(self, graphs: Graphs) -> Tensor:
        return self.pool(self.encode_atoms(graphs), graphs)
