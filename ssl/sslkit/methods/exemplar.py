"""Exemplar networks (Dosovitskiy et al., 2014): each image, under strong augmentation, is a class of its own."""

from typing import Any, ClassVar

from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from sslkit.methods import Backbone, Batch, Method, Outputs, Settings, View, Views, Workload
from sslkit.methods.heads import MLP, Prototypes
from sslkit.methods.losses import classification_loss, cosine_similarities, precise

_PAPER_CLASSES = 32_000
_VISITS_PER_CLASS = 25


class ExemplarSettings(Settings):
    hidden_widths: tuple[PositiveInt, ...] = ()
    embedding_width: PositiveInt = 512
    temperature: PositiveFloat | None = None  # makes the classifier one of cosines


class Exemplar(Method):
    settings_type = ExemplarSettings
    settings: ExemplarSettings
    views: ClassVar = {
        "global": View(scale=(0.25, 1.0), jitter=(1.0,), brightness=0.5, contrast=0.5, saturation=0.5, hue=0.1)
    }
    view_counts: ClassVar = {"global": (1, None)}
    couples_samples = False
    is_static = True

    def __init__(self, settings: ExemplarSettings, backbone: Backbone, samples: int) -> None:
        super().__init__(settings, backbone, samples)
        self.head = MLP(backbone.width, *settings.hidden_widths, settings.embedding_width)
        self.classes = Prototypes(samples, settings.embedding_width)

    @classmethod
    def fit(cls, workload: Workload) -> dict[str, Any]:
        # A class that is seen only a few times is never learnt, so a short run draws few images.
        learnable = max(1000, workload.steps * workload.batch_size // _VISITS_PER_CLASS)
        classes = _PAPER_CLASSES if workload.by_epochs else min(_PAPER_CLASSES, learnable)
        fitted: dict[str, Any] = {"subset": max(classes, workload.batch_size)}
        if not workload.is_short:
            return fitted
        method = {"hidden_widths": [workload.head_width], "embedding_width": 128, "temperature": 0.1}
        colour = {"jitter": 0.8, "brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "grey": 0.2}
        return fitted | {"method": method, "views": {"global": workload.crops(1, 0.3, 1) | colour}}

    def encode(self, views: Views) -> Outputs:
        return {"features": self.backbone(views["global"])}  # (N, V, width)

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        embeddings = self.head(outputs["features"])
        temperature = self.settings.temperature
        if temperature:
            logits = cosine_similarities(embeddings, self.classes()) / temperature
        else:
            logits = precise(nn.functional.linear(embeddings.relu(), self.classes()))
        return classification_loss(logits, batch.indices[:, None], batch)
