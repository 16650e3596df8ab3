"""Masked autoencoder (He et al., 2022): encode a few of an image's patches, and reconstruct the rest."""

from math import isqrt
from typing import Any, ClassVar

from pydantic import Field
from torch import Tensor

from sslkit.encoders.vit_initialization import init_linears_xavier
from sslkit.methods import Backbone, Batch, Method, Outputs, View, ViewBatch, Views, Workload
from sslkit.methods.losses import precise
from sslkit.methods.token_decoder import DecoderSettings, TokenDecoder, check_can_mask, gather_tokens


class MAESettings(DecoderSettings):
    mask_ratio: float = Field(0.75, gt=0, lt=1)
    normalise_targets: bool = True


def patchify(images: Tensor, size: int) -> Tensor:
    """(N, C, H, W) to (N, patches, size * size * C)."""
    cells = images.unflatten(2, (-1, size)).unflatten(4, (-1, size))  # (N, C, rows, size, columns, size)
    return cells.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)


def unpatchify(patches: Tensor, size: int) -> Tensor:
    cells = patches.unflatten(1, (isqrt(patches.shape[1]), -1)).unflatten(3, (size, size, -1))
    return cells.permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)


class MAE(Method):
    settings_type = MAESettings
    settings: MAESettings
    views: ClassVar = {"global": View(scale=(0.2, 1.0))}
    view_counts: ClassVar = {"global": (1, None)}
    couples_samples = False
    is_static = True
    needs_tokens = True

    def __init__(self, settings: MAESettings, backbone: Backbone, samples: int) -> None:
        super().__init__(settings, backbone, samples)
        check_can_mask("mae", backbone)
        self.decoder = TokenDecoder(settings, backbone, backbone.patch_size**2 * backbone.channels)

        backbone.use_fixed_positions()
        init_linears_xavier(self.decoder)

    @classmethod
    def fit(cls, workload: Workload) -> dict[str, Any]:
        betas = {"betas": [0.9, 0.95]} if workload.optimizer in ("adamw", "muon") else {}
        if not workload.is_short:
            return {"optimizer": {"lr": 1.5e-4, "lr_scaling": "linear", "warmup": 0.05} | betas}
        return {
            "method": {"decoder_width": 64, "decoder_depth": 1, "decoder_heads": 2, "mask_ratio": 0.6},
            "views": {"global": {"scale": [0.8, 1]}},
            "optimizer": betas,
        }

    def encode(self, views: Views) -> Outputs:
        group = views["global"]
        return {"errors": group.by_sample(self.compute_errors(group, self._shuffle_patches(group)))}

    def _shuffle_patches(self, group: ViewBatch) -> Tensor:
        patches = (group.inputs.shape[2] // self.backbone.patch_size) ** 2
        return group.keys.fork("mask").uniform(patches).argsort(dim=1, stable=True)

    def _reconstruct(self, group: ViewBatch, shuffled: Tensor) -> tuple[Tensor, Tensor]:
        """The (N, masked, pixels) prediction and its patches' numbers. The first in `shuffled` are the visible ones."""
        patches = shuffled.shape[1]
        seen = min(max(1, int(patches * (1 - self.settings.mask_ratio))), patches - 1)
        visible, masked = shuffled.tensor_split([seen], dim=1)
        return precise(self.decoder(self.backbone.tokens(group, visible), visible, masked, isqrt(patches))), masked

    def _compute_patch_statistics(self, patches: Tensor) -> tuple[Tensor | float, Tensor | float]:
        """The mean and the standard deviation that normalise each target patch."""
        if not self.settings.normalise_targets:
            return 0, 1
        mean = patches.mean(2, keepdim=True)
        return mean, ((patches - mean).square().sum(2, keepdim=True) / (patches.shape[2] - 1) + 1e-6).sqrt()

    def compute_errors(self, group: ViewBatch, shuffled: Tensor) -> Tensor:
        """Each view's mean squared error."""
        predicted, masked = self._reconstruct(group, shuffled)
        targets = gather_tokens(patchify(group.inputs, self.backbone.patch_size), masked)
        mean, deviation = self._compute_patch_statistics(targets)
        return (predicted - (targets - mean) / deviation).square().mean((1, 2))

    def illustrate(self, views: Views) -> dict[str, Tensor]:
        group = views["global"]
        size = self.backbone.patch_size
        predicted, masked = self._reconstruct(group, self._shuffle_patches(group))
        patches = patchify(group.inputs, size)
        mean, deviation = self._compute_patch_statistics(gather_tokens(patches, masked))
        title_suffix = ", with each patch's true mean and contrast" * self.settings.normalise_targets
        indices = masked[..., None].expand_as(predicted)
        return {
            "view": group.inputs,
            "masked": unpatchify(patches.scatter(1, indices, 0), size),
            f"reconstruction{title_suffix}": unpatchify(
                patches.scatter(1, indices, predicted * deviation + mean), size
            ),
        }

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        return outputs["errors"].mean()
