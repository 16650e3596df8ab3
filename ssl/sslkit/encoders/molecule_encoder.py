"""A network on molecules: the backbone that methods train, and the frozen encoder."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from sslkit.data.graphs import Graphs, Standardisation
from sslkit.data.images.decode_options import DecodeError
from sslkit.encoders.backbone import BaseBackbone
from sslkit.encoders.encoder import freeze_module
from sslkit.encoders.graph_networks.architecture import GraphArchitecture
from sslkit.encoders.graph_networks.directed import DirectedNetwork
from sslkit.encoders.graph_networks.message_passing import MessagePassingNetwork
from sslkit.encoders.graph_networks.transformer import GraphTransformer
from sslkit.errors import InputError
from sslkit.views.view import ViewBatch


def build_graph_network(architecture: GraphArchitecture) -> Any:
    network_types = {"graph-transformer": GraphTransformer, "dmpnn": DirectedNetwork}
    return network_types.get(architecture.name, MessagePassingNetwork)(architecture)


class GraphBackbone(BaseBackbone):
    def __init__(self, architecture: GraphArchitecture) -> None:
        super().__init__(architecture.name, build_graph_network(architecture))
        self.architecture = architecture
        self.atom_width = architecture.width
        self.width = architecture.feature_width

    def forward(self, views: ViewBatch) -> Tensor:
        return views.by_sample(self.model(views.inputs))

    def atoms(self, graphs: Graphs) -> Tensor:
        """(atoms, `atom_width`): the features that are pooled."""
        return self.model.encode_atoms(graphs)

    def pool(self, atoms: Tensor, graphs: Graphs) -> Tensor:
        return self.model.pool(atoms, graphs)

    def get_layer_depths(self) -> dict[Tensor, int]:
        layers = [*self.model.layers, self.model.norm]
        later = {
            parameter: len(layers) - 1 - index for index, layer in enumerate(layers) for parameter in layer.parameters()
        }
        return {parameter: later.get(parameter, len(layers)) for parameter in self.parameters()}


class MoleculeEncoder(nn.Module):
    """`encoder(encoder.preprocess(["CCO", "c1ccccc1"]))` gives a row of features for each molecule."""

    modality = "molecules"

    def __init__(
        self,
        architecture: GraphArchitecture,
        weights: dict[str, Tensor] | None = None,
        standardisation: Standardisation = "none",
    ) -> None:
        super().__init__()
        self.standardisation = standardisation
        self.architecture = architecture
        self.width = architecture.feature_width
        self.model = freeze_module(partial(build_graph_network, architecture), architecture.name, weights)
        self.selected_on = frozenset[int]()  # identities of the molecules whose labels chose or trained these weights
        self.eval()

    @classmethod
    def from_run_config(cls, config: dict[str, Any], weights: dict[str, Tensor]) -> Self:
        return cls(
            GraphArchitecture.model_validate(config["backbone"]),
            weights,
            config.get("data", {}).get("standardise", "none"),
        )

    @property
    def parts(self) -> list[Any]:
        return [self]

    def preprocess(self, smiles: str | Sequence[str]) -> Graphs:
        from sslkit.data.molecules.source import build_graphs

        try:
            return build_graphs([smiles] if isinstance(smiles, str) else smiles, self.standardisation)
        except DecodeError as error:
            raise InputError(f"Cannot use these molecules: {error}.") from error

    def forward(self, graphs: Graphs) -> torch.Tensor:
        return self.model(graphs.to(next(self.parameters()).device))
