import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pyarrow import parquet
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import sslkit


def test_every_format_holds_the_same_rows(run, images, tmp_path):
    for suffix in ("npz", "parquet", "csv"):
        features, paths = sslkit.embed(run, images, tmp_path / f"x.{suffix}")
    assert paths == [str(path) for path in sorted(images.rglob("*.png"))]
    archive = np.load(tmp_path / "x.npz")
    table = parquet.read_table(tmp_path / "x.parquet").to_pydict()
    _, *rows = csv.reader((tmp_path / "x.csv").read_text().splitlines())
    for stored in (archive, table, {"paths": [row[0] for row in rows], "features": [row[1:] for row in rows]}):
        assert list(stored["paths"]) == paths
        assert np.array_equal(np.array(stored["features"], np.float32), features)


def test_a_csv_never_starts_a_cell_with_a_formula(run, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(images / "down/000.png", '=SUM(1,"2").png')
    sslkit.embed(run, ".", "x.csv")
    assert list(csv.reader(Path("x.csv").read_text().splitlines()))[1][0] == './=SUM(1,"2").png'


def test_an_unreadable_image_is_named_and_left_out(run, images, tmp_path, capsys):
    broken = shutil.copytree(images, tmp_path / "data")
    (broken / "across/000.png").write_bytes(b"")
    features, paths = sslkit.embed(run, broken)
    assert "across/000.png" in capsys.readouterr().err
    assert paths[0].endswith("across/001.png")
    np.testing.assert_allclose(features, sslkit.embed(run, images).features[1:], atol=1e-5)


def test_datasets_and_the_loaded_module_agree_with_files(run, images):
    features, paths = sslkit.embed(run, images)
    np.testing.assert_allclose(sslkit.embed(run, ImageFolder(images)).features, features, atol=1e-5)
    np.testing.assert_allclose(sslkit.embed(run, ImageFolder(images, ToTensor())).features, features, atol=0.02)
    encoder = sslkit.load_encoder(run)
    assert isinstance(encoder, torch.nn.Module)
    np.testing.assert_allclose(encoder(encoder.preprocess(Image.open(paths[5]))[None])[0], features[5], atol=1e-5)


@pytest.mark.download
def test_a_published_timm_model_gives_timms_features(images):
    import timm

    features, paths = sslkit.embed("timm:resnet18.a1_in1k", images)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    np.testing.assert_allclose(model(transform(Image.open(paths[0]))[None])[0].detach(), features[0], atol=1e-4)
