"""timm's EVA family, which holds DINOv3."""

import pytest
import torch

import sslkit
from sslkit.encoders.architectures import Architecture
from sslkit.encoders.backbone import Backbone
from sslkit.randomness import Keys
from sslkit.views.view import ViewBatch
from support import METHODS, assert_identical, build_tiny_settings, read_metrics, write_encoder, write_shapes

SHAPE = {"patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 2}


@pytest.mark.parametrize(
    "name", ["vit_small_patch16_dinov3", "eva02_tiny_patch14_224", "vit_small_patch16_rope_mixed_224"]
)
def test_leaving_patches_out_equals_hiding_them_from_attention(name):
    backbone = Backbone(Architecture(name=name, args=SHAPE, live_residuals=True), 16, 3).double().eval()
    for value in backbone.parameters():
        value.data += 0.3 * torch.randn_like(value)
    views = ViewBatch(torch.randn(3, 3, 16, 16).double(), 1, Keys.at(0, 0, range(3)))
    torch.testing.assert_close(backbone.tokens(views), backbone.model.forward_features(views.inputs))

    visible = views.keys.uniform(16).argsort(1)[:, :5]
    prefix = backbone.prefix_token_count
    kept = torch.cat([torch.arange(prefix).expand(3, -1), prefix + visible], dim=1)
    attended = torch.zeros(3, prefix + 16, dtype=torch.bool).scatter(1, kept, True)
    expected = backbone.model.forward_features(views.inputs, attn_mask=attended[:, None, None])
    torch.testing.assert_close(backbone.tokens(views, visible), expected.take_along_dim(kept[..., None], dim=1))


@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_it(method, images, tmp_path):
    run = sslkit.pretrain(method, images, tmp_path, set=build_tiny_settings(method, "dinov3", steps=2))
    assert read_metrics(run)[-1]["gradient_norm"] > 0
    assert sslkit.embed(run, images).features.std(0).min() > 0


def test_it_takes_dense_probes_other_sizes_and_exports(images, tmp_path):
    encoder = write_encoder(tmp_path / "encoder", "dinov3")
    result = sslkit.probe(f"{encoder}@32px", write_shapes(tmp_path / "shapes"), baseline=False, curve=False)
    assert result["linear"]["miou"] > 0.5
    assert sslkit.embed(encoder, images, features="class+patches", blocks=2).features.shape == (24, 48)
    exported = sslkit.export(encoder, tmp_path / "transformers", format="transformers")
    assert_identical(sslkit.embed(exported, images).features, sslkit.embed(encoder, images).features)
    assert (
        sslkit.export(encoder, tmp_path / "onnx", format="onnx") / "model.onnx"
    ).is_file()  # verified as it is written
