"""DINOv2 (Oquab et al., 2023): DINO, the same task on masked patches (iBOT), and the KoLeo regularizer."""

from typing import Any, ClassVar, Self, cast

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor, nn

from sslkit.errors import InputError
from sslkit.methods import Backbone, Batch, Outputs, Progress, ViewBatch, Views, Workload
from sslkit.methods.dino import DINO, DINOHead, DINOSettings
from sslkit.methods.large_sums import large_sum
from sslkit.methods.losses import koleo, precise, project
from sslkit.methods.sinkhorn import sinkhorn_offsets
from sslkit.methods.teacher import Teacher
from sslkit.settings import Fraction
from sslkit.views.masks import sample_block_order


class DINOv2Settings(DINOSettings):
    final_teacher_temperature: PositiveFloat = 0.07
    temperature_warmup: Fraction = 0.3
    teacher_momentum: Fraction = 0.992
    mask_ratio: tuple[Fraction, Fraction] = (0.1, 0.5)  # the range, in the one global view of two that is masked
    separate_heads: bool = False
    patch_weight: NonNegativeFloat = 1.0
    koleo_weight: NonNegativeFloat = 0.1
    gram_weight: NonNegativeFloat = 0.0  # DINOv3's is 2
    gram_anchor: Fraction = 0.2  # of the run: the teacher of that moment is the anchor from then on

    @model_validator(mode="after")
    def _check_mask_ratio(self) -> Self:
        if self.mask_ratio[0] > self.mask_ratio[1]:
            raise ValueError("the lower bound of mask_ratio comes first")
        return self


class DINOv2(DINO):
    settings_type = DINOv2Settings
    settings: DINOv2Settings
    views: ClassVar = {
        "global": DINO.views["global"].model_copy(update={"scale": (0.32, 1.0)}),
        "local": DINO.views["local"].model_copy(update={"scale": (0.05, 0.32)}),
    }
    graph_views: ClassVar = {}
    view_counts: ClassVar = {"global": (2, 2), "local": (0, None)}
    needs_tokens = True
    is_static = True
    patch_centre: Tensor

    def __init__(self, settings: DINOv2Settings, backbone: Backbone, samples: int) -> None:
        if not backbone.has_tokens:
            raise InputError(
                f"dinov2 masks tokens, so it needs a plain vision transformer, such as vit_small_patch16_224. "
                f"Use dino with {backbone.name}."
            )
        super().__init__(settings, backbone, samples)
        self.couples_samples = True  # through KoLeo's neighbours
        self.mask_token = nn.Parameter(torch.zeros(backbone.token_width))
        self.register_buffer("patch_centre", torch.zeros(settings.prototypes))
        if settings.separate_heads:
            self.patch_head = DINOHead(backbone.width, settings)
            self.teacher = Teacher(backbone=backbone, head=self.head, patch_head=self.patch_head)
        if settings.gram_weight:
            self.gram_teacher = Teacher(backbone=self.evaluated)

    @classmethod
    def fit(cls, workload: Workload) -> dict[str, Any]:
        fitted = super().fit(workload)
        if not workload.is_short:
            return fitted
        # In a short run, sharp targets and light masks train faster, and more steps are worth more than local views.
        fitted["method"] |= {"teacher_temperature": 0.02, "final_teacher_temperature": 0.02}
        fitted["method"] |= {"separate_heads": True, "mask_ratio": [0.1, 0.3]}
        fitted["views"]["global"] |= workload.crops(1, 0.4, 1)
        fitted["views"]["local"] |= {"count": 0}
        fitted |= {"resolution_ramp": 1} if workload.shrink < 1 else {}  # a ramp would leave it 2 x 2 tokens
        return fitted | ({"optimizer": {"lr": 8e-3}} if workload.optimizer == "muon" else {})

    def encode(self, views: Views) -> Outputs:
        group = views["global"]
        minimum, maximum = self.settings.mask_ratio
        grid = group.inputs.shape[2] // self.backbone.patch_size
        keys = group.keys[::2]
        patches = grid * grid
        slots = max(1, int(maximum * grid * grid))
        selection, fraction = keys.fork("masked view").uniform(2).unbind(1)
        # (N,) the views that are masked
        rows = 2 * torch.arange(len(keys), device=selection.device) + (selection < 0.5)
        # Every sample gets the same number of slots, so that shapes stay fixed. Its masked patches fill the first.
        indices = sample_block_order(keys, grid, maximum)[:, :slots]
        counts = ((minimum + (maximum - minimum) * fraction) * patches).long().clamp_min(1)
        filled = torch.arange(slots, device=rows.device) < counts[:, None]  # (N, slots)
        masked = filled.new_zeros(2 * len(keys), patches).index_put((rows[:, None], indices), filled)

        with torch.no_grad():
            teacher = self.evaluated.tokens(group)  # (N * 2, prefix + patches, width)
        student, pooled = self.backbone.encode_masked(views, masked, self.mask_token)
        chosen = rows[:, None], self.backbone.prefix_token_count + indices
        features = {
            "global_features": pooled[:, :2],
            "teacher": group.by_sample(self.evaluated.pool_tokens(teacher)),
            "student": pooled,
            "teacher_patches": teacher[chosen],  # (N, slots, width)
            "student_patches": student[chosen],
            "filled": filled.to(torch.uint8),
        }
        if self.settings.gram_weight:
            features["gram_errors"] = group.by_sample(self._compute_gram_errors(student, group))
        return self.embed_early(features)

    def _compute_gram_errors(self, student: Tensor, group: ViewBatch) -> Tensor:
        """Gram anchoring (Siméoni et al., 2025): per view, the error of the patches' mutual cosines."""
        with torch.no_grad():
            anchor = cast(Backbone, self.gram_teacher["backbone"]).tokens(group)
        patches = slice(self.backbone.prefix_token_count, None)
        student, anchor = (F.normalize(precise(tokens[:, patches]), dim=2) for tokens in (student, anchor))
        return (project(student, student) - project(anchor, anchor)).square().mean((1, 2))

    def get_schedule(self, progress: Progress) -> dict[str, float | bool]:
        is_anchored = progress.fraction >= self.settings.gram_anchor
        return super().get_schedule(progress) | {"gram_weight": self.settings.gram_weight * is_anchored}

    def _get_patch_heads(self) -> tuple[DINOHead, DINOHead]:
        """The student's and the teacher's."""
        if self.settings.separate_heads:
            return self.patch_head, self.get_teacher_head("patch_head")
        return self.head, self.get_teacher_head("head")

    def embed(self, features: Outputs) -> Outputs:
        embeddings = super().embed(features)
        head, teacher_head = self._get_patch_heads()
        with torch.no_grad():
            embeddings["teacher_patches"] = teacher_head.bottleneck(features["teacher_patches"])
        return embeddings | {"student_patches": head.bottleneck(features["student_patches"])}

    def compute_loss(self, embeddings: Outputs, batch: Batch) -> Tensor:
        terms = {
            "image_loss": super().compute_loss(embeddings, batch),
            "patch_loss": self._compute_patch_loss(embeddings, batch),
            "koleo_loss": koleo(embeddings["global_features"][:, 0]) + koleo(embeddings["global_features"][:, 1]),
        }
        for name, term in terms.items():
            batch.report(name, term)
        weighted = self.settings.patch_weight * terms["patch_loss"] + self.settings.koleo_weight * terms["koleo_loss"]
        if self.settings.gram_weight:
            batch.report("gram_loss", embeddings["gram_errors"].mean())
            weighted = weighted + batch.schedule["gram_weight"] * embeddings["gram_errors"].mean()
        return terms["image_loss"] + weighted

    def _compute_patch_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        """The mean over the global views, masked or not, of the mean over a view's masked patches."""
        settings = self.settings
        head, teacher_head = self._get_patch_heads()
        temperature = batch.schedule["teacher_temperature"]
        students = outputs["student_patches"].flatten(0, 1)  # (N * slots, D)
        filled = outputs["filled"].to(students.dtype)
        weights = (filled / filled.sum(1, keepdim=True) / (2 * len(filled))).flatten()
        filled = filled.flatten()
        with torch.no_grad():
            teachers = outputs["teacher_patches"].flatten(0, 1)
            known = teacher_head.unit_prototypes()
            mean = (teachers * filled[:, None]).sum(0) / filled.sum()
            batch.report("teacher_patch_logits", (known * mean).sum(1))
            if settings.balancing == "centring":
                offsets = -self.patch_centre / temperature
            else:
                offsets = sinkhorn_offsets(teachers, filled, known, temperature, 3, batch.processes)

        def cross_entropy(student: Tensor, teacher: Tensor, weight: Tensor, prototypes: Tensor) -> Tensor:
            targets = (precise(F.linear(teacher, known)) / temperature + offsets).softmax(1)
            logits = precise(F.linear(student, prototypes)) / settings.student_temperature
            return (weight * F.cross_entropy(logits, targets, reduction="none")).sum()

        prototypes = head.unit_prototypes(frozen=batch.schedule["prototypes_frozen"])
        return large_sum(cross_entropy, (students, teachers, weights), prototypes, batch.processes)

    def after_step(self, progress: Progress, reports: dict[str, Tensor]) -> None:
        self.patch_centre.lerp_(reports["teacher_patch_logits"], 1 - self.settings.centre_momentum)
        super().after_step(progress, reports)
        if self.settings.gram_weight and progress.fraction < self.settings.gram_anchor:
            self.gram_teacher.follow(0)
