import pytest
import torch

from sslkit import InputError
from sslkit.encoders.architectures import Architecture
from sslkit.encoders.drop_path import KeyedDropPath, sample_drop_masks
from sslkit.methods import Backbone, ViewBatch
from sslkit.randomness import Keys
from support import BACKBONES


def test_tokens_are_timms_and_hidden_patches_cannot_leak():
    backbone = Backbone(Architecture(**BACKBONES["vit"]), 16, 3).eval()
    views = ViewBatch(torch.randn(2, 3, 16, 16), 1, Keys.at(0, 0, range(2)))
    torch.testing.assert_close(backbone.tokens(views), backbone.model.forward_features(views.inputs))

    top_row = torch.arange(4).expand(2, 4)
    before = backbone.tokens(views, top_row)
    views.inputs[:, :, 4:] = 0
    assert torch.equal(backbone.tokens(views, top_row), before)


def test_drop_path_keeps_the_mean_and_differs_between_layers():
    layers = [KeyedDropPath(0.25), KeyedDropPath(0.25)]
    sample_drop_masks(layers, Keys.at(0, 0, range(20_000)))
    first, second = (layer(torch.ones(20_000, 2)) for layer in layers)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first.mean().item(), (first * second).mean().item()) == pytest.approx((1, 1), abs=0.02)


def test_the_cifar_stem_keeps_a_4_by_4_map():
    backbone = Backbone(Architecture(name="resnet18", cifar_stem=True), 32, 3)
    assert backbone.model.forward_features(torch.zeros(2, 3, 32, 32)).shape == (2, 512, 4, 4)
    with pytest.raises(InputError, match="needs a ResNet"):
        Backbone(Architecture(name="convnext_atto", cifar_stem=True), 32, 3)
