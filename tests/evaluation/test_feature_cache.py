import os
import shutil

import numpy as np
import pytest
from PIL import Image

import sslkit
from sslkit.evaluation import feature_cache


@pytest.fixture
def passes(tmp_path, monkeypatch):
    """How many encoders each pass over the images was for."""
    counts = []
    extract = feature_cache.extract_features
    monkeypatch.setenv("SSLKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        feature_cache,
        "extract_features",
        lambda encoders, *rest, **more: counts.append(len(encoders)) or extract(encoders, *rest, **more),
    )
    return counts


def probe(encoder, data, **options):
    return sslkit.probe(encoder, data, probes="knn", curve=False, **options)


def test_only_what_has_changed_is_embedded_again(run, images, tmp_path, passes, capsys):
    data = shutil.copytree(images, tmp_path / "data")
    encoder = sslkit.load_encoder(run)
    (data / "down/broken.png").write_bytes(b"no")
    Image.new("RGB", (20, 20), "red").save(edited := data / "down/edited.bmp")
    assert probe(encoder, data) == probe(run, data) and passes == [2]
    assert capsys.readouterr().err.count("broken.png") == 2

    next(encoder.parameters())[0] *= 1.001
    probe(encoder, data)
    probe(f"{run}@24", data)
    probe(run, data, features="patches", blocks=2)
    assert passes == [2, 1, 2, 2]

    before = edited.stat()
    Image.new("RGB", (20, 20), "blue").save(edited)
    os.utime(edited, ns=(before.st_atime_ns, before.st_mtime_ns))
    expected = probe(run, data)
    for file in (tmp_path / "cache/features").glob("*.npy"):
        file.write_bytes(file.read_bytes()[:200])
    assert probe(run, data) == expected and passes[4:] == [2, 2]


def test_a_dataset_is_never_cached_and_an_unwritable_cache_costs_nothing(run, images, tmp_path, passes, capsys):
    pairs = [(np.array(Image.open(file)), file.parent.name) for file in sorted(images.rglob("*.png"))]
    assert probe(run, pairs) == probe(run, pairs) and passes == [2, 2]
    (tmp_path / "cache").write_text("in the way")
    assert probe(run, images) == probe(run, pairs)
    assert "not cached" in capsys.readouterr().err


def test_the_oldest_features_are_evicted(run, images, tmp_path, passes, monkeypatch):
    monkeypatch.setattr(feature_cache, "MAX_BYTES", 4000)
    for size in (16, 24, 32, 24):
        probe(f"{run}@{size}", images, baseline=False)
    assert len(passes) == 3 and len(list((tmp_path / "cache/features").iterdir())) == 4
