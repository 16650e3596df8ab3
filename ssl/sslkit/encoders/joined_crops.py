"""Runs a vision transformer's blocks once on the tokens of several crop sizes. Only attention runs per size."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention
from timm.models.vision_transformer import Block
from torch import Tensor, nn

Shapes = tuple[tuple[int, int], ...]  # the row count and the token count of each crop size


class JoinedAttention(Attention):
    """Also takes flat (tokens, width) input, with its `Shapes` as `attn_mask`, which timm's block passes through."""

    def forward(self, x: Tensor, attn_mask: Any = None, *arguments: Any, **options: Any) -> Tensor:
        if not isinstance(attn_mask, tuple):
            return super().forward(x, attn_mask, *arguments, **options)
        outputs = [self._attend(qkv).flatten(0, 1) for qkv in split_tokens(self.qkv(x), attn_mask)]
        return self.proj_drop(self.proj(self.norm(torch.cat(outputs))))

    def _attend(self, qkv: Tensor) -> Tensor:
        queries, keys, values = qkv.unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        queries = self.q_norm(queries)
        keys = self.k_norm(keys)
        if self.fused_attn:
            dropout = self.attn_drop.p if self.training else 0.0
            attended = F.scaled_dot_product_attention(queries, keys, values, dropout_p=dropout)
        else:
            weights = (queries * self.scale @ keys.mT).softmax(-1)
            attended = self.attn_drop(weights) @ values
        return attended.transpose(1, 2).flatten(2)


def split_tokens(tokens: Tensor, shapes: Shapes) -> list[Tensor]:
    """Flat (tokens, width) values to a (rows, tokens, width) tensor per crop size."""
    parts = tokens.split([row_count * token_count for row_count, token_count in shapes])
    return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]


def has_standard_blocks(vit: Any) -> bool:
    """Whether `JoinedAttention` computes all that the blocks' attention does, and no patches are dropped."""
    return isinstance(vit.patch_drop, nn.Identity) and all(
        type(block) is Block and type(block.attn) is Attention and getattr(block.attn, "gate", None) is None
        for block in vit.blocks
    )


def install_joined_attention(vit: Any) -> None:
    """Changes the class in place, which keeps the parameters and their checkpoint keys."""
    for block in vit.blocks:
        block.attn.__class__ = JoinedAttention


def run_joined_blocks(vit: Any, sequences: list[Tensor]) -> list[Tensor]:
    """Apply the blocks and the final norm to each (rows, tokens, width) sequence."""
    shapes = tuple((sequence.shape[0], sequence.shape[1]) for sequence in sequences)
    tokens = torch.cat([sequence.flatten(0, 1) for sequence in sequences])
    for block in vit.blocks:
        tokens = block(tokens, attn_mask=shapes)
    return split_tokens(vit.norm(tokens), shapes)
