"""Builds a user's own network, with the parts of timm's interface that sslkit calls."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from sslkit.errors import InputError
from sslkit.user_code import BACKBONE_GROUP, resolve_code


class CustomNetwork(nn.Module):
    """Wraps a module that gives (N, D) features or an (N, D, rows, columns) map, which is averaged."""

    feature_info = (None,)  # one stage

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keeps weights contiguous: `view`, which users' code often calls, fails on channels-last activations."""
        return super()._apply(lambda tensor: fn(tensor).contiguous(), recurse)

    def forward_features(self, inputs: Tensor) -> Tensor:
        outputs = self.network(inputs.clone(memory_format=torch.contiguous_format))  # it may also work in place
        if not isinstance(outputs, Tensor) or outputs.ndim not in (2, 4):
            found = f"shape {list(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
            raise InputError(
                f"{type(self.network).__name__} must return a tensor of shape (N, D) or (N, D, rows, columns), "
                f"and returns {found}."
            )
        return outputs

    def forward_head(self, features: Tensor) -> Tensor:
        return features.mean((2, 3)) if features.ndim == 4 else features

    def forward_intermediates(self, inputs: Tensor, **options: Any) -> list[Tensor]:
        features = self.forward_features(inputs)
        return [features if features.ndim == 4 else features[..., None, None]]

    def forward(self, inputs: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(inputs))


def create_custom_network(name: str, args: dict[str, Any], channels: int) -> nn.Module:
    """Call the factory `name`, or copy the module that was passed under that name."""
    factory = resolve_code(name, BACKBONE_GROUP, "--backbone")
    if isinstance(factory, nn.Module) and args:
        raise InputError(f"backbone.args are for a factory, and {name} is a module already.")
    try:
        network: Any = deepcopy(factory) if isinstance(factory, nn.Module) else factory(in_chans=channels, **args)
    except TypeError as error:
        raise InputError(f"Cannot call {name} with in_chans={channels} and backbone.args {args}: {error}") from error
    if not isinstance(network, nn.Module):
        raise InputError(f"{name} must return a torch.nn.Module, not {type(network).__name__}.")
    if hasattr(network, "pretrained_cfg") and hasattr(network, "reset_classifier"):  # one of timm's
        cast(Any, network).reset_classifier(0)
    else:
        network = CustomNetwork(network)
    return network.to("cpu", torch.float32).train()


@torch.no_grad()
def reset_weights(network: nn.Module) -> None:
    """Discard any trained weights that a user's network came with."""
    for module in reversed(list(network.modules())):  # children first, since a parent may initialize them its own way
        reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.ndim > 1:
                nn.init.trunc_normal_(parameter, std=0.02)
            else:
                parameter.fill_("bias" not in name)
        if reset:
            reset()
