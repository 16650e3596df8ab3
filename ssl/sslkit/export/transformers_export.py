"""The directory that `transformers.AutoModel.from_pretrained` loads."""

import json
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file, save
from timm.layers import GluMlp, RotaryEmbeddingDinoV3, SwiGLU
from timm.models.eva import Eva
from timm.models.resnet import Bottleneck, ResNet
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from sslkit.encoders.encoder import Encoder, Preprocessing
from sslkit.encoders.transformers_models import FILTERS, Config, Weights, to_timm_name
from sslkit.encoders.vit_initialization import is_plain_vit
from sslkit.errors import InputError, import_optional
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
import transformers
model = transformers.AutoModel.from_pretrained(directory).requires_grad_(False)
"""
_PROCESSOR = "from PIL import Image\nprocessor = transformers.AutoImageProcessor.from_pretrained(directory)\n"
_STOCK = 'prepare = lambda pixels: processor(Image.fromarray(pixels), return_tensors="pt").pixel_values\n'
_TIMM_CROP = """\
from torchvision.transforms.functional import center_crop  # the processor's own crop can lie a pixel from this one
resize = lambda pixels: processor(Image.fromarray(pixels), do_center_crop=False, return_tensors="pt").pixel_values
prepare = lambda pixels: center_crop(resize(pixels), processor.crop_size["height"])
"""
_CLASSIFIERS = {
    "dinov2": "Dinov2ForImageClassification",
    "dinov2_with_registers": "Dinov2WithRegistersForImageClassification",
    "resnet": "ResNetForImageClassification",
    "vit": "ViTForImageClassification",
}
_POOLED = "embed = lambda pixels: model(prepare(pixels)).pooler_output.flatten(1).mean(0)\n"
_PATCH_MEAN = "embed = lambda pixels: model(prepare(pixels)).last_hidden_state[:, {prefix}:].mean((0, 1))\n"


def build_transformers_export(encoder: Encoder, head: Head | None = None) -> Export:
    model: Any = encoder.model
    preprocessing = encoder.spec.preprocessing
    name = encoder.spec.architecture.name
    refusal = InputError(
        f"transformers has no model like this {name}, only plain ViTs, DINOv2s, DINOv3s and ResNets with a 7x7 stem "
        f"and the usual strides. Use --format timm or --format onnx."
    )
    convert = {VisionTransformer: _convert_vit, Eva: _convert_dinov3, ResNet: _convert_resnet}.get(type(model))
    model_config = convert(model) if convert else None
    if not model_config:
        raise refusal
    import_optional("transformers", "transformers")
    config, weights = _build_empty_model(model_config | {"num_channels": preprocessing.channels})
    timm_weights = _split_qkv(encoder.model.state_dict(), config)
    for key, template in weights.items():
        weights[key] = timm_weights.pop(to_timm_name(key, config), _build_neutral_weight(key, template)).contiguous()
        if weights[key].shape != template.shape:
            raise refusal
    if timm_weights:
        raise refusal
    config["sslkit"] = build_export_metadata(encoder.spec)
    by_patches = is_plain_vit(model) and model.global_pool == "avg"
    layers = get_linear_layer(head) if config["model_type"] in _CLASSIFIERS and not by_patches else None
    if head and layers:
        weights = _add_classifier(config, weights, head, layers)
    files = {
        WEIGHTS: save({key: value.cpu().clone() for key, value in weights.items()}, {"format": "pt"}),
        CONFIG: json.dumps(config, indent=2).encode(),
    }
    prepare = STANDALONE
    if not (preprocessing.levels or preprocessing.tile or preprocessing.reading.bands):
        files["preprocessor_config.json"] = json.dumps(_build_processor_config(preprocessing), indent=2).encode()
        prepare = _PROCESSOR + (_TIMM_CROP if preprocessing.crop_mode == "center" else _STOCK)
    if head and layers:
        classifier = "model.classifier" + "[1]" * (config["model_type"] == "resnet")
        snippet = _MODEL.replace("AutoModel", "AutoModelForImageClassification") + prepare
        return Export("transformers", files, snippet + build_head_snippet(head.task, classifier, ".logits"), True)
    embed = _PATCH_MEAN.format(prefix=model.num_prefix_tokens) if by_patches else _POOLED
    return Export("transformers", files, _MODEL + prepare + embed)


def _add_classifier(config: Config, weights: Weights, head: Head, layers: LayerStack) -> Weights:
    """Change `config`, and return the weights of the library's model for image classification."""
    kind = config["model_type"]
    weight = layers.weights[0].T
    padding = weight.shape[1] if kind.startswith("dinov2") else 0  # it also takes the mean patch token
    classifier = "classifier.1" if kind == "resnet" else "classifier"
    problem = {"classification": "single_label_classification", "multi-label": "multi_label_classification"}
    config["architectures"] = [_CLASSIFIERS[kind]]
    config["problem_type"] = problem.get(head.task, "regression")
    config["id2label"] = dict(enumerate(head.names))
    config["label2id"] = {name: index for index, name in enumerate(head.names)}
    config["sslkit"]["feature_range"] = get_feature_range(layers, padding)
    head_weights = {
        f"{classifier}.weight": nn.functional.pad(weight, (0, padding)).contiguous(),
        f"{classifier}.bias": layers.biases[0],
    }
    return {f"{kind}.{name}": value for name, value in weights.items() if not name.startswith("pooler.")} | head_weights


def _convert_vit(model: Any) -> Config | None:
    block = model.blocks[0]
    width = model.embed_dim
    has_layer_scale = hasattr(getattr(block, "ls1", None), "gamma")
    registers = model.num_reg_tokens
    is_usual = model.has_class_token and model.global_pool in ("token", "avg") and hasattr(block, "attn")
    if not is_usual or model.no_embed_class != bool(registers) or (registers and not has_layer_scale):
        return None
    shape = {
        "hidden_size": width,
        "num_hidden_layers": len(model.blocks),
        "num_attention_heads": block.attn.num_heads,
        "patch_size": model.patch_embed.patch_size[0],
        "image_size": model.patch_embed.img_size[0],
        "layer_norm_eps": block.norm1.eps,
        "qkv_bias": block.attn.qkv.bias is not None,
    }
    if not has_layer_scale:  # without a linear pooler of its own, transformers would add a random one
        return shape | {"model_type": "vit", "intermediate_size": block.mlp.fc1.out_features, "pooler_act": "linear"}
    is_gated = isinstance(block.mlp, GluMlp)
    shape |= {"use_swiglu_ffn": is_gated, "mlp_ratio": 4 if is_gated else block.mlp.fc1.out_features // width}
    return shape | (
        {"model_type": "dinov2_with_registers", "num_register_tokens": registers}
        if registers
        else {"model_type": "dinov2"}
    )


def _convert_dinov3(model: Any) -> Config | None:
    block = model.blocks[0]
    if not isinstance(model.rope, RotaryEmbeddingDinoV3) or model.global_pool not in ("token", "avg"):
        return None
    is_gated = isinstance(block.mlp, SwiGLU)
    has_bias = getattr(block.attn, "q_bias", None) is not None
    return {
        "model_type": "dinov3_vit",
        "hidden_size": model.embed_dim,
        "intermediate_size": block.mlp.fc2.in_features,
        "num_hidden_layers": len(model.blocks),
        "num_attention_heads": block.attn.num_heads,
        "patch_size": model.patch_embed.patch_size[0],
        "image_size": model.patch_embed.img_size[0],
        "layer_norm_eps": block.norm1.eps,
        "rope_theta": model.rope.temperature,
        "query_bias": has_bias,
        "value_bias": has_bias,
        "use_gated_mlp": is_gated,
        "hidden_act": "silu" if is_gated else "gelu",
        "num_register_tokens": model.num_prefix_tokens - 1,
    }


def _convert_resnet(model: Any) -> Config | None:
    stages = [model.layer1, model.layer2, model.layer3, model.layer4]
    is_usual = isinstance(model.conv1, nn.Conv2d) and isinstance(model.maxpool, nn.MaxPool2d) and all(map(len, stages))
    if not is_usual or model.feature_info[-1]["reduction"] != 32:
        return None
    return {
        "model_type": "resnet",
        "layer_type": "bottleneck" if isinstance(stages[0][0], Bottleneck) else "basic",
        "embedding_size": model.conv1.out_channels,
        "depths": list(map(len, stages)),
        "hidden_sizes": [stage["num_chs"] for stage in model.feature_info[1:]],
    }


def _build_empty_model(shape: Config) -> tuple[Config, Weights]:
    """The library's own files for such a model, so that their names are those it expects."""
    import transformers

    with TemporaryDirectory() as directory, torch.random.fork_rng(devices=[]):
        transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**shape)).save_pretrained(directory)
        return json.loads(Path(directory, CONFIG).read_bytes()), {
            name: torch.empty_like(value, device="meta") for name, value in load_file(Path(directory, WEIGHTS)).items()
        }


def _split_qkv(weights: Weights, config: Config) -> Weights:
    for name in [name for name in weights if ".qkv." in name]:
        parts = zip(("query", "key", "value"), weights.pop(name).chunk(3), strict=True)
        weights |= {name.replace("qkv", part): value for part, value in parts}
    if config["model_type"] == "dinov2_with_registers":
        weights["pos_embed"] = nn.functional.pad(weights["pos_embed"], (0, 0, 1, 0))
    return weights


def _build_neutral_weight(name: str, blank: Tensor) -> Tensor:
    """For a tensor that timm's model lacks. Only an unused token and a pooler that changes nothing fit."""
    if name == "pooler.dense.weight":
        return torch.eye(len(blank))
    return torch.zeros(blank.shape if re.search(r"^pooler\.|mask_token", name) or not blank.numel() else 0)


def _build_processor_config(preprocessing: Preprocessing) -> Config:
    size = preprocessing.size
    resized = int(preprocessing.size / preprocessing.crop_pct)
    return {
        "image_processor_type": "BitImageProcessor",
        "size": {"height": resized, "width": resized}
        if preprocessing.crop_mode == "squash"
        else {"shortest_edge": resized},
        "do_center_crop": True,
        "crop_size": {"height": size, "width": size},
        "resample": next(number for number, name in FILTERS.items() if name == preprocessing.interpolation),
        "image_mean": preprocessing.mean,
        "image_std": preprocessing.std,
    }
