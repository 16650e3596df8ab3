import pytest
import torch

import sslkit
from sslkit.encoders.architectures import Architecture
from sslkit.methods import Backbone, ViewBatch
from sslkit.randomness import Keys
from support import BACKBONES, build_tiny_settings, read_saved_tensors


@pytest.mark.parametrize("is_fused", [True, False])
def test_joined_features_equal_timms(is_fused):
    arguments = BACKBONES["vit"]["args"] | {"qk_norm": True, "init_values": 0.5, "reg_tokens": 1}
    backbone = Backbone(Architecture(name=BACKBONES["vit"]["name"], args=arguments), 16, 3).eval()
    groups = {
        name: ViewBatch(torch.randn(2 * count, 3, size, size), count, Keys.at(0, 0, range(2 * count)))
        for name, count, size in [("global", 2, 16), ("local", 3, 8)]
    }
    expected = torch.cat([group.by_sample(backbone.model(group.inputs)) for group in groups.values()], dim=1)
    backbone.join_crops()
    for block in backbone.model.blocks:
        block.attn.fused_attn = is_fused
    calls = []
    backbone.model.blocks[0].mlp.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(backbone.encode_groups(groups), expected)
    assert len(calls) == 1


@pytest.mark.parametrize("name", ["dino", "dinov2", "swav", "deepcluster"])
def test_training_with_drop_path_gives_the_same_weights(name, images, tmp_path):
    weights = []
    for join_crops in (False, True):
        settings = build_tiny_settings(name, precision="fp64", optimizer__name="sgd", runtime__join_crops=join_crops)
        weights.append(read_saved_tensors(sslkit.pretrain(name, images, tmp_path / str(join_crops), set=settings)))
    torch.testing.assert_close(*weights, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "backbone", "message"), [("dino", "resnet", "plain vision transformer"), ("simclr", "vit", "joins none")]
)
def test_it_is_refused_where_it_has_no_effect(name, backbone, message, images, tmp_path):
    with pytest.raises(sslkit.InputError, match=message):
        sslkit.pretrain(name, images, tmp_path, set=build_tiny_settings(name, backbone, runtime__join_crops=True))
