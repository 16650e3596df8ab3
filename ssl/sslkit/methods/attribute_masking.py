"""Attribute masking (Hu et al., 2019): tell a masked atom's attributes from the rest of its molecule.

It may also predict the molecule's computed properties, as MolBERT does (Fabian et al., 2020).
"""

from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from sslkit.data.graphs import ATOM_VALUES
from sslkit.methods import Batch, GraphBackbone, GraphMethod, GraphView, Outputs, Settings, Views, Workload
from sslkit.methods.losses import precise

PROPERTIES = 44


class AttributeMaskingSettings(Settings):
    attributes: Literal["element", "all"] = "element"
    property_weight: NonNegativeFloat = 0.0


class AttributeMasking(GraphMethod):
    settings_type = AttributeMaskingSettings
    settings: AttributeMaskingSettings
    graph_views: ClassVar = {"global": GraphView(mask_atoms=0.15)}
    couples_samples = False

    def __init__(self, settings: AttributeMaskingSettings, backbone: GraphBackbone, samples: int) -> None:
        super().__init__(settings, backbone, samples)
        self.choices = list(ATOM_VALUES.values())[: 1 if settings.attributes == "element" else None]
        self.head = nn.Linear(backbone.atom_width, sum(self.choices))
        if settings.property_weight:  # linear, so that a probe can read them from the features too
            self.property_head = nn.Linear(backbone.width, PROPERTIES)

    @property
    def chemical_targets(self) -> list[str]:
        return ["properties"] if self.settings.property_weight else []

    @classmethod
    def fit(cls, workload: Workload) -> dict[str, Any]:
        # Three in four atoms are carbon, so the paper's task is soon solved.
        return {"method": {"attributes": "all", "property_weight": 2}}

    def encode(self, views: Views) -> Outputs:
        graphs = views["global"].inputs
        atoms = self.backbone.atoms(graphs)
        logits = precise(self.head(atoms)).split(self.choices, dim=1)
        answers = graphs.atoms.long().unbind(1)
        losses = [F.cross_entropy(*pair, reduction="none") for pair in zip(logits, answers, strict=False)]
        outputs = {"losses": graphs.pool_mean(torch.stack(losses, dim=1), graphs.masked)}  # (N, attributes)
        if self.settings.property_weight:
            outputs["properties"] = precise(self.property_head(self.backbone.pool(atoms, graphs)))
        return outputs

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        """Each molecule counts alike, however many of its atoms are masked."""
        loss = outputs["losses"].sum(1).mean()
        weight = self.settings.property_weight
        if weight:
            loss = loss + weight * F.huber_loss(outputs["properties"], batch.targets["properties"].to(loss.dtype))
        return loss
