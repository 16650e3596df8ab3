"""I-JEPA (Assran et al., 2023): from a context block, predict a moving-average teacher's tokens of other blocks."""

from typing import Any, ClassVar, Literal, Self, cast

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor

from sslkit.errors import InputError
from sslkit.methods import Backbone, Batch, Method, Outputs, Progress, View, Views, Workload
from sslkit.methods.losses import precise
from sslkit.methods.teacher import Teacher, TeacherSettings
from sslkit.methods.token_decoder import DecoderSettings, TokenDecoder, check_can_mask, gather_tokens
from sslkit.randomness import Keys
from sslkit.views.masks import compute_block_distances
from sslkit.views.view import PositiveFraction, Range

_CONTEXT_BLOCK_AREA = 0.85


class IJEPASettings(DecoderSettings, TeacherSettings):
    """The paper draws block sizes for each batch. Here their patch counts are fixed, so that shapes are too."""

    target_blocks: PositiveInt = 4
    target_share: PositiveFraction = 0.175  # of the patches, in each block
    target_aspect: Range = (0.75, 1.5)
    context_share: PositiveFraction = 0.3  # at most what the targets are sure to leave
    masking: Literal["blocks", "random"] = "blocks"  # random: all patches outside a scattered context are one target
    centre_targets: bool = False  # subtract each image's mean token, as data2vec does
    evaluated: Literal["teacher", "student"] = "teacher"
    decoder_width: PositiveInt = Field(384, multiple_of=4)
    decoder_depth: PositiveInt = 12
    decoder_heads: PositiveInt = 12

    @model_validator(mode="after")
    def _check_blocks_apply(self) -> Self:
        for name in ("target_blocks", "target_share", "target_aspect") if self.masking == "random" else ():
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} needs masking=blocks")
        return self


class IJEPA(Method):
    settings_type = IJEPASettings
    settings: IJEPASettings
    views: ClassVar = {"global": View(scale=(0.3, 1.0), flip=(0.0,))}
    view_counts: ClassVar = {"global": (1, None)}
    couples_samples = False
    is_static = True
    needs_tokens = True
    pools_patches = True

    def __init__(self, settings: IJEPASettings, backbone: Backbone, samples: int) -> None:
        super().__init__(settings, backbone, samples)
        check_can_mask("ijepa", backbone)
        if settings.target_blocks * settings.target_share >= 1:
            raise InputError("method.target_blocks times method.target_share must be under 1, to leave a context.")
        self.predictor = TokenDecoder(settings, backbone, backbone.token_width)
        backbone.use_fixed_positions()
        self.teacher = Teacher(backbone=backbone)

    @classmethod
    def fit(cls, workload: Workload) -> dict[str, Any]:
        if not workload.is_short:
            return {"method": {"teacher_horizon": 0.3}, "optimizer": {"weight_decay": 0.04, "final_weight_decay": 0.4}}
        # In a few thousand steps, the paper's task teaches little more than each image's mean colour.
        task = {"masking": "random", "centre_targets": True, "evaluated": "student"}
        return {
            "method": task | {"decoder_width": 64, "decoder_depth": 1, "decoder_heads": 2},
            "views": {"global": {"scale": [0.6, 1], "flip": 0.5}},
        }

    @property
    def evaluated(self) -> Backbone:
        return self.backbone if self.settings.evaluated == "student" else self._teacher_backbone

    @property
    def _teacher_backbone(self) -> Backbone:
        return cast(Backbone, self.teacher["backbone"])

    def sample_masks(self, keys: Keys, grid: int) -> tuple[Tensor, Tensor]:
        """Patch numbers: (rows, K) of the context, and (rows * blocks, T) of the targets."""
        settings = self.settings
        patches = grid * grid
        if settings.masking == "random":
            order = keys.fork("context").uniform(patches).argsort(dim=1, stable=True)
            context_count = min(patches - 1, max(1, int(settings.context_share * patches)))
            return order[:, :context_count], order[:, context_count:]
        target_count = max(1, int(settings.target_share * patches))
        context_count = min(int(settings.context_share * patches), patches - settings.target_blocks * target_count)
        target_keys = keys.fork("targets").split(settings.target_blocks)
        distances = compute_block_distances(target_keys, grid, settings.target_share, settings.target_aspect)
        targets = distances.argsort(dim=1, stable=True)[:, :target_count]
        distances = compute_block_distances(keys.fork("context"), grid, _CONTEXT_BLOCK_AREA, (1, 1))
        distances = distances.scatter(1, targets.reshape(len(keys), -1), torch.inf)
        return distances.argsort(dim=1, stable=True)[:, : max(1, context_count)], targets

    def encode(self, views: Views) -> Outputs:
        group = views["global"]
        grid = group.inputs.shape[2] // self.backbone.patch_size
        context, targets = self.sample_masks(group.keys, grid)
        blocks = len(targets) // len(context)
        with torch.no_grad():
            tokens = precise(self._teacher_backbone.tokens(group)[:, self.backbone.prefix_token_count :])
            if self.settings.centre_targets:
                tokens = tokens - tokens.mean(1, keepdim=True)
            expected = F.layer_norm(gather_tokens(tokens, targets.reshape(len(context), -1)), tokens.shape[2:])
        encoded = self.backbone.tokens(group, context).repeat_interleave(blocks, dim=0)  # each block is predicted alone
        predicted = self.predictor(encoded, context.repeat_interleave(blocks, dim=0), targets, grid)
        errors = F.smooth_l1_loss(precise(predicted).reshape(expected.shape), expected, reduction="none")
        return {"errors": group.by_sample(errors.mean((1, 2)))}

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        return outputs["errors"].mean()

    def after_step(self, progress: Progress, reports: dict[str, Tensor]) -> None:
        self.teacher.follow(self.settings.compute_momentum(progress))
