"""A transformer on atoms, with random-walk encodings and one of three kinds of structure in its attention.

`diffusion` multiplies attention by a heat kernel (GraphiT; Mialon et al., 2021). `shortest-path` adds a bias per head
for each distance and bond (Graphormer; Ying et al., 2021). `chromatic` learns a bias and a value per channel from
bonds, random walks and shared rings (CSA; Menegaux et al., 2023).
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslkit.data.graphs import Graphs
from sslkit.encoders.graph_networks.architecture import GraphArchitecture
from sslkit.encoders.graph_networks.network import BOND_WIDTH, GraphNetwork, build_feed_forward

_TAYLOR_ORDER = 20


class PairFeatures(NamedTuple):
    """Attention biases and values for each pair of a molecule's atoms, shared by all layers."""

    bias: Tensor  # (N, n, n, 1 or heads or width), and minus infinity towards padding
    values: Tensor | None = None  # (N, n, n, width)


def compute_random_walks(adjacency: Tensor, steps: int) -> Tensor:
    """(N, n, n, steps): random walk transition probabilities after 1 to `steps` steps."""
    powers = [adjacency / adjacency.sum(2, keepdim=True).clamp_min(1)]
    while len(powers) < steps:
        powers.append(powers[-1] @ powers[0])
    return torch.stack(powers, dim=3)


def compute_heat_kernel(adjacency: Tensor) -> Tensor:
    """exp(-L) of the normalised Laplacian, in float64 because attention uses its logarithm."""
    scales = adjacency.double().sum(2).clamp_min(1).rsqrt()
    identity = torch.eye(adjacency.shape[1], device=adjacency.device)
    normalised = scales[:, :, None] * adjacency * scales[:, None]
    # A Taylor series, since the norm is at most 1. torch's `matrix_exp` waits for the device to choose its order.
    series = identity.double()
    for order in range(_TAYLOR_ORDER, 0, -1):
        series = identity + normalised @ series / order
    return series / math.e


def compute_distances(walks: Tensor) -> Tensor:
    """(N, n, n) in bonds. Atoms that no walk joins are one further apart than the longest."""
    unreached = ((walks > 0).cumsum(3) == 0).sum(3) + 1
    return unreached * ~torch.eye(walks.shape[1], dtype=torch.bool, device=walks.device)


class Block(nn.Module):
    def __init__(self, architecture: GraphArchitecture) -> None:
        super().__init__()
        width = architecture.width
        self.heads = architecture.heads
        self.dropout = architecture.attention_dropout
        self.inward = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.outward = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), build_feed_forward(width))

    def forward(self, atoms: Tensor, pairs: PairFeatures) -> Tensor:
        queries, keys, values = self.inward(atoms).unflatten(2, (3, self.heads, -1)).unbind(2)  # (N, n, heads, d)
        logits = torch.einsum("nihd,njhd->nijh", queries, keys) / queries.shape[3] ** 0.5
        if pairs.values is None:
            weights = F.dropout((logits + pairs.bias).softmax(2), self.dropout, self.training)
            received = torch.einsum("nijh,njhd->nihd", weights.to(values.dtype), values).flatten(2)
        else:  # each channel attends on its own
            weights = (logits[..., None] + pairs.bias.unflatten(3, (self.heads, -1))).flatten(3).softmax(2)
            received = (
                F.dropout(weights, self.dropout, self.training) * (values.flatten(2)[:, None] + pairs.values)
            ).sum(2)
        atoms = atoms + self.outward(received)
        return atoms + self.mlp(atoms)


class GraphTransformer(GraphNetwork):
    def __init__(self, architecture: GraphArchitecture) -> None:
        super().__init__(architecture)
        self.structure = architecture.structure
        self.steps = architecture.walk_steps
        width = architecture.width
        self.returns = nn.Linear(self.steps, width, bias=False)
        if self.structure == "shortest-path":
            self.pairs = nn.Linear(BOND_WIDTH + self.steps + 2, architecture.heads, bias=False)
            with torch.no_grad():  # nearby atoms get more attention initially
                self.pairs.weight[:, BOND_WIDTH:] = -torch.logspace(0, -1, architecture.heads)[:, None]
                self.pairs.weight[:, BOND_WIDTH:] *= torch.arange(self.steps + 2)
        elif self.structure == "chromatic":
            self.pairs = nn.Linear(BOND_WIDTH + self.steps + 2, 2 * width)
            nn.init.normal_(self.pairs.weight)
        self.layers.extend(Block(architecture) for _ in range(architecture.depth))

    def refine(self, atoms: Tensor, bonds: Tensor, graphs: Graphs) -> Tensor:
        atoms = graphs.pad_atoms(atoms)  # (N, n, width)
        present = torch.arange(atoms.shape[1], device=atoms.device) < graphs.sizes[:, None]
        edges = graphs.edges
        size = present.shape[1]
        owners = graphs.owners[edges[0]]
        dense_bonds = bonds.new_zeros(len(graphs), size, size, BOND_WIDTH)
        dense_bonds[owners, *(edges - graphs.first_atoms[owners])] = bonds
        with torch.autocast(atoms.device.type, enabled=False):
            walks = compute_random_walks(dense_bonds.amax(3), self.steps)
        bias, values = self._build_pair_features(dense_bonds, walks, graphs)
        is_padding = ~present & present.any(1, keepdim=True)  # an empty subgraph needs something to attend to
        pairs = PairFeatures(bias.masked_fill(is_padding[:, None, :, None], -torch.inf), values)
        atoms = atoms + self.returns(walks.diagonal(dim1=1, dim2=2).mT)
        for block in self.layers:
            atoms = block(atoms, pairs)
        return atoms[graphs.owners, graphs.positions]

    def _build_pair_features(self, bonds: Tensor, walks: Tensor, graphs: Graphs) -> PairFeatures:
        if self.structure == "diffusion":
            return PairFeatures(compute_heat_kernel(bonds.amax(3)).clamp_min(1e-12).log().to(bonds.dtype)[..., None])
        if self.structure == "shortest-path":
            return PairFeatures(
                self.pairs(
                    torch.cat(
                        [
                            bonds,
                            compute_distances(walks)[..., None] == torch.arange(self.steps + 2, device=walks.device),
                        ],
                        dim=3,
                    )
                )
            )
        rings = graphs.pad_atoms(graphs.rings)
        in_same_ring = (rings[:, :, None] & rings[:, None]) != 0
        itself = torch.eye(rings.shape[1], dtype=torch.bool, device=rings.device).expand_as(in_same_ring)
        return PairFeatures(
            *self.pairs(torch.cat([bonds, walks, torch.stack([in_same_ring, itself], 3)], dim=3)).chunk(2, 3)
        )
