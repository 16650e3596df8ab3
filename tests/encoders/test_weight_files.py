"""Checkpoints in other libraries' layouts give the features of the network that was saved."""

import argparse
import os
import re
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn

import sslkit
from processes import run_to_completion
from support import BACKBONES, assert_identical, build_tiny_settings

SMALL = {"patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2}
VIT = {"name": "vit_tiny_patch16_224", "args": SMALL}
DINOV2 = {"name": "vit_small_patch14_reg4_dinov2", "args": SMALL}
DINOV3 = {"name": "vit_small_patch16_dinov3", "args": SMALL | {"global_pool": "token"}}
RESNET = {"name": "resnet18", "args": {"layers": [1, 2, 1, 1], "channels": [8, 8, 16, 16]}}
HEAD = {"weight": torch.ones(3, 16), "bias": torch.ones(3)}


class AttributeDict(dict):
    """As Lightning's hyperparameters."""


def perturb_weights(model, seed=0):
    torch.manual_seed(seed)
    for value in model.parameters():
        value.data = 0.2 * torch.randn_like(value) + (value.ndim == 1)
    return model.eval().requires_grad_(False)


def build_network(backbone, seed=0, **options):
    options |= {"img_size": 16} if "vit" in backbone["name"] else {}
    return perturb_weights(timm.create_model(backbone["name"], **{"num_classes": 0} | backbone["args"] | options), seed)


def add_prefix(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


def to_dino_layout(main, other):
    def add_head(weights):
        return add_prefix("backbone.", weights) | add_prefix("head.mlp.0.", HEAD)

    return {
        "student": add_prefix("module.", add_head(other)),
        "teacher": add_head(main),
        "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}},
        "dino_loss": {"center": torch.ones(1, 3)},
        "args": argparse.Namespace(arch="vit_small", output_dir=Path("out"), lr=np.float64(0.1)),
    }


def to_dinov2_layout(main, other):
    weights = {re.sub(r"^blocks\.(\d+)", r"blocks.\1.\1", name): value for name, value in main.items()}
    class_position = torch.randn(1, 1, 16)
    weights["cls_token"] = weights["cls_token"] - class_position
    weights["pos_embed"] = torch.cat([class_position, weights["pos_embed"]], dim=1)
    weights["register_tokens"] = weights.pop("reg_token")
    weights["mask_token"] = torch.ones(1, 16)
    return {"teacher": add_prefix("backbone.", weights) | add_prefix("dino_head.mlp.0.", HEAD)}


def to_dinov3_layout(main, other):
    weights = {re.sub(r"gamma_(\d)", r"ls\1.gamma", name): value for name, value in main.items()}
    weights["storage_tokens"] = weights.pop("reg_token")
    weights |= {
        f"blocks.{index}.attn.qkv.{name}": torch.zeros(48) for index in (0, 1) for name in ("bias", "bias_mask")
    }
    return weights | {"mask_token": torch.ones(1, 16), "rope_embed.periods": torch.ones(2)}


def to_lightly_layout(main, other):
    def to_sequential(weights):
        positions = {"conv1": 0, "bn1": 1, "layer1": 4, "layer2": 5, "layer3": 6, "layer4": 7}
        return {re.sub(r"^\w+", lambda match: str(positions[match[0]]), name): weights[name] for name in weights}

    state = add_prefix("student_backbone.", to_sequential(other)) | add_prefix("teacher_backbone.", to_sequential(main))
    return {"state_dict": state | add_prefix("student_head.", HEAD), "pytorch-lightning_version": "2.5.0"}


MAE_DECODER = add_prefix("decoder_embed.", HEAD) | {
    "mask_token": torch.ones(1, 1, 8),
    "decoder_pos_embed": torch.ones(3),
}
LAYOUTS = {
    "timm training": (RESNET, lambda main, other: {"arch": "resnet18", "state_dict": other, "state_dict_ema": main}),
    "dino": (VIT, to_dino_layout),
    "dinov2": (DINOV2, to_dinov2_layout),
    "dinov3": (DINOV3, to_dinov3_layout),
    "mae": (VIT, lambda main, other: {"model": main | MAE_DECODER}),
    "swav": (
        RESNET,
        lambda main, other: add_prefix(
            "module.", main | add_prefix("projection_head.0.", HEAD) | add_prefix("prototypes.", HEAD)
        ),
    ),
    "moco v2": (
        RESNET,
        lambda main, other: {
            "state_dict": add_prefix("module.encoder_q.", main | add_prefix("fc.0.", HEAD))
            | add_prefix("module.encoder_k.", other)
            | {"module.queue": torch.ones(4, 4)}
        },
    ),
    "moco v3": (
        VIT,
        lambda main, other: {
            "state_dict": add_prefix("module.base_encoder.", main | add_prefix("head.0.", HEAD))
            | add_prefix("module.momentum_encoder.", other)
        },
    ),
    "lightly": (RESNET, to_lightly_layout),
    "solo-learn": (
        RESNET,
        lambda main, other: {
            "state_dict": add_prefix("backbone.", main) | add_prefix("momentum_backbone.", other),
            "hyper_parameters": AttributeDict(lr=0.1, cache=defaultdict(list, key=[1])),
        },
    ),
}


def save_layout(path, layout, **options):
    backbone, convert = LAYOUTS[layout]
    networks = [build_network(backbone, seed) for seed in (0, 1)]
    torch.save(convert(*(dict(network.state_dict()) for network in networks)), path, **options)
    return networks


def assert_same_features(encoder, network):
    inputs = torch.randn(2, 3, *[encoder.spec.preprocessing.size] * 2)
    torch.testing.assert_close(encoder(inputs), network(inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_evaluated_networks_features(layout, tmp_path):
    network, _ = save_layout(tmp_path / "weights.ckpt", layout)
    encoder = sslkit.load_encoder(tmp_path / "weights.ckpt", backbone=LAYOUTS[layout][0])
    assert_same_features(encoder, network)
    assert encoder.spec.preprocessing.mean == (0.485, 0.456, 0.406)


def test_the_format_before_torch_1_6_loads_and_the_student_can_be_selected(tmp_path):
    networks = [build_network(VIT, seed) for seed in (0, 1)]
    checkpoint = to_dino_layout(*(network.state_dict() for network in networks))
    torch.save(checkpoint, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    assert_same_features(sslkit.load_encoder(f"{tmp_path}/old.pth@weights=student", backbone=VIT), networks[1])
    with pytest.raises(sslkit.InputError, match=r"one of: student\.module\.backbone, teacher\.backbone"):
        sslkit.load_encoder(f"{tmp_path}/old.pth@weights=ema", backbone=VIT)


@pytest.mark.parametrize("kind", ["resnet", "vit", "convnext"])
def test_torchvisions_models_give_their_own_features(kind, tmp_path):
    models = torchvision.models
    if kind == "resnet":
        network, backbone = (
            models.resnet.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1]),
            {"name": "resnet18", "args": {"layers": [1] * 4}},
        )
    elif kind == "vit":
        network, backbone = models.VisionTransformer(16, 4, 2, 2, 16, 64), VIT
    else:
        stages = [models.convnext.CNBlockConfig(8, width, 1) for width in (8, 8, 8, None)]
        network, backbone = (
            models.ConvNeXt(stages),
            {"name": "convnext_tiny", "args": {"dims": [8] * 4, "depths": [1] * 4}},
        )
    torch.save(perturb_weights(network).state_dict(), tmp_path / "weights.pt")
    network.set_submodule({"resnet": "fc", "vit": "heads", "convnext": "classifier.2"}[kind], nn.Identity())
    assert_same_features(sslkit.load_encoder(tmp_path / "weights.pt", backbone=backbone), network)


def test_a_cifar_stem_is_recognized(tmp_path):
    network = build_network(RESNET)
    network.conv1, network.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    save_file(add_prefix("backbone.", network.state_dict()), tmp_path / "cifar.safetensors")
    encoder = sslkit.load_encoder(f"{tmp_path}/cifar.safetensors@mean=0.5,0.5,0.4@std=0.2,0.2,0.2", backbone=RESNET)
    assert (encoder.spec.preprocessing.size, encoder.spec.preprocessing.mean) == (32, (0.5, 0.5, 0.4))
    assert_same_features(encoder, network)


def test_a_timm_directory_keeps_its_preprocessing(tmp_path):
    network = build_network(VIT, num_classes=5)
    network.pretrained_cfg |= {"input_size": (3, 16, 16), "crop_pct": 0.8}
    timm.models.save_for_hf(network, tmp_path, model_args=SMALL | {"img_size": 16}, safe_serialization=True)
    encoder = sslkit.load_encoder(tmp_path)
    assert (encoder.spec.preprocessing.mean, encoder.spec.preprocessing.crop_pct) == ((0.5, 0.5, 0.5), 0.8)
    network.reset_classifier(0)
    assert_same_features(encoder, network)
    with pytest.raises(sslkit.InputError, match="does not record how its images were normalised"):
        sslkit.load_encoder(tmp_path / "model.safetensors", backbone=VIT)
    tagged = sslkit.load_encoder(tmp_path / "model.safetensors", backbone=VIT | {"name": f"{VIT['name']}.augreg_in21k"})
    assert tagged.spec.preprocessing.mean == (0.5, 0.5, 0.5)


@pytest.mark.parametrize(
    ("layout", "backbone", "message"),
    [
        ("dino", None, "Give --backbone NAME"),
        ("dino", RESNET, "no tensor has one of its names"),
        ("dino", VIT | {"args": SMALL | {"depth": 3}}, r"12 missing: blocks\.2\.norm1\.weight"),
        ("dino", VIT | {"args": SMALL | {"depth": 1}}, r"12 unexpected: blocks\.1\."),
        ("mae", VIT | {"args": SMALL | {"patch_size": 8}}, r"patch_embed\.proj\.weight \(\[16, 3, 4, 4\]"),
        ("dinov2", VIT | {"args": SMALL | {"patch_size": 2}}, r"unexpected: blocks\.0\.ls1.*another shape"),
        ("swav", RESNET | {"args": RESNET["args"] | {"layers": [1] * 4}}, r"unexpected: layer2\.1\."),
    ],
)
def test_a_wrong_backbone_is_refused_with_the_differences(layout, backbone, message, tmp_path):
    save_layout(tmp_path / "weights.pth", layout)
    with pytest.raises(sslkit.InputError, match=message):
        sslkit.load_encoder(tmp_path / "weights.pth", backbone=backbone)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("function", [os.mkdir, Path.mkdir, eval])
def test_no_code_in_a_file_runs(function, is_zip, tmp_path):
    marker = tmp_path / "marker"

    class Payload:
        def __reduce__(self):
            return function, (f"__import__('os').mkdir({str(marker)!r})" if function is eval else marker,)

    torch.save({"args": Payload()}, tmp_path / "weights.pth", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(sslkit.InputError, match=r"is damaged|holds no state dict"):
        sslkit.load_encoder(tmp_path / "weights.pth", backbone=VIT)
    assert not marker.exists()
    torch.load(tmp_path / "weights.pth", weights_only=False)
    assert marker.exists()


@pytest.mark.parametrize("length", [0, 10, 3000, -30])
@pytest.mark.parametrize("name", ["weights.pth", "legacy.pth", "weights.safetensors"])
def test_a_truncated_file_is_refused(name, length, tmp_path):
    save_pickle = partial(torch.save, _use_new_zipfile_serialization=name != "legacy.pth")
    (save_pickle if name.endswith("pth") else save_file)(build_network(VIT).state_dict(), tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:length])
    with pytest.raises(sslkit.InputError, match=f"{name} is damaged"):
        sslkit.load_encoder(tmp_path / name, backbone=VIT)


def test_a_file_is_an_encoder_in_every_command(images, tmp_path):
    path = tmp_path / "dino.pth"
    network, _ = save_layout(path, "dino")
    settings = build_tiny_settings("dino") | {"backbone": VIT}
    run = sslkit.pretrain("dino", images, tmp_path / "run", init=path, set=settings)
    assert_same_features(sslkit.load_encoder(f"{run}@init"), network)
    sslkit.pretrain("dino", images, run, init=path, set=settings)
    exported = sslkit.export(path, tmp_path / "export", backbone=VIT)
    assert_identical(sslkit.embed(exported, images).features, sslkit.embed(path, images, backbone=VIT).features)
    result = sslkit.compare([path, exported], train=images, backbone=VIT, baseline=False, probes="knn")
    first, second = result["data"][str(images)]["scores"].values()
    assert first["knn"] == second["knn"] == sslkit.probe(path, images, backbone=VIT, curve=False)["knn"]
    assert "finetuned" in sslkit.finetune(path, images, out=tmp_path / "tuned", backbone=VIT, steps=1)
    with pytest.raises(sslkit.InputError, match="--backbone is for checkpoint files"):
        sslkit.embed(run, images, backbone=BACKBONES["resnet"])

    option = "{name: vit_tiny_patch16_224, args: {patch_size: 4, embed_dim: 16, depth: 2, num_heads: 2}}"
    statuses, output = run_to_completion(
        1, ["embed", path, "--backbone", option, "--data", images, "--out", tmp_path / "a.npz"]
    )
    assert statuses == [0]
    assert "'teacher.backbone'" in output and "ImageNet's" in output


@pytest.mark.download
def test_published_dino_weights_in_the_authors_layout(images, tmp_path):
    published = sslkit.load_encoder("timm:vit_small_patch16_224.dino")
    weights = published.model.state_dict()
    torch.save(to_dino_layout(weights, {name: value + 1 for name, value in weights.items()}), tmp_path / "dino.pth")
    settings = {"batch_size": 2, "steps": 1, "views.local.count": 0, "runtime.report": False, "runtime.evaluations": 1}
    run = sslkit.pretrain(
        "dino", images, tmp_path / "run", init=tmp_path / "dino.pth", backbone="vit_small_patch16_224", set=settings
    )
    loaded = sslkit.load_encoder(f"{run}@init")
    assert loaded.spec.preprocessing.mean == published.spec.preprocessing.mean
    assert_same_features(loaded, published)
