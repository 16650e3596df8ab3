import json
import subprocess
import sys

import numpy as np
import pytest

import sslkit
from support import build_tiny_settings, snapshot_directory, write_stripes

STOCK_TIMM = """
import json, sys
sys.modules["sslkit"] = None
import timm, torch
from PIL import Image
features = []
for directory in sys.argv[2:]:
    model = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    features.append(model(transform(Image.open(sys.argv[1]).convert("RGB"))[None])[0].tolist())
print(json.dumps(features))
"""


@pytest.mark.slow
def test_stock_timm_gives_embeds_features_from_an_image_file(images, tmp_path):
    photos = write_stripes(tmp_path / "photos", per_class=2, size=(170, 231))
    runs = [
        ("simclr", images, {}),
        ("mae", images, {}),
        ("dino", images, {"backbone": "vit_tiny_patch16_224", "backbone.args.depth": 2}),
        ("swav", images, {"backbone": "convnext_atto"}),
        ("context", images, {"backbone": "resnet18"}),
        ("simclr", photos, {"backbone": "efficientnet_b0"}),  # large enough for a centre crop
    ]
    exports = []
    expected = []
    for index, (method, data, settings) in enumerate(runs):
        run = sslkit.pretrain(method, data, tmp_path / f"run{index}", steps=2, batch_size=4, set=settings)
        exports.append(sslkit.export(run, tmp_path / f"export{index}"))
        features, paths = sslkit.embed(run, photos)
        assert np.array_equal(sslkit.embed(exports[-1], photos).features, features)
        expected.append(features[0])
    result = subprocess.run([sys.executable, "-c", STOCK_TIMM, paths[0], *exports], check=True, stdout=subprocess.PIPE)
    for reference, actual in zip(json.loads(result.stdout), expected, strict=True):
        np.testing.assert_allclose(reference, actual, atol=1e-4 * np.abs(actual).max())


def test_the_cifar_stem_is_refused_by_name(images, tmp_path):
    run = sslkit.pretrain("simclr-cifar10", images, tmp_path / "run", steps=1, batch_size=2)
    with pytest.raises(sslkit.InputError, match="cifar_stem"):
        sslkit.export(run, tmp_path / "export")
    assert not (tmp_path / "export").exists()


def test_repeats_are_harmless_and_other_files_are_never_replaced(run, images, tmp_path):
    directory = sslkit.export(run, tmp_path / "export")
    before = snapshot_directory(directory)
    sslkit.export(run, directory)
    other = sslkit.pretrain("simclr", images, tmp_path / "other", set=build_tiny_settings("simclr", "resnet", seed=1))
    for target in (directory, other):
        with pytest.raises(sslkit.InputError, match="already holds other files"):
            sslkit.export(other, target)
    assert snapshot_directory(directory) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda actual: actual.update(format_version=3), "newer sslkit"),
        (lambda actual: actual["encoder"]["architecture"]["args"].update(layers=[2, 1, 1, 1]), "do not fit"),
        (lambda actual: actual["encoder"]["architecture"]["args"].update(checkpoint_path="x.pt"), "damaged"),
        (lambda actual: actual["encoder"]["architecture"].update(name="hf-hub:a/resnet18"), "Unknown backbone"),
    ],
)
def test_an_export_that_is_inconsistent_is_refused(change, message, run, tmp_path):
    config = json.loads((sslkit.export(run, tmp_path) / "config.json").read_text())
    change(config["sslkit"])
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(sslkit.InputError, match=message):
        sslkit.load_encoder(tmp_path)
