"""SimCLR (Chen et al., 2020): two views of a sample should be closer to each other than to any other sample's."""

from typing import Any, ClassVar

from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from sslkit.methods import Backbone, Batch, Method, Outputs, Settings, View, Views, Workload
from sslkit.methods.heads import MLP
from sslkit.methods.losses import info_nce
from sslkit.views.graph_views import build_multi_crop_views


class SimCLRSettings(Settings):
    temperature: PositiveFloat = 0.1
    hidden_widths: tuple[PositiveInt, ...] = (2048,)
    embedding_width: PositiveInt = 128
    last_batch_norm: bool = False


class SimCLR(Method):
    settings_type = SimCLRSettings
    settings: SimCLRSettings
    views: ClassVar = {
        "global": View(
            count=2, jitter=(0.8,), brightness=0.8, contrast=0.8, saturation=0.8, hue=0.2, grey=(0.2,), blur=(0.5,)
        )
    }
    graph_views: ClassVar = build_multi_crop_views(2)
    view_counts: ClassVar = {"global": (2, None)}
    couples_samples = True  # every other sample is a negative
    is_static = True

    def __init__(self, settings: SimCLRSettings, backbone: Backbone, samples: int) -> None:
        super().__init__(settings, backbone, samples)
        widths = (backbone.width, *settings.hidden_widths, settings.embedding_width)
        self.head = MLP(*widths, batch_norm=True, last_batch_norm=settings.last_batch_norm)

    @classmethod
    def fit(cls, workload: Workload) -> dict[str, Any]:
        if not workload.is_short:
            return {}
        colour = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1}  # the paper's for CIFAR
        return {
            "method": {"temperature": 0.2, "hidden_widths": [workload.head_width]},
            "views": {"global": workload.crops(1, 0.3, 1) | colour},
        }

    def encode(self, views: Views) -> Outputs:
        return {"features": self.backbone(views["global"])}  # (N, views, width)

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        return info_nce(self.head(outputs["features"]), self.settings.temperature)
