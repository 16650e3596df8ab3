"""The starting weights that MAE gives a vision transformer. Untrained, they give better features than timm's."""

from typing import Any

import torch
from timm.layers import build_sincos2d_pos_embed
from timm.models.eva import Eva
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn


def is_plain_vit(model: nn.Module) -> bool:
    """Whether it is a stack of blocks with global attention. `Eva` adds rotary positions, as in DINOv3."""
    return type(model) in (VisionTransformer, Eva)


def build_sincos_positions(grid: int, width: int, prefix: int) -> Tensor:
    """(1, prefix + grid * grid, width): sines and cosines of the column, then of the row. Zero for prefix tokens."""
    table = build_sincos2d_pos_embed([grid, grid], width - width % 4, interleave_sin_cos=True)
    table = table.unflatten(0, (grid, grid)).transpose(0, 1).flatten(0, 1)  # timm puts the row first
    return nn.functional.pad(table, (0, width % 4, prefix, 0))[None]


def init_linears_xavier(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


@torch.no_grad()
def init_as_mae(vit: Any) -> None:
    """Sine and cosine positions, and Xavier weights, with the patch projection as one more linear layer."""
    if vit.pos_embed is not None:
        grid = vit.patch_embed.grid_size[0]
        vit.pos_embed.copy_(build_sincos_positions(grid, vit.embed_dim, vit.pos_embed.shape[1] - grid * grid))
    projection = vit.patch_embed.proj
    if isinstance(projection, nn.Conv2d):
        nn.init.xavier_uniform_(projection.weight.view(len(projection.weight), -1))
    init_linears_xavier(vit)
