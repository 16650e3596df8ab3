import pytest
import torch

import sslkit
from sslkit.encoders.architectures import Architecture
from sslkit.methods import Backbone, ViewBatch
from sslkit.methods.mae import MAE, MAESettings, patchify
from sslkit.randomness import Keys
from support import assemble_training, build_tiny_settings, load_first_samples


def convert_block_weights(expected, source, target):
    renamed = {"layernorm_before": "norm1", "layernorm_after": "norm2", "attention.o_proj": "attn.proj"}
    renamed |= {"mlp.fc1": "mlp.fc1", "mlp.fc2": "mlp.fc2"}
    weights = {}
    for kind in ("weight", "bias"):
        weights |= {f"{target}.{new}.{kind}": expected[f"{source}.{old}.{kind}"] for old, new in renamed.items()}
        weights[f"{target}.attn.qkv.{kind}"] = torch.cat(
            [expected[f"{source}.attention.{p}_proj.{kind}"] for p in "qkv"]
        )
    return weights


def build_sslkit_mae(peer):
    """sslkit's MAE with the peer's learned weights, and its own position tables."""
    config = peer.config
    expected = peer.state_dict()
    shape = {
        "embed_dim": config.hidden_size,
        "depth": config.num_hidden_layers,
        "num_heads": config.num_attention_heads,
    }
    architecture = Architecture(name="vit_base_patch16_224", args=shape | {"patch_size": config.patch_size})
    settings = MAESettings(
        decoder_width=config.decoder_hidden_size,
        decoder_depth=config.decoder_num_hidden_layers,
        decoder_heads=config.decoder_num_attention_heads,
        normalise_targets=config.norm_pix_loss,
    )
    actual = MAE(settings, Backbone(architecture, config.image_size, 3), samples=1)
    weights = {
        "backbone.model.cls_token": expected["vit.embeddings.cls_token"],
        "decoder.mask_token": expected["decoder.mask_token"].flatten(),
    }
    layers = {
        "vit.embeddings.patch_embeddings.projection": "backbone.model.patch_embed.proj",
        "vit.layernorm": "backbone.model.norm",
        "decoder.decoder_embed": "decoder.embed",
        "decoder.decoder_norm": "decoder.norm",
        "decoder.decoder_pred": "decoder.predict",
    }
    weights |= {
        f"{new}.{kind}": expected[f"{old}.{kind}"] for old, new in layers.items() for kind in ("weight", "bias")
    }
    for layer in range(config.num_hidden_layers):
        weights |= convert_block_weights(expected, f"vit.layers.{layer}", f"backbone.model.blocks.{layer}")
    for layer in range(config.decoder_num_hidden_layers):
        weights |= convert_block_weights(expected, f"decoder.decoder_layers.{layer}", f"decoder.blocks.{layer}")
    missing, unexpected = actual.load_state_dict(weights, strict=False)
    assert (set(missing), unexpected) == ({"backbone.model.pos_embed", "decoder.positions"}, [])
    return actual


@pytest.mark.download
@pytest.mark.parametrize("normalise", [False, True])
@torch.no_grad()
def test_published_weights_give_transformers_loss(normalise):
    from sklearn.datasets import load_sample_images
    from transformers import ViTMAEForPreTraining

    # The hub's config says 1e-12; the weights were trained with timm's 1e-6.
    peer = ViTMAEForPreTraining.from_pretrained("facebook/vit-mae-base", norm_pix_loss=normalise, layer_norm_eps=1e-6)
    photos = torch.stack([torch.tensor(photo[100:324, 200:424]) for photo in load_sample_images().images])
    pixels = (photos.permute(0, 3, 1, 2) / 255 - 0.45) / 0.225
    views = ViewBatch(pixels, 1, Keys.at(0, 0, range(2)))

    loss = build_sslkit_mae(peer).encode({"global": views})["errors"].mean()
    expected = peer.eval()(pixels, noise=views.keys.fork("mask").uniform(196)).loss
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("kind", ["resnet", "convnext"])
def test_refuses_a_cnn_and_says_why(kind, images, tmp_path):
    with pytest.raises(sslkit.InputError, match="only the visible patches"):
        sslkit.pretrain("mae", images, tmp_path / "run", set=build_tiny_settings("mae", kind))
    assert not (tmp_path / "run").exists()


def test_a_perfect_decoder_is_shown_as_the_view_itself(images, monkeypatch):
    trainer, loader = assemble_training("mae", images, build_tiny_settings("mae"))
    views = load_first_samples(trainer, loader).build_views(slice(None))
    patches = patchify(views["global"].inputs, 4)
    perfect = (patches - patches.mean(2, keepdim=True)) / (patches.var(2, keepdim=True) + 1e-6).sqrt()
    monkeypatch.setattr(
        trainer.method.decoder, "forward", lambda _, seen, masked, grid: perfect.take_along_dim(masked[..., None], 1)
    )
    view, masked, reconstruction = trainer.method.illustrate(views).values()
    torch.testing.assert_close(reconstruction, view)
    assert (masked == 0).float().mean() > 0.5
