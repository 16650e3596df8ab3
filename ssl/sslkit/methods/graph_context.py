"""Context prediction on graphs (Hu et al., 2019): predict whether a context subgraph surrounds a neighbourhood."""

from dataclasses import replace
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from sslkit.encoders.molecule_encoder import build_graph_network
from sslkit.methods import Batch, GraphBackbone, GraphMethod, GraphView, Outputs, Settings, Views
from sslkit.methods.losses import precise


class GraphContextSettings(Settings):
    """In bonds from a drawn atom. The atoms past `inner` and within `neighbourhood` anchor the context."""

    neighbourhood: PositiveInt = 5
    inner: NonNegativeInt = 4
    outer: int = 7
    context_depth: PositiveInt = 3

    @model_validator(mode="after")
    def _check_overlap(self) -> Self:
        if not self.inner < self.neighbourhood <= self.outer:
            raise ValueError("it needs inner < neighbourhood <= outer")
        return self


class GraphContext(GraphMethod):
    settings_type = GraphContextSettings
    settings: GraphContextSettings
    graph_views: ClassVar = {"global": GraphView()}
    couples_samples = True  # each molecule's context is the next one's negative

    def __init__(self, settings: GraphContextSettings, backbone: GraphBackbone, samples: int) -> None:
        super().__init__(settings, backbone, samples)
        architecture = backbone.architecture.model_copy(update={"depth": settings.context_depth})
        self.context = build_graph_network(architecture)

    def derive_views(self, views: Views) -> Views:
        settings = self.settings
        group = views["global"]
        graphs = group.inputs
        hops = graphs.count_hops_from(graphs.sample_atoms(group.keys.fork("centre").uniform(1)[:, 0]), settings.outer)
        is_near = hops <= settings.neighbourhood
        is_context = (hops > settings.inner) & (hops <= settings.outer)
        return views | {
            "neighbourhood": replace(group, inputs=replace(graphs, marked=hops == 0).select_subgraphs(is_near)),
            "context": replace(group, inputs=replace(graphs, marked=is_near).select_subgraphs(is_context)),
        }

    def encode(self, views: Views) -> Outputs:
        neighbourhood = views["neighbourhood"].inputs
        context = views["context"].inputs
        if not len(context.owners):  # only small molecules. Every weight must still get its gradient, of zero
            context = replace(neighbourhood, marked=torch.zeros_like(neighbourhood.marked))
        return {
            "centre": neighbourhood.pool_mean(self.backbone.atoms(neighbourhood), neighbourhood.marked),  # (N, width)
            "context": context.pool_mean(self.context.encode_atoms(context), context.marked),
            "anchors": context.pool_sum(context.marked.long()),  # (N,); a small molecule may have none
        }

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        centres = precise(outputs["centre"])
        contexts = precise(outputs["context"])
        usable = outputs["anchors"] > 0
        # Normalised features have a length of sqrt(width), which the paper's plain product would square.
        own, other = (
            (centres * embedding).sum(1) / centres.shape[1] ** 0.5 for embedding in (contexts, contexts.roll(1, 0))
        )
        weights = torch.stack([usable, usable & usable.roll(1)]).to(own.dtype)
        margins = torch.stack([own, -other])
        count = weights.sum().clamp_min(1)
        batch.report("pretext_accuracy", ((margins > 0) * weights).sum() / count)
        return (F.softplus(-margins) * weights).sum() / count
