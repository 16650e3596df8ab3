"""Builds timm's architectures and users' own from settings that JSON can hold."""

import re
from typing import Any

import timm
import torch
from pydantic import JsonValue, field_validator
from torch import nn

from sslkit.encoders.custom_networks import create_custom_network
from sslkit.errors import InputError, format_suggestion
from sslkit.settings import Settings
from sslkit.user_code import BACKBONE_GROUP, list_entry_points

# These would make timm read a file or the network, or are set from the data.
_RESERVED_ARGS = frozenset(
    {"cache_dir", "checkpoint_path", "features_only", "in_chans", "num_classes", "img_size", "model_name", "device"}
)


class Architecture(Settings):
    name: str = "resnet50"
    args: dict[str, JsonValue] = {}  # noqa: RUF012  # timm's model_args, or a factory's keyword arguments
    cifar_stem: bool = False  # a ResNet with a 3x3 stride-1 stem and no max-pool
    uniform_drop_path: bool = False  # every block has the last one's rate, where timm ramps it up from 0
    live_residuals: bool = False  # initialize residual gains to 1, where timm uses 0 or nearly 0

    @field_validator("args")
    @classmethod
    def _check_args(cls, args: dict[str, JsonValue]) -> dict[str, JsonValue]:
        refused = [key for key in args if key in _RESERVED_ARGS or key.startswith("pretrained")]
        if refused:
            raise ValueError(f"{refused[0]} cannot be set here")
        return args

    @property
    def is_custom(self) -> bool:
        return is_custom_backbone(self.name)


def is_custom_backbone(name: str) -> bool:
    is_import_path = re.fullmatch(r"[\w.<>]+:[\w.<>#]+", name) is not None
    return is_import_path or (not timm.is_model(name) and name in list_entry_points(BACKBONE_GROUP))


def get_model_family(name: str) -> str:
    """The timm module that defines an architecture (`resnet`, `vision_transformer` and so on), or `custom`."""
    if is_custom_backbone(name):
        return "custom"
    if not timm.is_model(name):
        raise InputError(
            f"Unknown backbone {name!r}: timm has no such model.{format_suggestion(name, timm.list_models())}"
        )
    return str(timm.models.model_entrypoint(name.partition(".")[0]).__module__).rpartition(".")[2]


def build_model_args(architecture: Architecture, size: int, channels: int) -> dict[str, Any]:
    """All that `timm.create_model` needs beside the name."""
    args: dict[str, Any] = {"in_chans": channels}
    if get_model_family(architecture.name) in ("vision_transformer", "deit", "eva"):
        args |= {"img_size": size, "dynamic_img_size": True}
    elif getattr(timm.models.get_pretrained_cfg(architecture.name), "fixed_input_size", False):
        args["img_size"] = size
    return args | architecture.args


def create_model(architecture: Architecture, size: int, channels: int) -> nn.Module:
    """A model without a classifier. It is untrained, unless a user's factory or module brings weights."""
    if architecture.is_custom:
        model = create_custom_network(architecture.name, architecture.args, channels)
    else:
        model = _create_timm_model(architecture, size, channels)
    if architecture.cifar_stem:
        stem = getattr(model, "conv1", None)
        if not isinstance(stem, nn.Conv2d) or get_model_family(architecture.name) != "resnet":
            raise InputError(f"backbone.cifar_stem needs a ResNet with a plain stem, not {architecture.name}.")
        model.conv1 = nn.Conv2d(channels, stem.out_channels, 3, padding=1, bias=False)
        nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
        model.maxpool = nn.Identity()
    if architecture.live_residuals:
        _enable_residual_branches(model)
    return model


def _create_timm_model(architecture: Architecture, size: int, channels: int) -> nn.Module:
    try:
        return timm.create_model(architecture.name, num_classes=0, **build_model_args(architecture, size, channels))
    except (TypeError, ValueError, AssertionError, RuntimeError, KeyError, IndexError, ZeroDivisionError) as error:
        raise InputError(f"timm cannot build {architecture.name} with {architecture.args}: {error}") from error


@torch.no_grad()
def _enable_residual_branches(model: nn.Module) -> None:
    for name, gain in model.named_parameters():
        leaf = name.rpartition(".")[2]
        if (
            not gain.is_meta
            and gain.ndim <= 1
            and leaf.startswith(("weight", "gamma", "skipinit_gain"))
            and gain.abs().max() < 1e-3
        ):
            gain.fill_(1)
