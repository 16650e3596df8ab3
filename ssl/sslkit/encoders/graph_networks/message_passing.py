"""GCN (Kipf and Welling, 2017) and GIN (Xu et al., 2019), with bond features as Hu et al. (2019) add them."""

import torch
from torch import Tensor, nn

from sslkit.data.graphs import Graphs
from sslkit.encoders.graph_networks.architecture import GraphArchitecture
from sslkit.encoders.graph_networks.environments import group_atoms, iterate_environments
from sslkit.encoders.graph_networks.network import BOND_WIDTH, GraphNetwork, build_feed_forward


def sum_messages(messages: Tensor, edges: Tensor, atom_count: int) -> Tensor:
    """Sum (edges, width) messages at each edge's target atom."""
    return messages.new_zeros(atom_count, messages.shape[1]).index_add_(0, edges[1], messages)


class GINEConv(nn.Module):
    """The attribute names are checkpoint keys."""

    eps: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.nn = build_feed_forward(width)
        self.lin = nn.Linear(BOND_WIDTH, width)
        self.register_buffer("eps", torch.zeros(1))

    def forward(self, atoms: Tensor, edges: Tensor, bonds: Tensor, centres: Tensor | None = None) -> Tensor:
        """With `centres`, the result has a row for each of those atoms, and the edges' targets index these rows."""
        messages = (atoms.index_select(0, edges[0]) + self.lin(bonds)).relu()
        centre_states = atoms if centres is None else atoms.index_select(0, centres)
        neighbours = sum_messages(messages, edges, len(centre_states))
        return self.nn(neighbours + (1 + self.eps) * centre_states)


class BondGCNConv(nn.Module):
    """A symmetrically normalised graph convolution whose messages include the bond's features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.atom = nn.Linear(width, width)
        self.bond = nn.Linear(BOND_WIDTH, width, bias=False)

    def forward(self, atoms: Tensor, edges: Tensor, bonds: Tensor) -> Tensor:
        degrees = sum_messages(atoms.new_ones(edges.shape[1], 1), edges, len(atoms))
        scales = (degrees + 1).rsqrt()  # the self-loop counts too
        atoms = self.atom(atoms)
        messages = (atoms.index_select(0, edges[0]) + self.bond(bonds)).relu()
        neighbours = sum_messages(scales.index_select(0, edges[0]) * messages, edges, len(atoms))
        return scales * (neighbours + scales * atoms.relu())


class Layer(nn.Module):
    def __init__(self, name: str, width: int, virtual_node: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.convolution = GINEConv(width) if name == "gin" else BondGCNConv(width)
        self.virtual = nn.Sequential(nn.LayerNorm(width), build_feed_forward(width)) if virtual_node else None


class MessagePassingNetwork(GraphNetwork):
    """An optional virtual node is connected to all of a molecule's atoms, and is updated between layers."""

    def __init__(self, architecture: GraphArchitecture) -> None:
        super().__init__(architecture)
        self.can_share_states = architecture.name == "gin" and not architecture.virtual_node
        for number in range(architecture.depth):
            self.layers.append(Layer(architecture.name, architecture.width, architecture.virtual_node and number > 0))

    def refine(self, atoms: Tensor, bonds: Tensor, graphs: Graphs) -> Tensor:
        if self.can_share_states and atoms.is_cpu:  # on a GPU, grouping would wait for the device
            return self._refine_by_class(atoms, bonds, graphs)
        edges = graphs.edges
        virtual = torch.zeros(())
        for layer in self.layers:
            assert isinstance(layer, Layer)
            if layer.virtual:
                virtual = virtual + layer.virtual(virtual + graphs.pool_mean(atoms))
                atoms = atoms + virtual.index_select(0, graphs.owners)
            atoms = atoms + layer.convolution(layer.norm(atoms), edges, bonds)
        return atoms

    def _refine_by_class(self, atoms: Tensor, bonds: Tensor, graphs: Graphs) -> Tensor:
        representatives, classes = group_atoms(graphs)
        states = atoms.index_select(0, representatives)
        for layer, environments in zip(self.layers, iterate_environments(graphs, classes), strict=False):
            assert isinstance(layer, Layer)
            classes, centres, edges, edge_rows = environments
            update = layer.convolution(layer.norm(states), edges, bonds.index_select(0, edge_rows), centres)
            states = states.index_select(0, centres) + update
        return states.index_select(0, classes)
