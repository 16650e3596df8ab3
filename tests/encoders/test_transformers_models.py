import json
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import sslkit
from support import assert_identical, build_tiny_settings

VIT = {"hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 4, "image_size": 20}
RESNET = {"depths": [1, 2, 1, 1], "hidden_sizes": [32, 64, 128, 128]}
LEVELS = {"image_mean": [0.3, 0.4, 0.5], "image_std": [0.2, 0.3, 0.4], "resample": 3}
CROPPED = {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 16}, "do_center_crop": True}
CROPPED["crop_size"] = {"height": 12, "width": 12}
CONVNEXT = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}, "crop_pct": 0.8}
SQUASHED = {"image_processor_type": "DINOv3ViTImageProcessor", "size": {"height": 16, "width": 16}}
GATED_DINOV3 = VIT | {"intermediate_size": 72, "num_register_tokens": 4, "use_gated_mlp": True, "hidden_act": "silu"}
GATED_DINOV3 |= {"query_bias": False, "value_bias": False}
MODELS = [
    ("dinov2", VIT, CROPPED),
    ("dinov2", VIT | {"use_swiglu_ffn": True}, CROPPED),
    ("dinov2_with_registers", VIT | {"num_register_tokens": 2}, CROPPED),
    ("vit", VIT | {"intermediate_size": 72}, {"image_processor_type": "ViTImageProcessor", "size": 20}),
    ("resnet", RESNET, CONVNEXT),
    ("resnet", RESNET | {"layer_type": "basic"}, CONVNEXT),
    ("convnext", RESNET | {"layer_scale_init_value": 0.5}, CONVNEXT),
    (
        "vit_mae",
        VIT | {"intermediate_size": 72, "mask_ratio": 0.0, "decoder_num_hidden_layers": 1},
        {"image_processor_type": "ViTImageProcessor", "size": 20},
    ),
    ("dinov3_vit", VIT | {"intermediate_size": 72}, SQUASHED),
    ("dinov3_vit", GATED_DINOV3, SQUASHED),
]


def save_model(directory, kind, shape, processor, **options):
    torch.manual_seed(0)
    factories = {"vit_mae": transformers.AutoModelForPreTraining, "dinov3_vit": transformers.AutoModel}
    factory = factories.get(kind, transformers.AutoModelForImageClassification)
    model = factory.from_config(transformers.AutoConfig.for_model(kind, **shape))
    for value in model.parameters():
        value.data += 0.1 * torch.randn_like(value)
    model.save_pretrained(directory, **options)
    (directory / "preprocessor_config.json").write_text(json.dumps(processor | LEVELS))
    return directory


def compute_outputs(repository, file):
    inputs = AutoImageProcessor.from_pretrained(repository)(Image.open(file), return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(repository).requires_grad_(False)
    return model, model(**inputs, output_hidden_states=True)


def assert_outputs_close(actual, expected):
    assert torch.cosine_similarity(torch.as_tensor(actual), expected.flatten(), dim=0) > 0.9999


@pytest.mark.parametrize(("kind", "shape", "processor"), MODELS)
def test_features_are_those_of_transformers(kind, shape, processor, images, tmp_path):
    features, paths = sslkit.embed(f"hf:{save_model(tmp_path, kind, shape, processor)}", images)
    _, expected = compute_outputs(tmp_path, paths[0])
    assert_outputs_close(
        features[0], expected.pooler_output if kind in ("convnext", "resnet") else expected.last_hidden_state[:, 0]
    )


def test_sharded_weights_give_the_same_features(tmp_path):
    save_model(tmp_path / "whole", *MODELS[0])
    save_model(tmp_path / "sharded", *MODELS[0], max_shard_size="100KB")
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 1
    assert_identical(*(sslkit.load_encoder(f"hf:{tmp_path / name}").state_dict() for name in ("whole", "sharded")))


@pytest.mark.parametrize("name", ["hf:facebook/dinov3-vits16-pretrain-lvd1689m", "timm:vit_small_patch16_dinov3"])
def test_a_gated_model_says_how_to_get_access(name, monkeypatch):
    def refuse(*arguments, **options):
        raise GatedRepoError("401 Client Error.", response=Mock(headers={}))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    monkeypatch.setattr("timm.create_model", refuse)
    with pytest.raises(sslkit.InputError, match=r"Request access.*hf auth login"):
        sslkit.load_encoder(name)


@pytest.mark.parametrize("model", MODELS[-2:])
def test_dinov3_continues_and_exports_to_transformers(model, images, tmp_path):
    source = save_model(tmp_path / "source", *model)
    settings = build_tiny_settings("dinov2")
    del settings["backbone"]
    run = sslkit.pretrain("dinov2", images, tmp_path / "run", init=f"hf:{source}", set=settings)
    features, paths = sslkit.embed(run, images)
    exported = sslkit.export(run, tmp_path / "export", format="transformers")
    assert_outputs_close(features[0], compute_outputs(exported, paths[0])[1].pooler_output)
    assert_identical(sslkit.embed(exported, images).features, features)


def test_each_choice_of_features(images, tmp_path):
    encoder = sslkit.load_encoder(f"hf:{save_model(tmp_path, *MODELS[2])}")
    file = images / "down/000.png"
    model, expected = compute_outputs(tmp_path, file)
    earlier = model.layernorm(expected.hidden_states[-2])[0]
    last = expected.last_hidden_state[0]
    for features, blocks, parts in [
        ("class", 1, [last[0]]),
        ("pooled", 2, [earlier[0], last[0]]),
        ("patches", 2, [earlier[3:].mean(0), last[3:].mean(0)]),
        ("class+patches", 2, [earlier[0], last[0], last[3:].mean(0)]),
    ]:
        found = sslkit.embed(encoder, [np.array(Image.open(file))], features=features, blocks=blocks)
        assert_outputs_close(found.features[0], torch.cat(parts))


def test_other_architectures_and_pickled_weights_are_refused(tmp_path):
    (save_model(tmp_path, *MODELS[0]) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(sslkit.InputError, match=r"no model\.safetensors"):
        sslkit.load_encoder(f"hf:{tmp_path}")
    (tmp_path / "config.json").write_text('{"model_type": "clip"}')
    with pytest.raises(sslkit.InputError, match="is a clip model"):
        sslkit.load_encoder(f"hf:{tmp_path}")


@pytest.mark.download
def test_published_dinov2(images):
    encoder = sslkit.load_encoder("hf:facebook/dinov2-small")
    file = images / "down/000.png"
    assert_outputs_close(
        encoder(encoder.preprocess(file)[None])[0], compute_outputs("facebook/dinov2-small", file)[1].pooler_output
    )
