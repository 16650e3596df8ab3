"""A small transformer that predicts something of hidden patches from the encoded visible ones."""

from functools import partial
from typing import Any, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from timm.layers import resample_abs_pos_embed
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from sslkit.encoders.backbone import Backbone
from sslkit.encoders.vit_initialization import build_sincos_positions
from sslkit.errors import InputError
from sslkit.settings import Settings


class DecoderSettings(Settings):
    decoder_width: PositiveInt = Field(512, multiple_of=4)
    decoder_depth: PositiveInt = 8
    decoder_heads: PositiveInt = 16

    @model_validator(mode="after")
    def _check_head_count(self) -> Self:
        if self.decoder_width % self.decoder_heads:
            raise ValueError("decoder_width must be a multiple of decoder_heads")
        return self


def check_can_mask(method_name: str, backbone: Backbone) -> None:
    if not backbone.can_drop_tokens:
        raise InputError(
            f"{method_name} needs a plain vision transformer, such as vit_small_patch16_224. Its encoder sees only the "
            f"visible patches, and {backbone.name} cannot leave patches out: convolutions and windows need the "
            f"whole grid. Use simclr, swav or dino with that backbone."
        )
    if backbone.image_size < 2 * backbone.patch_size:
        raise InputError(
            f"{method_name} has nothing to mask: a {backbone.image_size} px image is one {backbone.name} patch."
        )


def gather_tokens(tokens: Tensor, indices: Tensor) -> Tensor:
    """(N, patches, D) and (N, K) to (N, K, D)."""
    return tokens.gather(1, indices[..., None].expand(-1, -1, tokens.shape[2]))


class TokenDecoder(nn.Module):
    positions: Tensor

    def __init__(self, settings: DecoderSettings, backbone: Backbone, output_width: int) -> None:
        super().__init__()
        width = settings.decoder_width
        norm: Any = partial(nn.LayerNorm, eps=1e-6)
        self.prefix = backbone.prefix_token_count
        self.embed = nn.Linear(backbone.token_width, width)
        self.mask_token = nn.Parameter(0.02 * torch.randn(width))
        self.blocks = nn.Sequential(
            *(
                Block(width, settings.decoder_heads, qkv_bias=True, norm_layer=norm)
                for _ in range(settings.decoder_depth)
            )
        )
        self.norm = norm(width)
        self.predict = nn.Linear(width, output_width)
        self.register_buffer(
            "positions", build_sincos_positions(backbone.image_size // backbone.patch_size, width, 0)[0]
        )

    def forward(self, tokens: Tensor, visible: Tensor, masked: Tensor, grid: int) -> Tensor:
        """(N, masked, output_width), on a grid x grid view. Attention ignores order, so tokens need no unshuffling."""
        prefix, seen = self.embed(tokens).tensor_split([self.prefix], dim=1)
        positions = resample_abs_pos_embed(self.positions[None], [grid, grid], num_prefix_tokens=0)[0]
        sequence = torch.cat([prefix, seen + positions[visible], self.mask_token + positions[masked]], dim=1)
        return self.predict(self.norm(self.blocks(sequence)[:, -masked.shape[1] :]))
