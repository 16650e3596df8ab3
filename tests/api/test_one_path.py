"""A sample's features depend on that sample and the encoder alone, through every command, export and source."""

import json
import runpy
from io import BytesIO
from tarfile import TarFile, TarInfo

import numpy as np
import pytest
import tifffile
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from timm.models import adapt_input_conv

import sslkit
from sslkit.data.images import standalone
from sslkit.pipeline.images import evaluator
from support import build_tiny_settings, write_bands

SHAPE = 20, 24
KINDS = {
    "8-bit": lambda values: (values[..., :3] * 255).astype(np.uint8),
    "8-bit grey": lambda values: (values[..., :1] * 255).astype(np.uint8),
    "8-bit in 16": lambda values: (values[..., :3] * 255).astype(np.uint16) * 257,
    "16-bit": lambda values: (values[..., :3] * 65535).astype(np.uint16),
    "12-bit grey": lambda values: (values[..., :1] * 4095).astype(np.uint16),
    "unit float": lambda values: values[..., :3].astype(np.float32),
    "float": lambda values: (values[..., :3] * 900 + 7).astype(np.float32),
    "13 bands": lambda values: (values * 4095).astype(np.uint16),
}


def write_tiff(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    photometric = "rgb" if pixels.shape[2] == 3 else "minisblack"
    tifffile.imwrite(
        path, pixels.squeeze(), photometric=photometric, planarconfig="contig" if pixels.shape[2] > 1 else None
    )


@pytest.fixture(scope="module")
def band_run(bands, tmp_path_factory):
    return sslkit.pretrain(
        "simclr", bands, tmp_path_factory.mktemp("band run"), set=build_tiny_settings("simclr", "resnet")
    )


@pytest.fixture(scope="module")
def exports(run, band_run, tmp_path_factory):
    return {path: sslkit.export(path, tmp_path_factory.mktemp("export")) for path in (run, band_run)}


def capture_probe_features(encoder, directory):
    captured = []
    load_or_extract_features = evaluator.load_or_extract_features
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            evaluator,
            "load_or_extract_features",
            lambda *args: captured.append(load_or_extract_features(*args)) or captured[-1],
        )
        sslkit.probe(encoder, directory, probes="knn", baseline=False, curve=False)
    return captured[0][0].values[0]


@pytest.mark.parametrize("kind", [*KINDS, "13 bands, own encoder"])
@settings(max_examples=2)
@given(seed=st.integers(0, 1000), brightness=st.floats(0.05, 1))
def test_every_route_gives_the_same_features(kind, seed, brightness, run, band_run, exports, tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    generator = np.random.default_rng(seed)
    path = band_run if kind.endswith("encoder") else run
    convert = KINDS[kind.partition(",")[0]]
    pixels = convert(generator.random((*SHAPE, 13)) * brightness)
    write_tiff(directory / "alone/0.tif", pixels)
    write_tiff(directory / "set/a/0.tif", pixels)
    for index in range(1, 6):
        write_tiff(directory / f"set/{'ab'[index % 2]}/{index}.tif", convert(generator.random((*SHAPE, 13))))
    np.save(directory / "array.npy", pixels[None])
    (directory / "table.csv").write_text("path\nalone/0.tif\n")
    with TarFile(directory / "shard.tar", "w") as archive:
        content = (directory / "alone/0.tif").read_bytes()
        member = TarInfo("0.tif")
        member.size = len(content)
        archive.addfile(member, BytesIO(content))

    encoder = sslkit.load_encoder(path)
    expected = encoder(encoder.preprocess(directory / "alone/0.tif")[None])[0]
    sources = [directory / name for name in ("alone", "set", "array.npy", "table.csv", "shard.tar")]
    sources += [sslkit.pack(directory / "alone", directory / "pack"), [pixels]]
    routes = [sslkit.embed(path, source).features[0] for source in sources]
    routes += [sslkit.embed(exports[path], directory / "set").features[0], encoder(encoder.preprocess(pixels)[None])[0]]
    routes.append(capture_probe_features(path, directory / "set")[0])
    for features in routes:
        np.testing.assert_allclose(features, expected, atol=1e-5)

    preprocess = runpy.run_path(exports[path] / "preprocessing.py")["preprocess"]
    inputs = preprocess(pixels, json.loads((exports[path] / "preprocessing.json").read_text()))
    exported = timm.create_model(f"local-dir:{exports[path]}", pretrained=True).eval()(inputs)[0]
    # torch's 8-bit resize rounds a few pixels differently from Pillow's.
    assert (exported - expected).norm() <= (0.005 if "8-bit" in kind else 1e-5) * expected.norm()


@pytest.mark.parametrize("channels", [1, 2, 4, 13])
def test_mixing_channels_equals_timms_adapted_convolution(channels):
    mean = (0.4, 0.5, 0.6)
    std = (0.2, 0.3, 0.25)
    pixels = np.random.default_rng(0).integers(4096, size=(8, 8, channels), dtype=np.uint16)
    low, high = np.percentile(pixels, (0.01, 99.99), axis=(0, 1))
    standardised = torch.from_numpy(((pixels - low) / (high - low) - np.mean(mean)) / np.mean(std)).permute(2, 0, 1)
    mixed = torch.from_numpy((standalone.to_encoder_range(pixels, mean, std) - mean) / std).permute(2, 0, 1)
    weight = torch.randn(5, 3, 3, 3, dtype=torch.float64)
    expected = torch.conv2d(standardised, adapt_input_conv(channels, weight.clone()), padding=1)
    torch.testing.assert_close(torch.conv2d(mixed, weight, padding=1), expected, atol=1e-4, rtol=0)


def test_a_fine_tuned_model_reads_16_bit_copies_as_the_originals_and_refuses_other_kinds(
    run, images, test_images, bands, tmp_path
):
    for path in test_images.rglob("*.png"):
        deep = np.array(Image.open(path)).astype(np.uint16) * 257
        write_tiff(tmp_path / "deep" / path.relative_to(test_images).with_suffix(".tif"), deep)
    options = {"out": tmp_path / "tuned", "steps": 4, "set": {"runtime.report": False}}
    scores = [sslkit.finetune(run, images, test, **options)["finetuned"] for test in (test_images, tmp_path / "deep")]
    assert scores[0] == scores[1]
    original, deep = (sslkit.predict(tmp_path / "tuned", data) for data in (test_images, tmp_path / "deep"))
    assert original["predicted down"] == deep["predicted down"]
    with pytest.raises(sslkit.InputError, match="13 channels, not 3"):
        sslkit.predict(tmp_path / "tuned", bands)


def test_probe_refuses_training_and_test_data_of_different_kinds(run, bands, tmp_path):
    with pytest.raises(sslkit.InputError, match=r"13-channel raster.*4-channel raster"):
        sslkit.probe(run, bands, write_bands(tmp_path, channels=4))


@pytest.mark.parametrize("selection", [[4, 3, 2], ["B5", "b4", "B3"]])
def test_selected_bands_are_saved_with_the_encoder(selection, bands, tmp_path):
    names = [f"B{number}" for number in range(1, 14)]
    for path in bands.rglob("*.tif"):
        stack = tifffile.imread(path)
        relative = path.relative_to(bands)
        for name, array, channel_names in (("all", stack, names), ("three", stack[[4, 3, 2]], names[:3])):
            (tmp_path / name / relative).parent.mkdir(parents=True, exist_ok=True)
            metadata = {"axes": "CYX", "Channel": {"Name": channel_names}}
            tifffile.imwrite(tmp_path / name / relative, array, ome=True, photometric="minisblack", metadata=metadata)
    selected = sslkit.pretrain(
        "mae", tmp_path / "all", tmp_path / "a", set=build_tiny_settings("mae", data__channels=selection)
    )
    control = sslkit.pretrain("mae", tmp_path / "three", tmp_path / "b", set=build_tiny_settings("mae"))
    expected = sslkit.embed(control, tmp_path / "three").features
    pack = sslkit.pack(tmp_path / "all", tmp_path / "pack", set={"data.channels": selection})
    for encoder, data in [(selected, "all"), (sslkit.export(selected, tmp_path / "export"), "all"), (selected, pack)]:
        np.testing.assert_array_equal(sslkit.embed(encoder, tmp_path / data).features, expected)
    np.testing.assert_array_equal(
        sslkit.embed(selected, tmp_path / "three", set=["data.channels=null"]).features, expected
    )
    np.testing.assert_array_equal(
        sslkit.embed(control, tmp_path / "all", set={"data.channels": selection}).features, expected
    )
    with pytest.raises(sslkit.InputError, match=r"selects band (4|B5), but its bands are 0 to 2"):
        sslkit.embed(selected, tmp_path / "three")
