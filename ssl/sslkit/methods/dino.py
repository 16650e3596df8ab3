"""DINO (Caron et al., 2021): from any view, a student predicts its EMA teacher's output for a global view."""

from functools import partial
from typing import Any, ClassVar, Literal, cast

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from sslkit.methods import Backbone, Batch, Method, Outputs, Progress, Settings, View, Views, Workload
from sslkit.methods.heads import MLP, Prototypes
from sslkit.methods.large_sums import large_sum
from sslkit.methods.losses import cross_view_entropy, measure_prototype_use, precise
from sslkit.methods.sinkhorn import sinkhorn_offsets
from sslkit.methods.teacher import Teacher, TeacherSettings
from sslkit.settings import Fraction
from sslkit.views.graph_views import build_multi_crop_views

_COLOUR: dict[str, Any] = {
    "jitter": 0.8,
    "brightness": 0.4,
    "contrast": 0.4,
    "saturation": 0.2,
    "hue": 0.1,
    "grey": 0.2,
}


class DINOSettings(TeacherSettings):
    prototypes: PositiveInt = 65536
    hidden_widths: tuple[PositiveInt, ...] = (2048, 2048)
    bottleneck_width: PositiveInt = 256
    head_batch_norm: bool = False
    prototype_gain: bool = False  # whether each prototype's length trains
    freeze_prototypes: Fraction = 0.01  # of the run
    student_temperature: PositiveFloat = 0.1
    teacher_temperature: PositiveFloat = 0.04
    final_teacher_temperature: PositiveFloat = 0.04
    temperature_warmup: Fraction = 0.1  # of the run
    balancing: Literal["centring", "sinkhorn"] = "centring"  # the paper's ablation, which DINOv2 adopts
    centre_momentum: Fraction = 0.9


class DINOHead(nn.Module):
    def __init__(self, width: int, settings: DINOSettings) -> None:
        super().__init__()
        widths = (width, *settings.hidden_widths, settings.bottleneck_width)
        self.mlp = MLP(*widths, batch_norm=settings.head_batch_norm, activation=nn.GELU)
        self.prototypes = Prototypes(settings.prototypes, settings.bottleneck_width)
        self.gain = nn.Parameter(torch.ones(settings.prototypes)) if settings.prototype_gain else None
        for layer in self.mlp:
            if isinstance(layer, nn.Linear):
                nn.init.trunc_normal_(layer.weight, std=0.02)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def bottleneck(self, features: Tensor) -> Tensor:
        return F.normalize(precise(self.mlp(features)), dim=-1)

    def unit_prototypes(self, frozen: bool = False) -> Tensor:
        """Under weight normalization: unit vectors, times any gains."""
        directions = F.normalize(self.prototypes(frozen), dim=1)
        if self.gain is None:
            return directions
        return directions * (self.gain.detach() if frozen else self.gain)[:, None]

    def forward(self, features: Tensor) -> Tensor:
        """The logits. Training takes the two factors apart, so that it can compute them in pieces."""
        return F.linear(self.bottleneck(features), self.unit_prototypes())


class DINO(Method):
    settings_type: ClassVar[type[Settings]] = DINOSettings
    settings: DINOSettings
    views: ClassVar = {
        "global": View(count=2, scale=(0.4, 1.0), blur=(1.0, 0.1), solarize=(0.0, 0.2), **_COLOUR),
        "local": View(count=8, size=96 / 224, scale=(0.05, 0.4), blur=(0.5,), **_COLOUR),
    }
    graph_views: ClassVar = build_multi_crop_views(2, 8)
    view_counts: ClassVar = {"global": (2, None), "local": (0, None)}
    couples_samples = False  # the centre comes from earlier steps
    is_static = True
    centre: Tensor

    def __init__(self, settings: DINOSettings, backbone: Backbone, samples: int) -> None:
        super().__init__(settings, backbone, samples)
        self.couples_samples = settings.head_batch_norm or settings.balancing == "sinkhorn"
        self.head = DINOHead(backbone.width, settings)
        self.teacher = Teacher(backbone=backbone, head=self.head)
        self.register_buffer("centre", torch.zeros(settings.prototypes))

    @classmethod
    def fit(cls, workload: Workload) -> dict[str, Any]:
        method: dict[str, Any] = {"prototypes": workload.prototypes(paper=65536), "teacher_horizon": 0.01}
        if not workload.is_short:
            return {"method": method, "optimizer": {"lr": 5e-4, "clip": 3.0}}
        # In a few thousand steps, centring lets the samples collapse onto a few prototypes.
        method |= {"balancing": "sinkhorn", "head_batch_norm": True}
        method |= {"hidden_widths": [workload.head_width], "bottleneck_width": 128}
        return {
            "method": method,
            "views": {
                "global": workload.crops(1, 0.3, 1) | {"saturation": 0.4, "solarize": 0},
                "local": workload.crops(0.5, 0.1, 0.3) | {"count": 2, "saturation": 0.4},
            },
        }

    @property
    def evaluated(self) -> Backbone:
        return cast(Backbone, self.teacher["backbone"])

    def get_teacher_head(self, name: str) -> DINOHead:
        return cast(DINOHead, self.teacher[name])

    def encode(self, views: Views) -> Outputs:
        with torch.no_grad():
            teacher = self.evaluated(views["global"])  # (N, 2, width)
        return self.embed_early({"teacher": teacher, "student": self.backbone.encode_groups(views)})

    def embed(self, features: Outputs) -> Outputs:
        """Replace the backbones' features by the heads' unit embeddings."""
        with torch.no_grad():
            teacher = self.get_teacher_head("head").bottleneck(features["teacher"])
        return features | {"teacher": teacher, "student": self.head.bottleneck(features["student"])}

    def embed_early(self, features: Outputs) -> Outputs:
        """Without BatchNorm, the heads run in `encode`, where each process has only its own samples."""
        return features if self.settings.head_batch_norm else self.embed(features)

    def get_schedule(self, progress: Progress) -> dict[str, float | bool]:
        settings = self.settings
        warmed = min(1, progress.fraction / settings.temperature_warmup) if settings.temperature_warmup else 1
        temperature = (1 - warmed) * settings.teacher_temperature + warmed * settings.final_teacher_temperature
        return {"teacher_temperature": temperature, "prototypes_frozen": progress.fraction < settings.freeze_prototypes}

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        return self.compute_loss(self.embed(outputs) if self.settings.head_batch_norm else outputs, batch)

    def compute_loss(self, embeddings: Outputs, batch: Batch) -> Tensor:
        settings = self.settings
        temperature = batch.schedule["teacher_temperature"]
        teachers = embeddings["teacher"]  # (N, 2, D)
        with torch.no_grad():
            teacher_prototypes = self.get_teacher_head("head").unit_prototypes()
            batch.report("teacher_logits", (teacher_prototypes * teachers.mean((0, 1))).sum(1))
            if settings.balancing == "centring":
                offsets = -self.centre / temperature
            else:
                weights = teachers.new_ones(len(teachers))
                balance = partial(sinkhorn_offsets, counted=weights, prototypes=teacher_prototypes, epsilon=temperature)
                offsets = torch.stack(
                    [balance(view, iterations=3, processes=batch.processes) for view in teachers.unbind(1)]
                )

        def sum_rows(student: Tensor, teacher: Tensor, prototypes: Tensor) -> Tensor:
            """The loss, the assignments' entropy and each prototype's share, as sums over these samples."""
            targets = (precise(F.linear(teacher, teacher_prototypes)) / temperature + offsets).softmax(2)  # (n, 2, K)
            loss = cross_view_entropy(targets, F.linear(student, prototypes), settings.student_temperature)
            fractions, entropy = measure_prototype_use(targets)
            return len(student) * torch.cat([loss[None], entropy[None], fractions])

        prototypes = self.head.unit_prototypes(frozen=batch.schedule["prototypes_frozen"])
        means = large_sum(sum_rows, (embeddings["student"], teachers), prototypes, batch.processes) / len(teachers)
        batch.report("assignment_entropy", means[1])
        batch.report("prototype_shares", means[2:])
        return means[0]

    def after_step(self, progress: Progress, reports: dict[str, Tensor]) -> None:
        self.centre.lerp_(reports["teacher_logits"], 1 - self.settings.centre_momentum)
        self.teacher.follow(self.settings.compute_momentum(progress))
