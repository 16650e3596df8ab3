"""Windows of large images equal the same part of the image as it was written."""

import json

import h5py
import numpy as np
import pytest
import rasterio
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st
from rasterio import Affine

import sslkit
from scenes import use_small_windows, write_geotiff, write_ome_zarr, write_plate
from sslkit.data.images.decode_options import DecodeError, DecodeOptions
from sslkit.data.images.rasters import Window
from sslkit.data.images.standalone import fill_invalid
from sslkit.data.opening import open_source
from sslkit.data.workers import map_in_workers
from sslkit.evaluation.image_hashes import hash_pixels, hash_raster

PIXELS = np.random.default_rng(0).integers(1, 4000, (150, 200, 5), np.uint16)
PLANES = PIXELS.transpose(2, 0, 1)


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("scene/pixels", data=PLANES, chunks=(1, 32, 32), compression="gzip")


def write_pyramid(path):
    with tifffile.TiffWriter(path, ome=True) as file:
        options = {"tile": (32, 32), "compression": "zlib", "photometric": "minisblack"}
        file.write(PLANES, subifds=1, metadata={"axes": "CYX"}, **options)
        file.write(PLANES[:, ::2, ::2], subfiletype=1, **options)


WRITERS = {
    "tiled.tif": lambda path: write_geotiff(path, PIXELS, tiled=True, blockxsize=32, blockysize=32, compress="deflate"),
    "striped.tif": lambda path: write_geotiff(path, PIXELS),
    "by-band.tif": lambda path: write_geotiff(path, PIXELS, interleave="band"),
    "pyramid.ome.tif": write_pyramid,
    "scene.jp2": lambda path: write_geotiff(path, PIXELS, driver="JP2OpenJPEG", reversible=True, quality=100),
    "version-2.zarr": lambda path: write_ome_zarr(path, PLANES, zarr_format=2),
    "version-3.ome.zarr": lambda path: write_ome_zarr(path, PLANES),
    "scene.h5": write_hdf5,
}


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    use_small_windows(monkeypatch)


@pytest.mark.parametrize("name", WRITERS)
def test_a_window_has_the_written_pixels(name, tmp_path):
    WRITERS[name](tmp_path / name)
    raster = open_source(tmp_path / name).open_raster(0)
    assert raster.is_windowed

    @given(st.integers(0, 149), st.integers(0, 199), st.integers(1, 90), st.integers(1, 90))
    def check_window(top, left, height, width):
        window = raster.clip(Window(top, left, height, width))
        np.testing.assert_array_equal(raster.read(window), PIXELS[window.slices], strict=True)

    check_window()
    assert hash_raster(raster) == hash_pixels(PIXELS)
    windows = list(raster.iterate_windows((50, 70)))
    for window, pixels in zip(windows, map_in_workers(raster.read, windows, 2), strict=True):  # forked with it open
        np.testing.assert_array_equal(pixels, PIXELS[window.slices])
    selected = open_source(tmp_path, DecodeOptions(channels=(3, 1)))
    np.testing.assert_array_equal(selected.read(0), PIXELS[..., [3, 1]])


@pytest.mark.parametrize("kind", ["nodata", "mask", "alpha", "float"])
def test_invalid_pixels_are_the_same_by_window_as_whole_and_as_packed(kind, tmp_path):
    path = tmp_path / "scene.tif"
    pixels = PIXELS.astype(np.float32 if kind == "float" else np.uint16)
    pixels[100:, :70] = 0
    if kind == "alpha":
        pixels = pixels[..., :4]
        pixels[..., 3] = 65535 * (pixels[..., 0] > 0)
    options = {"mask": {}, "alpha": {"photometric": "RGB", "alpha": "YES"}}.get(kind, {"nodata": 0})
    write_geotiff(path, pixels, **options)
    if kind == "mask":
        with rasterio.open(path, "r+") as dataset:
            dataset.write_mask(pixels[..., 0] > 0)
    source = open_source(path)
    expected = fill_invalid(source.read(0))
    assert np.isnan(expected[100:, :70]).all() and np.isfinite(expected[:100]).all()
    for _ in range(2):  # the second time compares the pack with its source
        path.touch()
        pack = sslkit.pack(path, tmp_path / "pack")
    for raster in (source.open_raster(0), open_source(pack).open_raster(0)):
        assert raster.is_windowed
        for window in raster.iterate_windows():
            np.testing.assert_array_equal(fill_invalid(raster.read(window)), expected[window.slices])
        assert hash_raster(raster) == hash_pixels(source.read(0))


@pytest.mark.parametrize("scaling", ["auto", "image", "dataset"])
def test_features_by_window_equal_those_of_the_decoded_array(scaling, teacher, tmp_path):
    pixels = PIXELS // np.linspace(1, 9, 200).astype(np.uint16)[:, None]  # no window has the image's range
    write_geotiff(tmp_path / "scene.tif", pixels, tiled=True, blockxsize=32, blockysize=32)
    np.save(tmp_path / "scene.npy", pixels[None])
    settings = {"data.tile": 16, "data.scaling": scaling}
    encoder = sslkit.export(
        teacher, tmp_path / "export", set=settings, data=None if scaling == "auto" else tmp_path / "scene.npy"
    )
    for per_tile in (False, True):
        actual, expected = (
            sslkit.embed(encoder, tmp_path / name, per_tile=per_tile) for name in ("scene.tif", "scene.npy")
        )
        np.testing.assert_allclose(actual.features, expected.features, atol=1e-5)
    with rasterio.open(tmp_path / "scene.tif") as dataset:
        centres = dataset.xy(np.add(actual.columns["tile_top"], 8), np.add(actual.columns["tile_left"], 8), offset="ul")
    np.testing.assert_allclose([actual.columns["tile_x"], actual.columns["tile_y"]], centres)
    assert set(actual.columns["crs"]) == {"EPSG:32633"}
    assert "crs" not in expected.columns


def test_band_files_are_resampled_to_the_finest_grid(tmp_path):
    for band, step in (("B1", 5), ("B2", 1), ("B3", 2)):
        write_geotiff(tmp_path / f"scene_{band}.tif", PIXELS[::step, ::step, :1], pixel_size=10 * step)
    source = open_source(tmp_path, DecodeOptions(channel_pattern=r"_(B\d)"))
    expected = []
    for band in ("B1", "B2", "B3"):
        with rasterio.open(tmp_path / f"scene_{band}.tif") as dataset:
            expected.append(dataset.read(1, out_shape=(150, 200)))
    window = Window(33, 47, 60, 71)
    np.testing.assert_array_equal(source.open_raster(0).read(window), np.dstack(expected)[window.slices])
    np.testing.assert_array_equal(source.read(0), np.dstack(expected))
    assert source.get_path(0).name == "scene_B2.tif"

    with rasterio.open(tmp_path / "scene_B3.tif", "r+") as dataset:
        dataset.transform = Affine.translation(500, 0) @ dataset.transform
    with pytest.raises(DecodeError, match="does not cover the same area"):
        source.read(0)


def test_a_plate_has_a_row_for_each_field(tmp_path):
    write_plate(tmp_path / "p1.ome.zarr", {"A/1": [PLANES, PLANES + 1], "B/2": [PLANES + 2]})
    for location in (tmp_path, tmp_path / "p1.ome.zarr"):
        source = open_source(location, DecodeOptions(channels=("stain 2",)))
        assert source.table.to_pydict() == {"plate": ["p1"] * 3, "well": ["A1", "A1", "B2"], "field": ["0", "1", "0"]}
        np.testing.assert_array_equal(source.read(2), PIXELS[..., 2:3] + 2)
    stamp = source.compute_stamp()
    zarr.open_array(tmp_path / "p1.ome.zarr/B/2/0/0")[..., :4, :4] = 7
    assert source.compute_stamp() != stamp


def test_an_hdf5_file_holds_a_collection_with_its_columns(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        for split in ("train", "test"):
            file[f"{split}/images"] = np.stack([PIXELS[:20, :20] + index for index in range(3)])
            file[f"{split}/label"] = ["a", "b", "a"]
        file["stack"] = np.zeros((40, 20, 20))
    source = open_source(f"{tmp_path}/data.h5:train/images")
    assert source.read_labels() == ["a", "b", "a"]
    np.testing.assert_array_equal(source.read(2), PIXELS[:20, :20] + 2)
    with pytest.raises(sslkit.InputError, match="Choose one"):
        open_source(tmp_path / "data.h5")
    with pytest.raises(sslkit.InputError, match=r"data\.axes"):
        open_source(f"{tmp_path}/data.h5:stack")
    assert len(open_source(f"{tmp_path}/data.h5:stack", DecodeOptions(axes="YX"))) == 40


def test_a_file_cannot_run_code_or_name_other_files(tmp_path):
    zarr.create_array(tmp_path / "pickled.zarr", data=PLANES, zarr_format=2)
    metadata = json.loads((tmp_path / "pickled.zarr/.zarray").read_text())
    (tmp_path / "pickled.zarr/.zarray").write_text(json.dumps(metadata | {"filters": [{"id": "pickle"}]}))
    with pytest.raises(DecodeError, match=r"(?i)pickle"):
        open_source(tmp_path / "pickled.zarr").read(0)
    (tmp_path / "virtual.jp2").write_text(
        '<VRTDataset rasterXSize="8" rasterYSize="8"><VRTRasterBand band="1"/></VRTDataset>'
    )
    with pytest.raises(DecodeError):
        open_source(tmp_path / "virtual.jp2").read(0)
    with h5py.File(tmp_path / "external.h5", "w") as file:
        file.create_dataset("pixels", (8, 8), np.uint8, external=[(str(tmp_path / "virtual.jp2"), 0, 64)])
    with pytest.raises(sslkit.InputError, match="no dataset of images"):
        open_source(tmp_path / "external.h5")


def test_the_pixel_limit_applies_to_what_is_decoded_at_once(teacher, tmp_path):
    profile = {"width": 30_000, "height": 30_000, "count": 1, "dtype": "uint8", "tiled": True, "sparse_ok": True}
    rasterio.open(tmp_path / "huge.tif", "w", transform=Affine.scale(10), **profile).close()
    assert open_source(tmp_path).open_raster(0).read(Window(29_000, 29_000, 8, 8)).shape == (8, 8, 1)
    with pytest.raises(sslkit.InputError, match=r"Set data\.tile"):
        sslkit.embed(teacher, tmp_path)
