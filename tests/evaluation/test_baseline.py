import pytest
import torch
from PIL import Image

import sslkit
from sslkit.data.opening import open_source
from sslkit.encoders.encoder import EncoderSpec
from sslkit.evaluation.baseline import build_random_init_baseline
from support import BACKBONES


def build_baseline_and_inputs(architecture, images):
    spec = EncoderSpec(architecture=architecture, preprocessing={"size": 16, "mean": [0.1] * 3, "std": [0.1] * 3})
    baseline = build_random_init_baseline(spec, open_source(images), torch.device("cpu"))
    return baseline, torch.stack([baseline.preprocess(Image.open(path)) for path in images.rglob("*.png")])


@pytest.mark.parametrize(
    ("kind", "arguments", "inner_weight"),
    [
        ("resnet", {}, "layer2.0.conv1.weight"),
        ("convnext", {}, "stages.1.blocks.0.conv_dw.weight"),
        ("vit", {"init_values": 1e-5}, "blocks.0.attn.qkv.weight"),
    ],
)
def test_residual_branches_are_live(kind, arguments, inner_weight, images):
    baseline, inputs = build_baseline_and_inputs(
        BACKBONES[kind] | {"args": BACKBONES[kind]["args"] | arguments}, images
    )
    before = baseline(inputs)
    baseline.model.get_parameter(inner_weight).neg_()
    assert (baseline(inputs) - before).abs().max() > 1e-3


def test_batchnorm_statistics_are_the_training_images(images):
    baseline, inputs = build_baseline_and_inputs(BACKBONES["resnet"], images)
    convolution, norm = baseline.model.conv1[:2]
    torch.testing.assert_close(norm.running_mean, convolution(inputs).mean((0, 2, 3)))
    torch.testing.assert_close(norm.running_var, convolution(inputs).var((0, 2, 3)))


def test_a_vit_starts_as_an_mae_run_does(images, tmp_path):
    idle = sslkit.load_encoder(sslkit.pretrain("mae", images, tmp_path, steps=1, set={"optimizer.lr": 0}))
    baseline = build_random_init_baseline(idle.spec, open_source(images), torch.device("cpu"))
    assert torch.equal(baseline.model.pos_embed, idle.model.pos_embed)
    for name in ("patch_embed.proj.weight", "blocks.0.attn.qkv.weight"):
        assert 0.95 < baseline.model.get_parameter(name).std() / idle.model.get_parameter(name).std() < 1.05
