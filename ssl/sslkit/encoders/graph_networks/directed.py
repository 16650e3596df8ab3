"""The directed message-passing network (Yang et al., 2019), with a residual, normalised layer for each step."""

from torch import Tensor, nn

from sslkit.data.graphs import Graphs
from sslkit.encoders.graph_networks.architecture import GraphArchitecture
from sslkit.encoders.graph_networks.message_passing import sum_messages
from sslkit.encoders.graph_networks.network import BOND_WIDTH, GraphNetwork, build_feed_forward


class DirectedLayer(nn.Module):
    """A bond's state is updated from the bonds that lead into it, except its own reverse."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.linear = nn.Linear(width, width)

    def forward(self, states: Tensor, edges: Tensor, atom_count: int) -> Tensor:
        messages = self.norm(states).relu()
        incoming = sum_messages(messages, edges, atom_count).index_select(0, edges[0])
        return states + self.linear(incoming - messages.roll(len(messages) // 2, 0))  # `edges` lists the reverses last


class DirectedNetwork(GraphNetwork):
    def __init__(self, architecture: GraphArchitecture) -> None:
        super().__init__(architecture)
        width = architecture.width
        self.bond = nn.Linear(BOND_WIDTH, width)
        self.layers.extend(DirectedLayer(width) for _ in range(architecture.depth - 1))
        self.layers.append(nn.Sequential(nn.LayerNorm(width), build_feed_forward(width)))

    def refine(self, atoms: Tensor, bonds: Tensor, graphs: Graphs) -> Tensor:
        edges = graphs.edges
        *steps, readout = self.layers
        states = atoms.index_select(0, edges[0]) + self.bond(bonds)
        for step in steps:
            states = step(states, edges, len(atoms))
        atoms = atoms + sum_messages(states.relu(), edges, len(atoms))
        return atoms + readout(atoms)
