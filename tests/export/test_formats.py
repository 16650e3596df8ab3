import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import sslkit
from sslkit.encoders.encoder import Encoder, EncoderSpec
from sslkit.export import transformers_export
from support import BACKBONES, REPOSITORY, write_stripes

CARDS = """
import json, pathlib, re, sys
sys.modules["sslkit"] = None
import numpy, tifffile
from PIL import Image
features = []
for directory, file in zip(sys.argv[1::2], sys.argv[2::2]):
    code, names = re.search("```python\\n(.*)```", pathlib.Path(directory, "README.md").read_text(), re.S)[1], {}
    exec(code.replace('"."', repr(directory), 1), names)
    pixels = tifffile.imread(file).transpose(1, 2, 0) if file.endswith("tif") else numpy.array(Image.open(file))
    features.append(names["embed"](pixels).tolist())
print(json.dumps(features))
"""
RGB_IMAGES = {"size": 16, "mean": [0.3, 0.5, 0.7], "std": [0.1, 0.3, 0.2]}
LEVELS = {"scaling": "dataset", "kind": "integer", "low": [300] * 13, "high": [2500] * 13}
BANDS = {"size": 16, "mean": [0.4] * 13, "std": [0.2] * 13, "levels": LEVELS}
VIT = BACKBONES["vit"]["args"] | {"depth": 1}
RESNET = {"name": "resnet18", "args": {"layers": [1, 1, 1, 1], "channels": [8, 8, 16, 16]}}


def encoder(architecture, preprocessing):
    made = Encoder.create(EncoderSpec(architecture=architecture, preprocessing=preprocessing))
    generator = torch.Generator().manual_seed(0)
    for value in made.parameters():
        value += 0.05 * torch.randn(value.shape, generator=generator)
    return made


@pytest.mark.slow
@pytest.mark.extended
def test_each_cards_code_gives_embeds_features_without_sslkit(bands, tmp_path):
    photos = write_stripes(
        tmp_path / "photos", per_class=1, size=(32, 47)
    )  # an odd margin, which libraries round apart
    cases = [
        ("transformers", BACKBONES["vit"], RGB_IMAGES),
        (
            "transformers",
            {"name": "vit_tiny_patch16_224", "args": VIT | {"global_pool": "avg", "fc_norm": False}},
            BANDS,
        ),
        ("transformers", {"name": "vit_small_patch14_dinov2", "args": VIT}, RGB_IMAGES | {"crop_mode": "transformers"}),
        ("transformers", {"name": "vit_small_patch14_reg4_dinov2", "args": VIT}, RGB_IMAGES | {"tile": 24}),
        ("transformers", RESNET, RGB_IMAGES | {"size": 40, "crop_pct": 0.875}),
        ("transformers", RESNET | {"name": "resnet50"}, RGB_IMAGES | {"crop_mode": "squash"}),
        ("onnx", {"name": "vit_tiny_patch16_224", "args": VIT}, RGB_IMAGES),
        ("onnx", RESNET | {"cifar_stem": True}, BANDS),
        ("onnx", RESNET, BANDS | {"levels": {"scaling": "image"}}),
        ("timm", RESNET, BANDS),
    ]
    arguments = []
    expected = []
    for number, (format, *spec) in enumerate(cases):
        data = bands if "levels" in spec[1] else photos
        directory = sslkit.export(encoder(*spec), tmp_path / str(number), format=format)
        features, paths = sslkit.embed(encoder(*spec), data)
        if format != "onnx":
            np.testing.assert_allclose(sslkit.embed(directory, data).features, features, atol=1e-5)
        arguments += [directory, paths[0]]
        expected.append(features[0])
    result = subprocess.run([sys.executable, "-c", CARDS, *arguments], check=True, stdout=subprocess.PIPE)
    for reference, actual, case in zip(json.loads(result.stdout), expected, cases, strict=True):
        assert np.dot(reference, actual) / np.linalg.norm(reference) / np.linalg.norm(actual) > 0.9999, case

    features, paths = sslkit.embed(encoder(*cases[6][1:]), photos)
    batch = np.stack([Image.open(path) for path in [*paths, paths[0]]])
    found = onnxruntime.InferenceSession(tmp_path / "6/model.onnx").run(None, {"pixels": batch})[0]
    np.testing.assert_allclose(found, features[[0, 1, 0]], atol=0.01)
    assert str(REPOSITORY).encode() not in (tmp_path / "6/model.onnx").read_bytes()


@pytest.mark.parametrize(
    "architecture",
    [BACKBONES["convnext"], BACKBONES["resnet"], RESNET | {"name": "seresnet18"}, RESNET | {"cifar_stem": True}],
)
def test_what_transformers_lacks_is_refused_by_name(architecture, tmp_path):
    with pytest.raises(sslkit.InputError, match=f"no model like this {architecture['name']}"):
        sslkit.export(encoder(architecture, RGB_IMAGES), tmp_path, format="transformers")


def test_an_export_that_gives_other_features_is_not_written(tmp_path, monkeypatch):
    processor = transformers_export._build_processor_config
    monkeypatch.setattr(
        transformers_export,
        "_build_processor_config",
        lambda preprocessing: processor(preprocessing) | {"image_mean": [0.4] * 3},
    )
    with pytest.raises(sslkit.InputError, match="gives other features"):
        sslkit.export(encoder(BACKBONES["vit"], RGB_IMAGES), tmp_path / "export", format="transformers")
    assert not (tmp_path / "export").exists()


def test_the_card_has_the_method_and_the_scores_but_no_path(run, images, test_images, tmp_path):
    card = (sslkit.export(run, tmp_path, train=images, test=test_images) / "README.md").read_text()
    accuracy = sslkit.probe(run, images, test_images, curve=False)["linear"]["top1"]
    assert "with simclr, on 24 unlabelled images" in card and f"accuracy is {accuracy:.1%}" in card
    assert images.name not in card
