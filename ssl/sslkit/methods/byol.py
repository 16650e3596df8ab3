"""BYOL (Grill et al., 2020): from one view, predict a moving-average teacher's embedding of another."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from sslkit.methods import Backbone, Batch, Method, Outputs, Progress, Settings, View, Views, Workload
from sslkit.methods.heads import MLP
from sslkit.methods.losses import precise
from sslkit.methods.teacher import Teacher, TeacherSettings

_COLOUR: dict[str, Any] = {"jitter": 0.8, "grey": 0.2}


class BYOLSettings(TeacherSettings):
    hidden_widths: tuple[PositiveInt, ...] = (4096,)
    embedding_width: PositiveInt = 256
    last_batch_norm: bool = False  # of the projector


class BYOL(Method):
    settings_type: ClassVar[type[Settings]] = BYOLSettings
    settings: BYOLSettings
    views: ClassVar = {
        "global": View(count=2, blur=(1.0, 0.1), solarize=(0.0, 0.2), **_COLOUR),
        "local": View(count=0, size=96 / 224, scale=(0.05, 0.3), blur=(0.5,), **_COLOUR),
    }
    view_counts: ClassVar = {"global": (2, None), "local": (0, None)}
    couples_samples = True  # through the heads' BatchNorm
    is_static = True

    def __init__(self, settings: BYOLSettings, backbone: Backbone, samples: int) -> None:
        super().__init__(settings, backbone, samples)
        hidden = settings.hidden_widths
        width = settings.embedding_width
        self.projector = MLP(backbone.width, *hidden, width, batch_norm=True, last_batch_norm=settings.last_batch_norm)
        self.predictor = MLP(width, *hidden[:1], width, batch_norm=True)
        self.teacher = Teacher(backbone=backbone, projector=self.projector)

    @classmethod
    def fit(cls, workload: Workload) -> dict[str, Any]:
        method: dict[str, Any] = {"teacher_horizon": 0.02}
        if not workload.is_short:
            return {"method": method}
        return {
            "method": method
            | {"hidden_widths": [workload.head_width], "embedding_width": 128, "last_batch_norm": True},
            "views": {
                "global": workload.crops(0.75, 0.25, 0.8) | {"saturation": 0.4, "solarize": 0},
                "local": workload.crops(0.5, 0.1, 0.3) | {"count": 2, "saturation": 0.4},
            },
        }

    def encode(self, views: Views) -> Outputs:
        with torch.no_grad():
            teacher = self.teacher["backbone"](views["global"])  # (N, G, width)
        return {"teacher": teacher, "student": self.backbone.encode_groups(views)}  # (N, V, width)

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        """Twice the mean over all pairs of different views, which for two views is the paper's sum."""
        with torch.no_grad():
            targets = F.normalize(precise(self.teacher["projector"](outputs["teacher"])), dim=2)
        predictions = F.normalize(precise(self.predictor(self.projector(outputs["student"]))), dim=2)
        losses = [
            self.compute_pair_loss(
                torch.cat([predictions[:, :view], predictions[:, view + 1 :]], dim=1), targets[:, view]
            )
            for view in range(targets.shape[1])
        ]
        return 2 * torch.stack(losses).mean()

    def compute_pair_loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """The mean loss of (N, views, D) unit predictions of (N, D) unit targets."""
        return 2 - 2 * (predictions * targets[:, None]).sum(2).mean()

    def after_step(self, progress: Progress, reports: dict[str, Tensor]) -> None:
        self.teacher.follow(self.settings.compute_momentum(progress))
