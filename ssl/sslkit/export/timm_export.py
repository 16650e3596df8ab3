"""The directory that `timm.create_model("local-dir:DIRECTORY", pretrained=True)` loads."""

import json
from typing import Any

import timm
import torch
from safetensors.torch import save

from sslkit.encoders.architectures import build_model_args
from sslkit.encoders.encoder import Encoder
from sslkit.errors import InputError
from sslkit.export.contents import (
    CONFIG,
    STANDALONE,
    WEIGHTS,
    Export,
    build_export_metadata,
    build_head_snippet,
    get_feature_range,
    get_linear_layer,
)
from sslkit.prediction.head import Head
from sslkit.prediction.models import LayerStack

_MODEL = """\
import timm
model = timm.create_model(f"local-dir:{directory}", pretrained=True).eval().requires_grad_(False)
"""
_TRANSFORM = """\
from PIL import Image
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
prepare = lambda pixels: transform(Image.fromarray(pixels))[None]
"""
_EMBED = "embed = lambda pixels: model(prepare(pixels)).mean(0)\n"


def build_timm_export(encoder: Encoder, head: Head | None = None) -> Export:
    architecture = encoder.spec.architecture
    preprocessing = encoder.spec.preprocessing
    if architecture.cifar_stem or architecture.is_custom:
        stem = " with backbone.cifar_stem" * architecture.cifar_stem
        raise InputError(
            f"Stock timm cannot build {architecture.name}{stem}, so it has no timm export. "
            f"Use --format onnx, or the run with sslkit.load_encoder."
        )
    stock = getattr(encoder.model, "pretrained_cfg", {})
    config: dict[str, Any] = {
        "architecture": architecture.name.partition(".")[0],
        "num_classes": 0,
        "model_args": build_model_args(architecture, preprocessing.size, preprocessing.channels),
        "pretrained_cfg": {
            **{key: stock[key] for key in ("first_conv", "classifier", "fixed_input_size") if key in stock},
            **preprocessing.to_timm_config(),
        },
        "sslkit": build_export_metadata(encoder.spec),
    }
    weights = {name: value.cpu().contiguous() for name, value in encoder.model.state_dict().items()}
    layers = get_linear_layer(head)
    classifier = _find_classifier(config, encoder, layers) if layers else None
    usage = _EMBED
    if head and layers and classifier:
        head_weights = {
            f"{classifier}.weight": layers.weights[0].T.contiguous(),
            f"{classifier}.bias": layers.biases[0],
        }
        weights |= head_weights
        config |= {"num_classes": len(head.names), "label_names": head.names}
        config["sslkit"] |= {"head_keys": list(head_weights), "feature_range": get_feature_range(layers)}
        usage = build_head_snippet(head.task, "model.get_classifier()", "")
    files = {WEIGHTS: save(weights), CONFIG: json.dumps(config, indent=2).encode()}
    prepare = _TRANSFORM if preprocessing.matches_timm else STANDALONE
    return Export("timm", files, _MODEL + prepare + usage, has_head=bool(classifier))


def _find_classifier(config: dict[str, Any], encoder: Encoder, layers: LayerStack) -> str | None:
    """The name of the one linear layer that timm adds for classes. None if it adds anything else."""
    with torch.random.fork_rng(devices=[]):
        model: Any = timm.create_model(
            config["architecture"], num_classes=len(layers.biases[0]), **config["model_args"]
        )
    name = next((name for name, module in model.named_modules() if module is model.get_classifier()), None)
    added = {key: value.shape for key, value in model.state_dict().items() if key not in encoder.model.state_dict()}
    return (
        name if added == {f"{name}.weight": layers.weights[0].T.shape, f"{name}.bias": layers.biases[0].shape} else None
    )
