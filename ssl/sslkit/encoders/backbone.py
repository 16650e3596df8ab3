"""The one adapter between methods and timm's models."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from math import isqrt
from typing import Any, Self

import torch
from timm.models import checkpoint, group_parameters
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from sslkit.encoders.architectures import Architecture, create_model
from sslkit.encoders.drop_path import replace_drop_paths, sample_drop_masks
from sslkit.encoders.joined_crops import has_standard_blocks, install_joined_attention, run_joined_blocks
from sslkit.encoders.vit_initialization import init_as_mae, is_plain_vit
from sslkit.errors import InputError
from sslkit.randomness import Keys
from sslkit.views.view import ViewBatch

_MIN_SIZE = 8
_UNET_LEVEL_COUNT = 4


def to_feature_map(model: Any, unpooled: Tensor) -> Tensor:
    """The result of timm's `forward_features` on square images, as (N, D, rows, columns)."""
    if unpooled.ndim == 4:
        return unpooled.movedim(3, 1) if getattr(model, "output_fmt", None) == "NHWC" else unpooled
    if unpooled.ndim != 3:
        raise InputError(f"A {type(model).__name__} gives no patch features. Set method.patch_weight=0.")
    size = isqrt(unpooled.shape[1] - getattr(model, "num_prefix_tokens", 0))
    return unpooled[:, -size * size :].mT.unflatten(2, (size, size))


class BaseBackbone(nn.Module, ABC):
    """The interface that the trainer, and methods for any modality, use."""

    width: int

    def __init__(self, name: str, model: nn.Module, frozen_batchnorm: bool = False) -> None:
        super().__init__()
        self.name = name
        self.frozen_batchnorm = frozen_batchnorm
        self.model: Any = model

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.train_batchnorm(mode)
        return self

    def train_batchnorm(self, mode: bool) -> None:
        for layer in self.modules():
            if isinstance(layer, _BatchNorm):
                layer.training = mode and not self.frozen_batchnorm

    @property
    def uses_batch_statistics(self) -> bool:
        return not self.frozen_batchnorm and any(isinstance(layer, _BatchNorm) for layer in self.modules())

    def encode_groups(self, groups: dict[str, ViewBatch]) -> Tensor:
        """(N, views, width): one group's views after another's."""
        return torch.cat([self(group) for group in groups.values()], dim=1)

    def get_patch_embedding_parameters(self) -> list[nn.Parameter]:
        if not hasattr(self.model, "patch_embed"):
            raise InputError(f"optimizer.patch_embedding_lr needs a patch embedding, and {self.name} has none.")
        return list(self.model.patch_embed.parameters())

    @abstractmethod
    def get_layer_depths(self) -> dict[Tensor, int]:
        """For each parameter, how many layers follow its own."""


class Backbone(BaseBackbone):
    """Pooled features and maps from any timm model; tokens and masked input from plain vision transformers."""

    def __init__(
        self, architecture: Architecture, image_size: int, channels: int, frozen_batchnorm: bool = False
    ) -> None:
        super().__init__(architecture.name, create_model(architecture, image_size, channels), frozen_batchnorm)
        self.image_size = image_size
        self.channels = channels
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise InputError(f"{self.name} has no trainable parameter. Call requires_grad_(True) on it.")
        self._drop_paths = replace_drop_paths(self.model, architecture.uniform_drop_path)
        if architecture.uniform_drop_path and not self._drop_paths:
            raise InputError("backbone.uniform_drop_path has no effect without backbone.args.drop_path_rate.")
        patch = getattr(getattr(self.model, "patch_embed", None), "patch_size", 1)
        self.patch_size: int = patch if isinstance(patch, int) else patch[0]
        self.width = self.check_image_size(image_size)
        self._recomputes = False
        self._joins_crops = False
        self.has_joined_crops = False

    def join_crops(self) -> None:
        """Make `encode_groups` and `encode_masked` run each linear layer once, on the tokens of all groups."""
        if self._recomputes or not (self.has_tokens and has_standard_blocks(self.model)):
            raise InputError(
                "runtime.join_crops=true needs a plain vision transformer, and no activation checkpointing."
            )
        install_joined_attention(self.model)
        self._joins_crops = True

    def recompute_activations(self) -> None:
        try:
            self.model.set_grad_checkpointing(True)
        except (AssertionError, AttributeError) as error:
            raise InputError(f"{self.name} has no activation checkpointing.") from error
        self._recomputes = True

    @property
    def has_tokens(self) -> bool:
        return is_plain_vit(self.model)

    @property
    def token_width(self) -> int:
        return int(self.model.embed_dim)

    @property
    def prefix_token_count(self) -> int:
        """The class token and any registers, which come before the patch tokens."""
        return int(self.model.num_prefix_tokens)

    @property
    def can_drop_tokens(self) -> bool:
        """Whether `tokens` can take only some patches, which needs positions and no pooling parameters."""
        positions = [getattr(self.model, name, None) for name in ("pos_embed", "rope")]
        has_positions = any(part is not None for part in positions)
        return self.has_tokens and has_positions and not getattr(self.model, "attn_pool", None)

    def pool_tokens(self, tokens: Tensor) -> Tensor:
        """The result of `tokens` to (rows, width) features."""
        return self.model.forward_head(tokens)

    def use_fixed_positions(self) -> None:
        """Initialize as MAE does, with frozen sine and cosine positions."""
        if self.model.pos_embed is not None:
            self.model.pos_embed.requires_grad_(False)
        init_as_mae(self.model)

    def get_layer_depths(self) -> dict[Tensor, int]:
        matcher = self.model.group_matcher(coarse=False) if hasattr(self.model, "group_matcher") else {"all": ".*"}
        layers = group_parameters(self.model, matcher, return_values=True)
        return {parameter: max(layers) - layer for layer in layers for parameter in layers[layer]}

    def round_image_size(self, size: float) -> int:
        """The nearest side length that is a whole number of patches."""
        return max(1, round(max(size, _MIN_SIZE) / self.patch_size)) * self.patch_size

    @torch.no_grad()
    def check_image_size(self, size: int) -> int:
        """Refuse a side length that the model cannot take. Returns the width of its features."""
        was_training = self.training
        like = next(self.parameters())
        try:
            return int(self.eval().model(like.new_zeros(1, self.channels, size, size)).shape[1])
        except (AssertionError, RuntimeError, ValueError) as error:
            raise InputError(f"{self.name} cannot take {size} px views: {error} Try another image size.") from error
        finally:
            self.train(was_training)

    def forward(self, views: ViewBatch) -> Tensor:
        """(N, count, width): all of a group's views in one pass."""
        return views.by_sample(self._run_network(self.model, views))

    def with_map(self, views: ViewBatch) -> tuple[Tensor, Tensor]:
        """(N * count, width), and the (N * count, `get_map_width()`, rows, columns) features that it is pooled from."""
        unpooled = self._run_network(self.model.forward_features, views)
        return self.model.forward_head(unpooled), to_feature_map(self.model, unpooled)

    def extract_unet_maps(self, views: ViewBatch) -> list[Tensor]:
        """(N * count, D, rows, columns) at each of `choose_unet_levels`."""
        if not hasattr(self.model, "forward_intermediates"):
            raise InputError(f"timm gives no inner features of {self.name}, so it cannot segment.")
        options = {"indices": choose_unet_levels(self.model), "norm": True, "intermediates_only": True}
        return list(self._run_network(partial(self.model.forward_intermediates, **options), views))

    @torch.no_grad()
    def get_map_width(self) -> int:
        was_training = self.training
        blank = torch.zeros(1, self.channels, self.image_size, self.image_size)
        width = to_feature_map(self.model, self.eval().model.forward_features(blank)).shape[1]
        self.train(was_training)
        return width

    def tokens(
        self,
        views: ViewBatch,
        visible: Tensor | None = None,
        masked: Tensor | None = None,
        mask_token: Tensor | None = None,
    ) -> Tensor:
        """(N * count, prefix + patches, width). With `visible`, (N * count, K) patch numbers, only those are seen.

        Where the (N * count, patches) `masked` is true, `mask_token` stands in for the patch.
        """
        model = self.model

        def encode(inputs: Tensor) -> Tensor:
            tokens, rotations = self._embed_patches(inputs, visible, masked, mask_token)
            for index, block in enumerate(model.blocks):
                options: Any = {} if rotations is None else {"rope": rotations[index if model.rope_mixed else 0]}
                tokens = checkpoint(block, tokens, **options) if model.grad_checkpointing else block(tokens, **options)
            return model.norm(tokens)

        return self._run_network(encode, views)

    def encode_groups(self, groups: dict[str, ViewBatch]) -> Tensor:
        return self.encode_masked(groups, None, None)[1] if self._joins_crops else super().encode_groups(groups)

    def encode_masked(
        self, groups: dict[str, ViewBatch], masked: Tensor | None, mask_token: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The `tokens` of the first group, which is masked, and the (N, views, width) features of all groups."""
        first, *others = groups.values()
        if self._joins_crops:
            tokens, *other_tokens = self._run_joined([first, *others], masked, mask_token)
            features = [
                group.by_sample(self.pool_tokens(part)) for group, part in zip(others, other_tokens, strict=True)
            ]
        else:
            tokens = self.tokens(first, masked=masked, mask_token=mask_token)
            features = [self(group) for group in others]
        return tokens, torch.cat([first.by_sample(self.pool_tokens(tokens)), *features], dim=1)

    def _embed_patches(
        self, inputs: Tensor, visible: Tensor | None, masked: Tensor | None, mask_token: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The tokens, and any rotary positions as (1 or blocks, 1 or N, 1 or heads, patches, 2 * head width)."""
        model = self.model
        tokens = model.patch_embed(inputs)
        if masked is not None and mask_token is not None:
            tokens = torch.where(masked.view(*tokens.shape[:-1], 1), mask_token.to(tokens.dtype), tokens)
        embedded = model._pos_embed(tokens)
        tokens, rotations = embedded if isinstance(embedded, tuple) else (embedded, None)
        if rotations is not None:
            rotations = rotations[:, None] if model.rope_mixed else rotations[None, None, None]
        if visible is not None:
            prefix, patches = tokens.tensor_split([model.num_prefix_tokens], dim=1)
            tokens = torch.cat([prefix, patches.gather(1, visible[..., None].expand(-1, -1, tokens.shape[2]))], 1)
            if rotations is not None:
                rotations = rotations.take_along_dim(visible[None, :, None, :, None], dim=3)
        return model.norm_pre(tokens), rotations

    def _run_joined(self, groups: list[ViewBatch], masked: Tensor | None, mask_token: Tensor | None) -> list[Tensor]:
        self.has_joined_crops |= len(groups) > 1
        sequences = []
        token_keys = []
        for index, group in enumerate(groups):
            inputs = group.inputs.contiguous(memory_format=torch.channels_last)
            sequences.append(self._embed_patches(inputs, None, None if index else masked, mask_token)[0])
            token_keys.append(group.keys.values.repeat_interleave(sequences[-1].shape[1]))
        if self.training and self._drop_paths:  # all tokens of a view have its key, and so its mask
            sample_drop_masks(self._drop_paths, Keys(torch.cat(token_keys)))
        return run_joined_blocks(self.model, sequences)

    def _run_network(self, network: Callable[[Tensor], Tensor], views: ViewBatch) -> Tensor:
        inputs = views.inputs.contiguous(memory_format=torch.channels_last)
        if not (self.training and self._drop_paths):
            return network(inputs)
        sample_drop_masks(self._drop_paths, views.keys)
        outputs = network(inputs)
        last = outputs[-1] if isinstance(outputs, list) else outputs
        if self._recomputes and last.requires_grad:  # recomputation runs after other groups have replaced the masks
            last.register_hook(lambda _: sample_drop_masks(self._drop_paths, views.keys))
        return outputs


def choose_unet_levels(model: Any) -> list[int]:
    """The last stages of a CNN, or evenly spaced blocks of a transformer, finest first."""
    count = len(model.feature_info)
    stride = max(1, count // _UNET_LEVEL_COUNT) if is_plain_vit(model) else 1
    return list(range(count - 1, -1, -stride))[:_UNET_LEVEL_COUNT][::-1]
