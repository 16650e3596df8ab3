"""Which of a frozen backbone's activations become its features."""

from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from sslkit.encoders.encoder import Encoder
from sslkit.encoders.vit_initialization import is_plain_vit
from sslkit.errors import InputError
from sslkit.settings import Settings


class Readout(Settings):
    features: Literal["pooled", "class", "patches", "class+patches"] = "pooled"  # pooled: the model's own output
    blocks: PositiveInt = 1  # the number of final blocks or stages that are concatenated

    def check_is_pooled(self) -> None:
        if (self.features, self.blocks) != ("pooled", 1):
            raise InputError("--features and --blocks are for encoders of images.")

    def check(self, encoder: Encoder) -> None:
        if (self.features, self.blocks) == ("pooled", 1):
            return
        if "class" in self.features and not _has_class_token(encoder.model):
            raise InputError(f"{encoder.spec.architecture.name} has no class token. Use --features patches.")
        maximum = count_blocks(encoder)
        if self.blocks > maximum:
            raise InputError(f"--blocks is at most {maximum} for {encoder.spec.architecture.name}, not {self.blocks}.")

    def read(self, encoder: Encoder, inputs: Tensor) -> Tensor:
        """With `class+patches`, the class token of each block and the patch mean of the last, as DINOv2 joins them."""
        model: Any = encoder.model
        if (self.features, self.blocks) == ("pooled", 1):
            return encoder(inputs)
        pools_class = self.features == "pooled" and _has_class_token(model) and model.global_pool == "token"
        if not (pools_class or "class" in self.features):
            return torch.cat(
                [feature_map.mean((2, 3)) for feature_map in extract_feature_maps(encoder, inputs, self.blocks)], dim=1
            )
        blocks = model.forward_intermediates(
            inputs, self.blocks, return_prefix_tokens=True, norm=True, output_fmt="NLC", intermediates_only=True
        )
        patch_mean = [blocks[-1][0].mean(1)] if self.features == "class+patches" else []
        return torch.cat([*(prefix[:, 0] for _, prefix in blocks), *patch_mean], dim=1)


def _has_class_token(model: Any) -> bool:
    return is_plain_vit(model) and model.cls_token is not None


def count_blocks(encoder: Encoder) -> int:
    """How many blocks or stages `extract_feature_maps` can choose from."""
    model: Any = encoder.model
    if not hasattr(model, "forward_intermediates"):
        raise InputError(f"timm gives no inner features of {encoder.spec.architecture.name}, only its pooled ones.")
    return len(model.feature_info)


def extract_feature_maps(encoder: Encoder, inputs: Tensor, selection: int | list[int]) -> list[Tensor]:
    """(N, D, rows, columns) from the last `selection` blocks or stages, or from those listed, after any final norm."""
    model: Any = encoder.model
    return list(model.forward_intermediates(inputs, indices=selection, norm=True, intermediates_only=True))
