"""Deep pixels, many channels and large images, through every command."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tifffile
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import TensorDataset

import sslkit
from sslkit.data.images.standalone import compute_tile_origins
from sslkit.data.images.statistics import compute_dataset_statistics
from sslkit.data.opening import open_source
from support import (
    METHODS,
    assemble_training,
    assert_identical,
    build_bare_settings,
    build_tiny_settings,
    load_first_samples,
    read_metrics,
    write_bands,
)

WITHOUT_SSLKIT = """
import json, pathlib, runpy, sys
sys.modules["sslkit"] = None
import tifffile, timm
pixels, features = tifffile.imread(sys.argv[1]).transpose(1, 2, 0), []
for directory in map(pathlib.Path, sys.argv[2:]):
    model = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
    preprocess = runpy.run_path(directory / "preprocessing.py")["preprocess"]
    config = json.loads((directory / "preprocessing.json").read_text())
    features.append(model(preprocess(pixels, config)).mean(0).tolist())
print(json.dumps(features))
"""


def read_config(run):
    return yaml.safe_load((run / "config.yaml").read_text())


@pytest.fixture(scope="module")
def band_run(bands, tmp_path_factory):
    return sslkit.pretrain("simclr", bands, tmp_path_factory.mktemp("band run"), set=build_tiny_settings("simclr"))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("channels", "preset"), [(1, "microscopy"), (13, "satellite")])
@pytest.mark.slow
def test_every_method_trains_on_any_channels(method, channels, preset, tmp_path, capsys):
    data = write_bands(tmp_path / "data", channels, per_class=4)
    run = sslkit.pretrain(
        method, data, tmp_path / "run", steps=2, set={"resident": channels == 1} | build_bare_settings(method)
    )
    assert f"Preset: {preset}, because the images have {channels} channel" in capsys.readouterr().out
    view = read_config(run)["views"]["global"]
    assert (view["turn"], view["hue"], view["grey"]) == ([1], 0, [0]) and np.isfinite(read_metrics(run)[-1]["loss"])
    assert sslkit.probe(run, data, data, baseline=False)["linear"]["top1"] == 1


def test_intensity_range_and_statistics_are_numpys(bands):
    pixels = np.stack([tifffile.imread(path) for path in bands.rglob("*.tif")]).swapaxes(0, 1).reshape(13, -1)
    low, high = np.percentile(pixels, [0.01, 99.99], axis=1)
    input_spec = compute_dataset_statistics(open_source(bands)).input_spec
    scaled = (pixels - low[:, None]) / (high - low)[:, None]
    measured = [input_spec.levels.low, input_spec.levels.high, input_spec.mean, input_spec.std]
    np.testing.assert_allclose(measured, [low, high, scaled.mean(1), scaled.std(1)], atol=1e-4)


def test_scaling_is_saved_so_features_depend_on_the_image_alone(band_run, bands, tmp_path):
    (tmp_path / "few").mkdir()
    pixels = tifffile.imread(shutil.copy(bands / "falling/000.tif", tmp_path / "few/a.tif"))
    np.save(tmp_path / "few/b.npy", pixels + 1)
    same, next_level = sslkit.embed(band_run, tmp_path / "few").features
    np.testing.assert_allclose(same, sslkit.embed(band_run, bands).features[0], atol=1e-5)
    assert 1e-4 < np.abs(same - next_level).max() < 0.05
    encoder = sslkit.load_encoder(band_run)
    np.testing.assert_allclose(encoder(encoder.preprocess(tmp_path / "few/a.tif")[None])[0], same, atol=1e-5)


def test_scaling_by_image_ignores_exposure(bands, tmp_path):
    encoder = sslkit.load_encoder(
        sslkit.pretrain("mae", bands, tmp_path, set=build_tiny_settings("mae", data__scaling="image"))
    )
    pixels = tifffile.imread(bands / "rising/000.tif")
    torch.testing.assert_close(encoder.preprocess(pixels * 0.01 + 7), encoder.preprocess(pixels), atol=1e-3, rtol=0)


@pytest.mark.parametrize("resident", [True, False])
def test_nans_in_floats_become_the_channels_mean(resident, tmp_path):
    stack = np.random.default_rng(0).normal(-50, 5, (12, 16, 16, 2))
    stack[:, :4] = np.nan
    stack[0, 9, 9] = np.inf
    stack[1] = np.nan
    np.save(tmp_path / "a.npy", stack)
    run = sslkit.pretrain(
        "dino", tmp_path / "a.npy", tmp_path / "run", set=build_tiny_settings("dino", resident=resident)
    )
    inputs = sslkit.load_encoder(run).preprocess(stack[0])
    assert inputs[:, :4].abs().max() < 1e-6 and inputs[:, 4:].std() == pytest.approx(1, abs=0.15)


@pytest.mark.slow
def test_exports_give_the_features_without_sslkit(band_run, run, bands, tmp_path):
    tiles = {"data.tile": 12}
    exports = [
        sslkit.export(band_run, tmp_path / "a"),
        sslkit.export(band_run, tmp_path / "b", set=tiles),
        sslkit.export(run, tmp_path / "c", data=bands),
    ]
    expected = [
        sslkit.embed(band_run, bands),
        sslkit.embed(band_run, bands, set=tiles),
        sslkit.embed(exports[2], bands),
    ]
    line = [sys.executable, "-c", WITHOUT_SSLKIT, expected[0].paths[0], *exports]
    for reference, actual in zip(json.loads(subprocess.check_output(line)), expected, strict=True):
        np.testing.assert_allclose(reference, actual.features[0], atol=1e-4)


def test_rgb_weights_adapt_to_other_channels(run, bands, tmp_path):
    rgb = sslkit.load_encoder(run)
    for channels in (1, 6):
        data = write_bands(tmp_path / str(channels), channels)
        adapted = sslkit.load_encoder(sslkit.export(run, tmp_path / f"export{channels}", data=data))
        colours = torch.randn(2, min(channels, 3), 16, 16)
        torch.testing.assert_close(adapted(colours.repeat(1, 2, 1, 1)[:, :channels]), rgb(colours.expand(2, 3, 16, 16)))
    assert sslkit.probe(run, bands, set=["data.scaling=dataset"]) == sslkit.probe(
        sslkit.export(run, tmp_path / "fitted", data=bands), bands
    )
    np.testing.assert_allclose(
        sslkit.embed(run, bands / "rising").features, sslkit.embed(run, bands).features[8:], atol=1e-5
    )
    onward = sslkit.pretrain("simclr", bands, tmp_path / "onward", init=run, steps=2)
    assert len(read_config(onward)["run"]["preprocessing"]["levels"]["low"]) == 13


def test_unlike_images_are_refused_by_name(band_run, bands, images, tmp_path):
    mixed = shutil.copytree(bands, tmp_path / "mixed")
    for outlier, reason in [
        (np.ones((20, 24, 4), np.uint16), "4 channels"),
        (np.ones((20, 24, 13), np.uint8), "uint8"),
    ]:
        np.save(mixed / "rising/odd.npy", outlier)
        with pytest.raises(sslkit.InputError, match=f"odd.npy is unlike.*{reason}"):
            sslkit.pretrain("simclr", mixed, tmp_path / "run")
    with pytest.raises(sslkit.InputError, match="3 channels, not 13"):
        sslkit.embed(band_run, images)
    with pytest.raises(sslkit.InputError, match="3 channels, not 13"):
        sslkit.pretrain("simclr", bands, tmp_path / "run", val=images)
    assert not (tmp_path / "run").exists()


def test_only_8_bit_images_are_photos(run, images, tmp_path):
    photos = shutil.copytree(images, tmp_path / "photos")
    grey = np.array(Image.open(images / "down/000.png"))[..., 0]
    Image.fromarray(grey).save(photos / "grey8.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(photos / "grey16.png")
    assert compute_dataset_statistics(open_source(photos)).is_8_bit
    np.testing.assert_allclose(*sslkit.embed(run, photos).features[-2:], atol=0.02)
    levels = torch.randint(256, (8, 3, 16, 16))
    assert compute_dataset_statistics(open_source(TensorDataset(levels / 255))).is_8_bit
    assert not compute_dataset_statistics(open_source(TensorDataset(levels / 4095))).is_8_bit
    assert not compute_dataset_statistics(open_source(write_bands(tmp_path / "stains", 3, dtype=np.uint8))).is_8_bit
    fine = TensorDataset(torch.rand(8, 3, 16, 16))
    assert sslkit.load_encoder(
        sslkit.pretrain("simclr", fine, tmp_path / "onward", init=run, steps=1)
    ).spec.preprocessing.levels
    bright, brighter = (sslkit.embed(run, TensorDataset(fine.tensors[0] * scale)).features for scale in (16, 64))
    np.testing.assert_allclose(bright, brighter, atol=1e-4)
    with pytest.raises(sslkit.InputError, match="normalisation"):
        sslkit.embed(run, TensorDataset(levels / 128 - 1))


@given(st.integers(1, 99), st.integers(1, 99), st.integers(8, 40))
def test_the_fewest_tiles_cover_an_image(height, width, tile):
    covered = np.zeros((height, width), bool)
    corners = compute_tile_origins((height, width), tile)
    for top, left in corners:
        assert covered[top : top + tile, left : left + tile].shape == (min(tile, height), min(tile, width))
        covered[top : top + tile, left : left + tile] = True
    assert covered.all() and len(corners) == -(-height // tile) * -(-width // tile)


@pytest.fixture(scope="module")
def fields(tmp_path_factory):
    """Noisy background, with stripes of period 8 in the top row of tiles. The last image is blank."""
    directory = tmp_path_factory.mktemp("fields")
    generator = np.random.default_rng(0)
    for index in range(4):
        field = generator.normal(200, 15, (64, 96))
        field[:32] += (index < 3) * (1 + np.sin(np.arange(96) * np.pi / 4)) * np.linspace(300, 1000, 96)
        tifffile.imwrite(directory / f"{index}.tif", field.astype(np.uint16))
    (directory / "t.csv").write_text(
        "path,file,=note\n" + "".join(f"{index}.tif,A{index},=1+1\n" for index in range(4))
    )
    return directory


@pytest.mark.parametrize("resident", [True, False])
def test_training_sees_tiles_at_native_scale_and_no_blank_one(resident, fields, capsys):
    settings = build_tiny_settings(
        "mae", image_size=32, data__tile=32, resident=resident, batch_size=24, views__global__turn=0
    )
    trainer, loader = assemble_training(
        "mae", fields, settings | {"views.global.scale": [1, 1], "views.global.ratio": [1, 1]}
    )
    views = load_first_samples(trainer, loader).build_views(slice(None))["global"].inputs
    assert len(views) == 24 and "skipping" not in capsys.readouterr().err
    assert (torch.fft.rfft(views.mean((1, 2))).abs()[:, 1:].argmax(1) + 1 == 32 // 8).all()
    with pytest.raises(sslkit.InputError, match=r"data\.blank"):
        load_first_samples(*assemble_training("mae", fields, settings | {"data.blank": 5}))


def test_embed_covers_each_image_and_carries_the_table(fields, tmp_path):
    run = sslkit.pretrain("simclr", fields / "t.csv", tmp_path / "run", steps=2, set={"data.tile": 32})
    pooled = sslkit.embed(run, fields / "t.csv", tmp_path / "a.csv")
    tiles = sslkit.embed(run, fields / "t.csv", tmp_path / "b.npz", per_tile=True)
    np.testing.assert_allclose(tiles.features.reshape(4, 6, -1).mean(1), pooled.features, atol=1e-5)
    encoder = sslkit.load_encoder(run)
    saved = np.load(tmp_path / "b.npz")
    top = saved["tile_top"][8]
    left = saved["tile_left"][8]
    alone = encoder(encoder.preprocess(tifffile.imread(saved["paths"][8])[top : top + 32, left : left + 32])[None])
    np.testing.assert_allclose(alone[0], saved["features"][8], atol=1e-4)
    assert (top, left, saved["file"][8]) == (0, 64, "A1")
    header, first, *_ = (tmp_path / "a.csv").read_text().splitlines()
    assert '"\'=note"' in header and '"A0","\'=1+1"' in first
    before = (fields / "t.csv").read_bytes()
    with pytest.raises(sslkit.InputError, match="the data itself"):
        sslkit.embed(run, fields / "t.csv", fields / "t.csv")
    assert (fields / "t.csv").read_bytes() == before


def test_an_encoder_remembers_its_channels_and_their_order(bands, tmp_path):
    rows = []
    for index, path in enumerate(sorted(bands.rglob("*.tif"))):
        for name, plane in zip(("gfp", "dapi"), tifffile.imread(path)[::12], strict=True):
            tifffile.imwrite(tmp_path / f"{index:02d}_{name}.tif", plane)
        rows.append(f"{index:02d}_gfp.tif,{index:02d}_dapi.tif\n")
    (tmp_path / "t.csv").write_text("GFP,DAPI\n" + "".join(rows))
    run = sslkit.pretrain("mae", tmp_path, tmp_path / ".run", steps=2, set=["data.channel_pattern=_([a-z]+)"])
    assert_identical(sslkit.embed(run, tmp_path / "t.csv").features, sslkit.embed(run, tmp_path).features)
