"""LeJEPA (Balestriero and LeCun, 2025): views should agree, and embeddings should be an isotropic Gaussian."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from sslkit.methods import Backbone, Batch, Method, Outputs, Settings, View, Views, Workload
from sslkit.methods.heads import MLP
from sslkit.methods.losses import precise, project
from sslkit.randomness import Keys
from sslkit.settings import Fraction

_COLOUR: dict[str, Any] = {"jitter": 0.8, "grey": 0.2, "blur": 0.5, "solarize": 0.2}
_KNOT_COUNT = 17
_MAX_FREQUENCY = 3


class LeJEPASettings(Settings):
    sigreg_weight: Fraction = 0.05  # the invariance term has the rest
    directions: PositiveInt = 1024
    hidden_widths: tuple[PositiveInt, ...] = (2048, 2048)
    embedding_width: PositiveInt = 512


def sigreg(embeddings: Tensor, directions: Tensor) -> Tensor:
    """The mean Epps-Pulley statistic of (N, views, D) embeddings along (M, D) unit directions, view by view.

    It is N times the weighted squared distance of their characteristic function from a standard normal's.
    """
    frequencies = torch.linspace(0, _MAX_FREQUENCY, _KNOT_COUNT, dtype=embeddings.dtype, device=embeddings.device)
    normal = (-frequencies.square() / 2).exp()
    phases = project(embeddings, directions)[..., None] * frequencies  # (N, views, M, knots)
    errors = (phases.cos().mean(0) - normal).square() + phases.sin().mean(0).square()
    half_integrals = torch.trapezoid(normal * errors, dx=_MAX_FREQUENCY / (_KNOT_COUNT - 1))
    return 2 * len(embeddings) * half_integrals.mean()


class LeJEPA(Method):
    settings_type = LeJEPASettings
    settings: LeJEPASettings
    views: ClassVar = {
        "global": View(count=2, scale=(0.3, 1.0), **_COLOUR),
        "local": View(count=6, size=98 / 224, scale=(0.05, 0.3), **_COLOUR),
    }
    view_counts: ClassVar = {"global": (2, None), "local": (0, None)}
    couples_samples = True  # the distribution is that of the batch
    is_static = True

    def __init__(self, settings: LeJEPASettings, backbone: Backbone, samples: int) -> None:
        super().__init__(settings, backbone, samples)
        self.head = MLP(backbone.width, *settings.hidden_widths, settings.embedding_width, batch_norm=True)

    @classmethod
    def fit(cls, workload: Workload) -> dict[str, Any]:
        if not workload.is_short:
            return {"optimizer": {"lr": 5e-4}} if workload.optimizer == "adamw" else {}
        colour = {"saturation": 0.4, "solarize": 0}
        return {  # after the authors' settings for Imagenette
            "method": {
                "sigreg_weight": 0.02,
                "directions": 256,
                "hidden_widths": [workload.head_width],
                "embedding_width": 16,
            },
            "views": {
                "global": workload.crops(0.75, 0.25, 0.8) | colour,
                "local": workload.crops(0.5, 0.1, 0.3) | colour | {"count": 2},
            },
        }

    def encode(self, views: Views) -> Outputs:
        group = views["global"]
        return {
            "features": self.backbone.encode_groups(views),  # (N, V, width), the global views first
            "keys": group.by_sample(group.keys.values),  # (N, G)
        }

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        embeddings = precise(self.head(outputs["features"]))
        centres = embeddings[:, : outputs["keys"].shape[1]].mean(1, keepdim=True)
        # The batch's first key gives every process the same directions, and every step new ones.
        draws = Keys(outputs["keys"][:1, 0]).fork("directions").split(self.settings.directions)
        directions = F.normalize(draws.normal(embeddings.shape[2]).to(embeddings.dtype), dim=1)
        invariance = (embeddings - centres).square().mean()
        gaussianity = sigreg(embeddings, directions)
        batch.report("invariance_loss", invariance)
        batch.report("sigreg_loss", gaussianity)
        return torch.lerp(invariance, gaussianity, self.settings.sigreg_weight)
