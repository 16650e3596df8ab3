"""Models in the transformers library's format, rebuilt as the timm models that give the same features."""

import json
import re
from math import isqrt
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import ValidationError
from safetensors import SafetensorError
from torch import Tensor

from sslkit.encoders.architectures import Architecture
from sslkit.encoders.encoder import Encoder, EncoderSpec, Preprocessing
from sslkit.encoders.hub import get_model_file, read_model_weights
from sslkit.errors import InputError

MODEL_TYPES = ("convnext", "dinov2", "dinov2_with_registers", "dinov3_vit", "resnet", "vit", "vit_mae")
Config = dict[str, Any]
Weights = dict[str, Tensor]
_HEADS = re.compile(r"(classifier|decoder|pooler)\.|embeddings\.mask_token")
FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_VIT_NAMES = {
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.register_tokens": "reg_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^encoder\.layer\.": "blocks.",
    r"^layernorm\.": "norm.",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.attention\.": "attn.",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense|mlp\.weights_in": "mlp.fc1",
    r"output\.dense|mlp\.weights_out": "mlp.fc2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}
_RESNET_NAMES: dict[str, Any] = {
    r"^embedder\.embedder\.convolution": "conv1",
    r"^embedder\.embedder\.normalization": "bn1",
    r"^encoder\.stages\.(\d)\.layers": lambda found: f"layer{int(found[1]) + 1}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
    r"layer\.(\d)\.convolution": lambda found: f"conv{int(found[1]) + 1}",
    r"layer\.(\d)\.normalization": lambda found: f"bn{int(found[1]) + 1}",
}
_DINOV3_NAMES = {
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.register_tokens": "reg_token",
    r"^embeddings\.patch_embeddings": "patch_embed.proj",
    r"^(model\.)?layer\.": "blocks.",
    r"attention\.([qv])_proj\.bias": r"attn.\1_bias",
    r"attention\.q_proj": "attn.query",
    r"attention\.k_proj": "attn.key",
    r"attention\.v_proj": "attn.value",
    r"attention\.o_proj": "attn.proj",
    r"layer_scale(\d)\.lambda1": r"gamma_\1",
    r"mlp\.gate_proj": "mlp.fc1_g",
    r"mlp\.down_proj": "mlp.fc2",
}
_CONVNEXT_NAMES = {
    r"^embeddings\.patch_embeddings": "stem.0",
    r"^embeddings\.layernorm": "stem.1",
    r"^layernorm": "head.norm",
    r"^encoder\.": "",
    r"downsampling_layer": "downsample",
    r"\.layers\.": ".blocks.",
    r"dwconv": "conv_dw",
    r"layernorm": "norm",
    r"pwconv": "mlp.fc",
    r"layer_scale_parameter": "gamma",
}
_NAMES: dict[str, dict[str, Any]] = {"convnext": _CONVNEXT_NAMES, "dinov3_vit": _DINOV3_NAMES, "resnet": _RESNET_NAMES}


def read_transformers_model(repository: str, size: int | None) -> Encoder:
    """From the hub or a directory. Only JSON and safetensors are read, so none of its code runs."""
    try:
        config = json.loads(get_model_file(repository, "config.json").read_bytes())
        kind = config.get("model_type")
        if kind not in MODEL_TYPES:
            raise InputError(f"hf:{repository} is a {kind} model. The supported ones are {', '.join(MODEL_TYPES)}.")
        preprocessing = _read_preprocessing(
            json.loads(get_model_file(repository, "preprocessor_config.json").read_bytes()), kind
        )
        preprocessing = preprocessing.model_copy(update={"size": size or preprocessing.size})
        converters = {
            "convnext": _convert_convnext_config,
            "dinov3_vit": _convert_dinov3_config,
            "resnet": _convert_resnet_config,
        }
        architecture = converters.get(kind, _convert_vit_config)(config)
        weights = to_timm_weights(read_model_weights(repository), config, preprocessing.size)
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError, ValidationError, SafetensorError) as error:
        raise InputError(f"hf:{repository} is damaged, or is not in the transformers format: {error!r}") from error
    return Encoder.create(EncoderSpec(architecture=architecture, preprocessing=preprocessing), weights)


def _require_config_values(config: Config, **required: Any) -> None:
    for name, value in required.items():
        if config.get(name, value) != value:
            raise InputError(f"hf: models need {name} = {value}, and this one has {config[name]}.")


def _read_preprocessing(config: Config, kind: str) -> Preprocessing:
    _require_config_values(config, do_resize=True, do_rescale=True, do_normalize=True, rescale_factor=1 / 255)

    def parse_size(size: Any) -> int:
        if isinstance(size, dict) and size.get("height") != size.get("width"):
            raise InputError(f"This model takes {size['height']} x {size['width']} images. Only squares are supported.")
        return size if isinstance(size, int) else int(size.get("shortest_edge") or size["height"])

    size = resized = parse_size(config["size"])
    keeps_aspect = "shortest_edge" in config["size"] if isinstance(config["size"], dict) else "vit" not in kind
    if config.get("do_center_crop"):
        size = parse_size(config["crop_size"])
    elif "crop_pct" in config and (keeps_aspect := size < 384):  # ConvNeXt's processor, which ResNets use
        resized = int(size / config["crop_pct"])
    interpolation = FILTERS[config.get("resample", 2)]
    return Preprocessing(
        size=size,
        crop_pct=size / resized,
        crop_mode="squash" if not keeps_aspect else "transformers" if interpolation == "bicubic" else "center",
        interpolation=interpolation,
        mean=config["image_mean"],
        std=config["image_std"],
    )


def _convert_vit_config(config: Config) -> Architecture:
    _require_config_values(config, hidden_act="gelu", qkv_bias=True)
    width = config["hidden_size"]
    args = {"patch_size": config["patch_size"], "embed_dim": width, "depth": config["num_hidden_layers"]}
    args["num_heads"] = config["num_attention_heads"]
    if config["model_type"] in ("vit", "vit_mae"):
        return Architecture(name="vit_base_patch16_224", args=args | {"mlp_ratio": config["intermediate_size"] / width})
    size = "giant" if config.get("use_swiglu_ffn") else {384: "small", 1024: "large"}.get(width, "base")
    if size != "giant":
        args["mlp_ratio"] = config["mlp_ratio"]
    registers = config.get("num_register_tokens")
    if registers:
        args["reg_tokens"] = registers
    return Architecture(name=f"vit_{size}_patch14{'_reg4' if registers else ''}_dinov2", args=args)


def _convert_dinov3_config(config: Config) -> Architecture:
    is_gated = config.get("use_gated_mlp", False)
    has_bias = config.get("query_bias", True)
    _require_config_values(config, hidden_act="silu" if is_gated else "gelu", layer_norm_eps=1e-5)
    _require_config_values(config, key_bias=False, value_bias=has_bias, proj_bias=True, mlp_bias=True)
    width = config["hidden_size"]
    args = {
        "patch_size": config["patch_size"],
        "embed_dim": width,
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "mlp_ratio": config["intermediate_size"] / width,
        "qkv_bias": has_bias,
        "num_reg_tokens": config.get("num_register_tokens", 0),
        "rope_temperature": config.get("rope_theta", 100.0),
        "global_pool": "token",  # transformers pools the class token, and timm by default the patches
    }
    size = "small_plus" if is_gated else {384: "small", 1024: "large"}.get(width, "base")
    return Architecture(name=f"vit_{size}_patch16_dinov3", args=args)


def _convert_convnext_config(config: Config) -> Architecture:
    _require_config_values(config, hidden_act="gelu", num_stages=4)
    args = {"patch_size": config["patch_size"], "depths": config["depths"], "dims": config["hidden_sizes"]}
    return Architecture(name="convnext_tiny", args=args)


def _convert_resnet_config(config: Config) -> Architecture:
    _require_config_values(config, hidden_act="relu", embedding_size=64, downsample_in_first_stage=False)
    _require_config_values(config, downsample_in_bottleneck=False)
    name, expansion = ("resnet50", 4) if config["layer_type"] == "bottleneck" else ("resnet18", 1)
    channels = [width // expansion for width in config["hidden_sizes"]]
    return Architecture(name=name, args={"layers": config["depths"], "channels": channels})


def to_timm_name(name: str, config: Config) -> str:
    for pattern, replacement in _NAMES.get(config["model_type"], _VIT_NAMES).items():
        name = re.sub(pattern, replacement, name)
    return name.replace("mlp.up_proj", "mlp.fc1_x" if config.get("use_gated_mlp") else "mlp.fc1")


def to_timm_weights(stored: Weights, config: Config, size: int) -> Weights:
    kind = config["model_type"]
    weights = {}
    for name, value in stored.items():
        name = name.removeprefix(f"{kind.removesuffix('_mae')}.")
        if value.numel() and not _HEADS.match(name):  # DINOv3 without registers has an empty tensor of them
            weights[to_timm_name(name, config)] = value.float() if value.is_floating_point() else value
    return weights if kind in ("convnext", "resnet") else _to_timm_vit_weights(weights, size // config["patch_size"])


def _to_timm_vit_weights(weights: Weights, grid: int) -> Weights:
    for name in [name for name in weights if ".query." in name]:
        parts = [weights.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        weights[name.replace("query", "qkv")] = torch.cat(parts)
    if "pos_embed" not in weights:
        return weights
    # Resampled here, because timm always antialiases, and transformers does only for models with registers.
    first, table = weights["pos_embed"].tensor_split([1], dim=1)
    table = table.mT.unflatten(2, (isqrt(table.shape[1]), -1))
    has_registers = "reg_token" in weights
    table = F.interpolate(table, (grid, grid), mode="bicubic", antialias=has_registers).flatten(2).mT
    if has_registers:  # timm then has no position for the class token
        return weights | {"pos_embed": table, "cls_token": weights["cls_token"] + first}
    return weights | {"pos_embed": torch.cat([first, table], dim=1)}
