"""Encoders from outside sslkit: timm's published weights and directories, checkpoint files, and Python modules."""

import json
from math import isqrt
from pathlib import Path
from typing import Any

import timm
import torch
from pydantic import ValidationError
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from sslkit.console import logger
from sslkit.encoders.architectures import Architecture, create_model, get_model_family
from sslkit.encoders.custom_networks import CustomNetwork
from sslkit.encoders.encoder import Encoder, EncoderSpec, Preprocessing
from sslkit.encoders.hub import describe_download_error
from sslkit.encoders.weight_files import read_weight_file
from sslkit.encoders.weight_layouts import StoredNetwork, Weights, convert_network, find_network
from sslkit.errors import InputError

# How DINO, DINOv2, MAE, SwAV, MoCo, lightly and solo-learn evaluate on ImageNet.
_IMAGENET = Preprocessing(size=224, crop_pct=0.875, mean=IMAGENET_DEFAULT_MEAN, std=IMAGENET_DEFAULT_STD)
_CIFAR_SIZE = 32
_TIMM_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_SET_BY_SSLKIT = ("in_chans", "img_size", "num_classes")


def read_published_timm_model(name: str) -> Encoder:
    if get_model_family(name) == "custom":
        raise InputError(f"timm:{name} is not the name of a timm model.")
    try:
        model = timm.create_model(name, pretrained=True, num_classes=0)
    except Exception as error:  # timm and the hub client raise many kinds
        raise InputError(f"Cannot get the weights of timm:{name}: {describe_download_error(error)}") from error
    preprocessing = _convert_timm_config(timm.data.resolve_model_data_config(model), f"timm:{name}")
    spec = EncoderSpec(architecture=Architecture(name=name), preprocessing=preprocessing)
    return Encoder(spec, model).requires_grad_(False).eval()


def _convert_timm_config(config: dict[str, Any], name: str) -> Preprocessing:
    settings = timm.data.resolve_data_config(pretrained_cfg=config)
    _, height, width = settings.pop("input_size")
    if height != width:
        raise InputError(f"{name} takes {height} x {width} images, and only square inputs are supported.")
    return Preprocessing(size=height, **settings)


def read_timm_directory(directory: Path) -> Encoder:
    """What `timm.models.save_for_hf` writes, and what timm's repositories on the hub hold."""
    path = next((directory / name for name in _TIMM_WEIGHT_FILES if (directory / name).is_file()), None)
    if not path:
        raise InputError(f"{directory} has no {' or '.join(_TIMM_WEIGHT_FILES)}.")
    try:
        config = json.loads((directory / "config.json").read_bytes())
        args = {name: value for name, value in config.get("model_args", {}).items() if name not in _SET_BY_SSLKIT}
        architecture = Architecture(name=config["architecture"], args=args)
        preprocessing = _convert_timm_config(config.get("pretrained_cfg", config), str(directory))
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(f"{directory / 'config.json'} is not a timm model's: {error!r}") from error
    pooling = config.get("global_pool")
    if pooling and pooling != getattr(_create_template(architecture, preprocessing), "global_pool", pooling):
        architecture = architecture.model_copy(update={"args": {"global_pool": pooling} | args})
    return _load_network(path, read_weight_file(path), architecture, preprocessing, None)[0]


def read_checkpoint_file(
    path: Path, architecture: Architecture, selection: str | None, overrides: dict[str, Any]
) -> Encoder:
    """`selection` chooses among the file's networks. `overrides` may hold `mean`, `std` and, as a default, `size`."""
    tensors = read_weight_file(path)
    preprocessing, origin = _choose_preprocessing(architecture)
    preprocessing = _apply_overrides(preprocessing, overrides)
    template = _create_template(architecture, preprocessing)
    network = find_network(tensors, template, selection, _format_title(path, architecture))
    if "mean" not in overrides:
        _check_normalisation_is_known(path, architecture, tensors, network)
    positions = network.tensors.get("pos_embed")
    stem = network.tensors.get("conv1.weight")
    if positions is not None and positions.ndim == 3 and hasattr(template, "patch_embed"):
        size = isqrt(positions.shape[1]) * template.patch_embed.patch_size[0]  # rounds the prefix tokens away
        preprocessing = preprocessing.model_copy(update={"size": size})
    elif stem is not None and stem.shape[2:] == (3, 3) and get_model_family(architecture.name) == "resnet":
        architecture = architecture.model_copy(update={"cifar_stem": True})
        preprocessing = preprocessing.model_copy(update={"size": _CIFAR_SIZE, "crop_pct": 1.0})
        origin += ", for a CIFAR stem"
    encoder, prefix = _load_network(path, tensors, architecture, preprocessing, selection)
    location = f"the weights under {prefix.rstrip('.')!r}" if prefix else "its weights"
    logger.info(
        f"{path}: took {location} as {architecture.name}. {_describe_preprocessing(preprocessing, origin, overrides)}"
    )
    return encoder


def wrap_module(architecture: Architecture, overrides: dict[str, Any]) -> Encoder:
    """An encoder from a copy of the module that was registered as `architecture.name`."""
    model = create_model(architecture, 0, 0)
    config = getattr(model, "pretrained_cfg", None)
    preprocessing = _convert_timm_config(config, architecture.name) if config else _IMAGENET
    preprocessing = _apply_overrides(preprocessing, overrides)
    encoder = Encoder(EncoderSpec(architecture=architecture, preprocessing=preprocessing), model)
    encoder.requires_grad_(False).eval()
    try:
        width = encoder(torch.zeros(2, preprocessing.channels, preprocessing.size, preprocessing.size)).shape[1]
    except (AssertionError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{architecture.name} cannot take {preprocessing.size} px images with {preprocessing.channels} channels: "
            f"{error} Give sslkit.load_encoder(module, image_size=..., mean=..., std=...)."
        ) from error
    description = _describe_preprocessing(preprocessing, "timm's for this model" if config else "ImageNet's", overrides)
    logger.info(f"{architecture.name} gives {width} features. {description}")
    return encoder


def _choose_preprocessing(architecture: Architecture) -> tuple[Preprocessing, str]:
    """That of the tag in the name, or else ImageNet's."""
    name = architecture.name
    if get_model_family(name) == "custom":
        return _IMAGENET, "ImageNet's"
    try:
        config: Any = timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:  # an unknown tag
        raise InputError(f"Unknown backbone {name!r}: {error}") from error
    if not config:
        return _IMAGENET, "ImageNet's"
    default = _convert_timm_config(config.to_dict(), name)
    if "." in name:
        return default, f"timm's for {name}"
    return _IMAGENET.model_copy(update={"size": default.size} if config.fixed_input_size else {}), "ImageNet's"


def _check_normalisation_is_known(
    path: Path, architecture: Architecture, tensors: Weights, network: StoredNetwork
) -> None:
    """A bare state dict or a classifier may come from timm, whose default is not always ImageNet's."""
    name = architecture.name
    if architecture.is_custom or "." in name:
        return
    has_timm_names = all(network.prefix + key in tensors for key in network.tensors)
    has_classifier = {"head.weight", "head.fc.weight", "fc.weight", "classifier.weight"} & network.tensors.keys()
    default_mean = tuple(timm.models.get_pretrained_cfg_value(name, "mean") or _IMAGENET.mean)
    if has_timm_names and (has_classifier or not network.prefix) and default_mean != _IMAGENET.mean:
        configs = timm.models.get_arch_pretrained_cfgs(name)
        examples = {tuple(config.mean): tagged for tagged, config in reversed(configs.items())}
        choices = "; ".join(f"{tagged} has mean {list(mean)}" for mean, tagged in examples.items())
        raise InputError(
            f"{path} does not record how its images were normalised, and {name} models differ in that. Add "
            f"@mean=R,G,B@std=R,G,B to the file's name, or give --backbone a tag: {choices}."
        )


def _apply_overrides(preprocessing: Preprocessing, overrides: dict[str, Any]) -> Preprocessing:
    try:
        return Preprocessing(**dict(preprocessing) | overrides)
    except ValidationError as error:
        raise InputError(f"Bad preprocessing {overrides}: {error.errors()[0]['msg']}.") from error


def _describe_preprocessing(preprocessing: Preprocessing, origin: str, overrides: dict[str, Any]) -> str:
    return (
        f"Preprocessing ({origin}{', as changed' * bool(overrides)}): {preprocessing.size} px, crop "
        f"{preprocessing.crop_pct:g}, mean {list(preprocessing.mean)}, std {list(preprocessing.std)}."
    )


def _create_template(architecture: Architecture, preprocessing: Preprocessing) -> Any:
    """The network whose names and shapes a checkpoint is compared with."""
    model: nn.Module = Encoder.create(EncoderSpec(architecture=architecture, preprocessing=preprocessing)).model
    return model.network if isinstance(model, CustomNetwork) else model


def _format_title(path: Path, architecture: Architecture) -> str:
    return f"{path} does not fit the backbone {architecture.name}"


def _load_network(
    path: Path, tensors: Weights, architecture: Architecture, preprocessing: Preprocessing, selection: str | None
) -> tuple[Encoder, str]:
    """The encoder, and the prefix of its tensors."""
    encoder = Encoder.create(EncoderSpec(architecture=architecture, preprocessing=preprocessing))
    model = encoder.model.network if isinstance(encoder.model, CustomNetwork) else encoder.model
    title = _format_title(path, architecture)
    network = find_network(tensors, model, selection, title)
    model.load_state_dict(convert_network(network, model, title))
    return encoder, network.prefix
