"""SwAV (Caron et al., 2020): predict, from every view, the balanced cluster assignment of another view."""

from importlib.util import find_spec
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from sslkit.errors import InputError
from sslkit.methods import Backbone, Batch, Method, Outputs, Progress, Settings, View, Views, Workload
from sslkit.methods.heads import MLP, Prototypes
from sslkit.methods.losses import cross_view_entropy, precise, project, report_prototype_use
from sslkit.methods.sinkhorn import converged_sinkhorn, sinkhorn
from sslkit.settings import Fraction
from sslkit.views.graph_views import build_multi_crop_views

_COLOUR: dict[str, Any] = {
    "jitter": 0.8,
    "brightness": 0.8,
    "contrast": 0.8,
    "saturation": 0.8,
    "hue": 0.2,
    "grey": 0.2,
    "blur": 0.5,
}


class SwAVSettings(Settings):
    prototypes: PositiveInt = 3000
    temperature: PositiveFloat = 0.1
    epsilon: PositiveFloat = 0.05
    sinkhorn_iterations: PositiveInt = 3
    solver: Literal["sinkhorn", "pot"] = "sinkhorn"  # POT runs to convergence
    hidden_widths: tuple[PositiveInt, ...] = (2048,)
    embedding_width: PositiveInt = 128
    freeze_prototypes: Fraction = 0.01  # of the run
    queue_length: NonNegativeInt = 0  # past samples that join the assignment, for batches too small to balance
    queue_start: Fraction = 0.15  # of the run


class SwAV(Method):
    settings_type = SwAVSettings
    settings: SwAVSettings
    views: ClassVar = {
        "global": View(count=2, scale=(0.14, 1.0), **_COLOUR),
        "local": View(count=6, size=96 / 224, scale=(0.05, 0.14), **_COLOUR),
    }
    graph_views: ClassVar = build_multi_crop_views(2, 6)
    view_counts: ClassVar = {"global": (2, 2), "local": (0, None)}
    couples_samples = True  # through the assignment and the head's BatchNorm
    is_static = True
    queue: Tensor

    def __init__(self, settings: SwAVSettings, backbone: Backbone, samples: int) -> None:
        super().__init__(settings, backbone, samples)
        if settings.solver == "pot" and not find_spec("ot"):
            raise InputError("method.solver=pot needs the POT library: pip install pot")
        self.is_static &= settings.solver != "pot"  # POT reads its error from the device
        self.head = MLP(backbone.width, *settings.hidden_widths, settings.embedding_width, batch_norm=True)
        self.prototypes = Prototypes(settings.prototypes, settings.embedding_width)
        self.register_buffer("queue", torch.zeros(settings.queue_length, 2, settings.embedding_width))
        self.queued = 0  # on the host, so that checking it does not wait for the device

    @classmethod
    def fit(cls, workload: Workload) -> dict[str, Any]:
        prototypes = workload.prototypes(paper=3000)
        if not workload.is_short:
            queue = min(3840, workload.samples // 2) if workload.batch_size < prototypes else 0
            return {"method": {"prototypes": prototypes, "queue_length": queue}}
        colour = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1}
        return {
            "method": {"prototypes": prototypes, "hidden_widths": [workload.head_width]},
            "views": {
                "global": workload.crops(1, 0.3, 1) | colour,
                "local": workload.crops(0.5, 0.1, 0.3) | colour | {"count": 2},
            },
        }

    def get_schedule(self, progress: Progress) -> dict[str, float | bool]:
        return {
            "prototypes_frozen": progress.fraction < self.settings.freeze_prototypes,
            "queue_full": self.queued >= len(self.queue) > 0,
        }

    def encode(self, views: Views) -> Outputs:
        return {"features": self.backbone.encode_groups(views)}

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        embeddings = F.normalize(precise(self.head(outputs["features"])), dim=2)  # (N, V, D)
        prototypes = self.prototypes(frozen=batch.schedule["prototypes_frozen"])
        scores = project(embeddings, prototypes)  # (N, V, K)
        batch.report("embeddings", embeddings[:, :2])
        codes = self._compute_codes(scores[:, :2], batch.schedule["queue_full"])
        report_prototype_use(batch, codes)
        return cross_view_entropy(codes, scores, self.settings.temperature)

    @torch.no_grad()
    def _compute_codes(self, scores: Tensor, use_queue: bool) -> Tensor:
        """(N, 2, K) assignments of the global views, each view balanced on its own."""
        count = len(scores)
        if use_queue:
            scores = torch.cat([scores, project(self.queue, self.prototypes.weight)])
        by_view = scores.transpose(0, 1)
        if self.settings.solver == "pot":
            codes = converged_sinkhorn(by_view, self.settings.epsilon)
        else:
            codes = sinkhorn(by_view, self.settings.epsilon, self.settings.sinkhorn_iterations)
        return codes.transpose(0, 1)[:count]

    def after_step(self, progress: Progress, reports: dict[str, Tensor]) -> None:
        self.prototypes.weight.copy_(F.normalize(self.prototypes.weight, dim=1))
        if progress.fraction >= self.settings.queue_start:
            self.queue.copy_(torch.cat([reports["embeddings"], self.queue])[: len(self.queue)])
            self.queued += len(reports["embeddings"])

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.queued)

    def set_extra_state(self, state: Tensor) -> None:
        self.queued = int(state)
