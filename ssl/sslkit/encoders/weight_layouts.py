"""Finds a backbone's weights among a checkpoint's tensors, and gives them timm's names."""

import re
import sys
from collections import Counter
from contextlib import redirect_stdout, suppress
from io import StringIO
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sslkit.errors import InputError

Weights = dict[str, Tensor]
_LISTED_NAME_COUNT = 5
# What pretraining and classifier checkpoints keep beside their backbone's tensors.
_HEAD_NAMES = re.compile(
    r"(\w*heads?\w*|fc|classifier|linear|project\w*|predict\w*|prototypes|decoder\w*|mask_token)(\.|$)"
)
_EVALUATED_NETWORKS = re.compile(r"teacher|(?<![a-z])ema(?![a-z])|target_encoder")
_AUXILIARY_NETWORKS = re.compile(r"student|momentum|encoder_k|target|gram")
_VIT_NAMES: dict[str, Any] = {
    r"^blocks\.\d+\.(\d+)\.": r"blocks.\1.",  # DINOv2 trains its blocks in chunks
    # torchvision
    r"^class_token": "cls_token",
    r"^conv_proj\.": "patch_embed.proj.",
    r"^encoder\.pos_embedding": "pos_embed",
    r"^encoder\.ln\.": "norm.",
    r"^encoder\.layers\.encoder_layer_": "blocks.",
    r"\.ln_(\d)\.": r".norm\1.",
    r"self_attention\.in_proj_": "attn.qkv.",
    r"self_attention\.out_proj": "attn.proj",
    r"\.mlp\.(0|linear_1)\.": ".mlp.fc1.",
    r"\.mlp\.(3|linear_2)\.": ".mlp.fc2.",
}
_RESNET_NAMES: dict[str, Any] = {  # nn.Sequential(*resnet.children()), as lightly's examples build it
    r"^0\.": "conv1.",
    r"^1\.": "bn1.",
    r"^([4-7])\.": lambda match: f"layer{int(match[1]) - 3}.",
}
_CONVNEXT_NAMES: dict[str, Any] = {  # torchvision
    r"^features\.0\.": "stem.",
    r"^features\.([246])\.": lambda match: f"stages.{int(match[1]) // 2}.downsample.",
    r"^features\.([1357])\.": lambda match: f"stages.{int(match[1]) // 2}.blocks.",
    r"\.block\.0\.": ".conv_dw.",
    r"\.block\.2\.": ".norm.",
    r"\.block\.3\.": ".mlp.fc1.",
    r"\.block\.5\.": ".mlp.fc2.",
    r"\.layer_scale$": ".gamma",
    r"^classifier\.0\.": "head.norm.",
}
_NAMES_BY_CLASS = {"VisionTransformer": _VIT_NAMES, "ResNet": _RESNET_NAMES, "ConvNeXt": _CONVNEXT_NAMES}


class StoredNetwork(NamedTuple):
    prefix: str  # of its keys in the checkpoint
    tensors: Weights  # renamed, and not yet filtered


def find_network(tensors: Weights, model: nn.Module, selection: str | None, title: str) -> StoredNetwork:
    """The network that is most like `model`. Of several, the one whose prefix holds `selection`, or the evaluated."""
    expected = model.state_dict().keys()
    counts = Counter(name[: match.end()] for name in tensors for match in re.finditer(r"^|\.", name))
    networks = {}
    scores = {}
    for prefix in [prefix for prefix, count in counts.items() if 3 * count >= len(expected) or not prefix]:
        networks[prefix] = _rename_tensors(tensors, prefix, model)
        scores[prefix] = len(_apply_timm_filter(networks[prefix], model).keys() & expected)
    best = [prefix for prefix, score in scores.items() if score == max(scores.values())]
    # timm's filters strip some prefixes themselves, which repeats a network under a shorter one.
    best = [prefix for prefix in best if not any(other != prefix and other.startswith(prefix) for other in best)]
    if not scores[best[0]]:
        raise InputError(f"{title}: no tensor has one of its names. The file has {_format_names(list(tensors))}.")
    choices = ", ".join(prefix.rstrip(".") or "(no prefix)" for prefix in best)
    if selection:
        exact = [prefix for prefix in best if f".{prefix}".endswith(f".{selection}.")]
        best = exact or [prefix for prefix in best if selection in prefix]
    else:
        first_rank = min(map(_rank_prefix, best))
        best = [prefix for prefix in best if _rank_prefix(prefix) == first_rank]
    if len(best) != 1:
        raise InputError(f"{title}: add @weights=NAME to the file's name, to select one of: {choices}.")
    return StoredNetwork(best[0], networks[best[0]])


def _rank_prefix(prefix: str) -> int:
    """DINO's teacher and timm's EMA are what their authors evaluate. MoCo's and BYOL's moving averages are not."""
    return (
        0
        if _EVALUATED_NETWORKS.search(prefix) and "gram" not in prefix
        else 1 + bool(_AUXILIARY_NETWORKS.search(prefix))
    )


def _rename_tensors(tensors: Weights, prefix: str, model: nn.Module) -> Weights:
    renamed = {}
    for name, value in tensors.items():
        if name.startswith(prefix):
            name = name.removeprefix(prefix)
            value = value.flatten() if name.endswith(".layer_scale") else value
            for pattern, replacement in _NAMES_BY_CLASS.get(type(model).__name__, {}).items():
                name = re.sub(pattern, replacement, name)
            renamed[name] = value
    return renamed


def _apply_timm_filter(tensors: Weights, model: nn.Module) -> Weights:
    """timm's conversion from the authors' layout. It is skipped if it fails, or if the names are timm's already."""
    convert = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
    if convert and type(model).__module__.startswith("timm.") and not model.state_dict().keys() <= tensors.keys():
        with suppress(KeyError, AttributeError, RuntimeError, ValueError, AssertionError), redirect_stdout(StringIO()):
            return convert(dict(tensors), model)
    return tensors


def convert_network(network: StoredNetwork, model: nn.Module, title: str) -> Weights:
    """A state dict for `model`. Raises unless every tensor on either side is accounted for."""
    expected = model.state_dict()
    weights = _apply_timm_filter(network.tensors, model)
    weights = {name: value for name, value in expected.items() if name.endswith("num_batches_tracked")} | weights
    shapes = {name: value.shape for name, value in weights.items()}
    # timm's filter would resample another patch size, and drop attention biases, without an error.
    shapes |= {name: value.shape for name, value in network.tensors.items() if name == "patch_embed.proj.weight"}
    dropped_biases = [
        name
        for name, value in network.tensors.items()
        if name.endswith(".qkv.bias")
        and value.any()
        and not {name, name.replace("qkv.bias", "q_bias")} & weights.keys()
    ]
    problems = {
        "missing": [name for name in expected if name not in weights],
        "unexpected": [name for name in weights if name not in expected and not _HEAD_NAMES.match(name)]
        + dropped_biases,
        "of another shape": [
            f"{name} ({list(shapes[name])}, not {list(value.shape)})"
            for name, value in expected.items()
            if shapes.get(name, value.shape) != value.shape
        ],
    }
    if any(problems.values()):
        listed = [f"{len(names)} {kind}: {_format_names(names)}" for kind, names in problems.items() if names]
        raise InputError(f"{title}. Tensors {'; '.join(listed)}.")
    if not all(torch.isfinite(weights[name].float()).all() for name in expected):
        raise InputError(f"{title}: its weights are not finite.")
    return {name: weights[name] for name in expected}


def _format_names(names: list[str]) -> str:
    return ", ".join(names[:_LISTED_NAME_COUNT]) + ", ..." * (len(names) > _LISTED_NAME_COUNT)
