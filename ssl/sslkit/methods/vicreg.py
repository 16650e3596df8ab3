"""VICReg (Bardes et al., 2022): views should agree, while each dimension varies and no two are correlated."""

from typing import Any, ClassVar

import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from sslkit.methods import Backbone, Batch, Method, Outputs, Settings, View, Views, Workload
from sslkit.methods.heads import MLP
from sslkit.methods.losses import precise, project


class VICRegSettings(Settings):
    invariance_weight: NonNegativeFloat = 25.0
    variance_weight: NonNegativeFloat = 25.0
    covariance_weight: NonNegativeFloat = 1.0
    hidden_widths: tuple[PositiveInt, ...] = (8192, 8192)
    embedding_width: PositiveInt = 8192


class VICReg(Method):
    settings_type = VICRegSettings
    settings: VICRegSettings
    views: ClassVar = {"global": View(count=2, jitter=(0.8,), grey=(0.2,), blur=(1.0, 0.1), solarize=(0.0, 0.2))}
    couples_samples = True  # variances and covariances are taken across the batch
    is_static = True

    def __init__(self, settings: VICRegSettings, backbone: Backbone, samples: int) -> None:
        super().__init__(settings, backbone, samples)
        self.head = MLP(backbone.width, *settings.hidden_widths, settings.embedding_width, batch_norm=True)

    @classmethod
    def fit(cls, workload: Workload) -> dict[str, Any]:
        if not workload.is_short:
            return {"method": {"hidden_widths": [2048, 2048], "embedding_width": 2048}}
        return {
            "method": {
                "hidden_widths": [workload.head_width],
                "embedding_width": workload.head_width,
                "covariance_weight": 4,
            },
            "views": {"global": workload.crops(1, 0.3, 1) | {"saturation": 0.4, "solarize": 0}},
        }

    def encode(self, views: Views) -> Outputs:
        return {"features": self.backbone(views["global"])}  # (N, 2, width)

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        """As in the authors' code, the two views' variance terms are averaged and their covariance terms summed."""
        embeddings = precise(self.head(outputs["features"])).transpose(0, 1)  # (2, N, D)
        _, count, width = embeddings.shape
        centred = (embeddings - embeddings.mean(1, keepdim=True)) / (count - 1) ** 0.5
        variances = centred.square().sum(1)  # (2, D)
        # The N x N and the D x D product have the same Frobenius norm, so take the smaller one.
        factor = centred if count < width else centred.mT
        terms = {
            "invariance_loss": F.mse_loss(embeddings[0], embeddings[1]),
            "variance_loss": F.relu(1 - (variances + 1e-4).sqrt()).mean(),
            "covariance_loss": (project(factor, factor).square().sum() - variances.square().sum()) / width,
        }
        for name, term in terms.items():
            batch.report(name, term)
        return (
            self.settings.invariance_weight * terms["invariance_loss"]
            + self.settings.variance_weight * terms["variance_loss"]
            + self.settings.covariance_weight * terms["covariance_loss"]
        )
