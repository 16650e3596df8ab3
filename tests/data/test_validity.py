"""Rasters read as GDAL reads them."""

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image

import sslkit
from sslkit.data.images.decode_options import DecodeError, DecodeOptions
from sslkit.data.images.decoding import decode_image
from sslkit.data.images.standalone import fill_invalid
from sslkit.data.labels.masks import VOID, MaskClasses, Masks, choose_mask_values
from sslkit.data.opening import open_source
from support import build_tiny_settings

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning", "ignore:Use `@` matmul")
VALUES = np.random.default_rng(0).integers(1, 200, (4, 40, 48))


def write_raster(path, values, mask=None, **profile):
    bands, height, width = values.shape
    profile |= {"width": width, "height": height, "count": bands, "dtype": values.dtype, "photometric": "minisblack"}
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), rasterio.open(path, "w", "GTiff", **profile) as raster:
        raster.write(values)
        raster.descriptions = [f"B{band + 1}" for band in range(bands)]
        if mask is not None:
            raster.write_mask(mask)
    return path


@pytest.mark.parametrize("bands", [1, 4])
@pytest.mark.parametrize(
    ("dtype", "nodata", "profile"),
    [
        ("uint8", 255, {}),
        ("uint16", 0, {"interleave": "band"}),
        ("uint16", 65535, {"compress": "deflate", "tiled": True}),
        ("int16", -9999, {}),
        ("int32", -(2**31), {}),
        ("float32", float(np.finfo(np.float32).min), {}),
        ("float32", -9999.9, {}),
        ("float64", float(np.finfo(np.float64).min), {}),
        ("float32", np.nan, {"compress": "lerc", "interleave": "band"}),
        ("float32", np.nan, {"compress": "lerc_zstd", "tiled": True, "blockxsize": 32, "blockysize": 32}),
        ("uint16", None, {}),
    ],
)
def test_validity_and_type_are_gdals(dtype, nodata, profile, bands, tmp_path):
    values = VALUES[:bands].astype(dtype)
    mask = None
    if nodata is None:
        mask = VALUES[0] > 50
    else:
        values[:, 3:35, 5:9] = nodata
    path = write_raster(tmp_path / "a.tif", values, mask, nodata=nodata, **profile)
    with rasterio.open(path) as raster:
        expected = raster.read(masked=True).transpose(1, 2, 0)
    pixels = decode_image(path.read_bytes(), DecodeOptions())
    assert pixels.dtype == ("float32" if dtype.startswith("float") else dtype)
    assert expected.mask.any()
    np.testing.assert_array_equal(fill_invalid(pixels), expected.astype(float).filled(np.nan))


def test_bands_are_selected_by_gdals_descriptions(tmp_path):
    path = write_raster(tmp_path / "a.tif", VALUES.astype(np.uint16))
    np.testing.assert_array_equal(
        decode_image(path.read_bytes(), DecodeOptions(bands=["B4", "0"])), VALUES[[3, 0]].transpose(1, 2, 0)
    )


def test_invalid_values_never_reach_features_and_survive_packing(tmp_path):
    runs = []
    for nodata in (0, 60000):
        directory = tmp_path / str(nodata)
        directory.mkdir()
        for index in range(8):
            values = np.roll(VALUES, index, 1).astype(np.uint16)
            values[:, : 2 * index] = nodata
            write_raster(directory / f"{index}.tif", values, nodata=nodata)
        runs.append(sslkit.pretrain("mae", directory, tmp_path / f"run {nodata}", set=build_tiny_settings("mae")))
    expected = sslkit.embed(runs[0], tmp_path / "0").features
    np.testing.assert_array_equal(sslkit.embed(runs[1], tmp_path / "60000").features, expected)
    np.testing.assert_array_equal(
        sslkit.embed(runs[0], sslkit.pack(tmp_path / "60000", tmp_path / "pack")).features, expected
    )
    shrunk = open_source(sslkit.pack(tmp_path / "60000", tmp_path / "small", side=20)).read(7)
    assert shrunk.dtype == np.uint16 and shrunk.mask[0].all() and shrunk.max() < 200


def test_transparency_never_changes_the_channel_count_and_a_fourth_band_stays(tmp_path):
    pixels = VALUES.transpose(1, 2, 0).astype(np.uint8)
    for directory in ("alpha", "band"):
        (tmp_path / directory).mkdir()
        for index in range(8):
            tile = pixels.copy()
            if directory == "alpha":
                tile[..., 3] = 255
            tile[: 6 * index] = 0  # the last tile is blank
            tifffile.imwrite(
                tmp_path / directory / f"{index}.tif", tile, photometric="rgb", extrasamples=["unassalpha"]
            )
    source = open_source(tmp_path / "alpha")
    assert {source.read(index).shape[2] for index in range(8)} == {3}
    assert (source.read(1)[:6] == 255).all() and np.array_equal(source.read(1)[6:], pixels[6:, :, :3])
    run = sslkit.pretrain("mae", tmp_path / "band", tmp_path / "run", set=build_tiny_settings("mae"))
    assert sslkit.load_encoder(run).spec.preprocessing.channels == 4
    assert len(sslkit.embed(run, tmp_path / "band").paths) == 8


def test_a_lookup_table_does_not_change_a_channel_file(tmp_path):
    planes = VALUES[:2].astype(np.uint8)
    green = np.outer([0, 257, 0], np.arange(256)).astype(np.uint16)
    tifffile.imwrite(tmp_path / "a_dapi.tif", planes[0])
    tifffile.imwrite(tmp_path / "a_gfp.tif", planes[1], photometric="palette", colormap=green)
    source = open_source(tmp_path, DecodeOptions(channel_pattern=r"_(\w+)\.tif"))
    np.testing.assert_array_equal(source.read(0), planes.transpose(1, 2, 0))


@pytest.mark.parametrize("pattern", [None, r"_c(\d)"])
def test_a_multi_file_ome_tiff_is_one_image(pattern, tmp_path):
    planes = VALUES[:2].astype(np.uint16)
    for field in range(2):
        names = [f"f{field}_c{channel}.ome.tif" for channel in range(2)]
        uuids = [f"urn:uuid:00000000-0000-0000-0000-0000000000{field}{channel}" for channel in range(2)]
        parts = "".join(
            f'<TiffData FirstC="{channel}" IFD="0" PlaneCount="1"><UUID FileName="{name}">{uuid}</UUID></TiffData>'
            for channel, (name, uuid) in enumerate(zip(names, uuids, strict=True))
        )
        for name, uuid, plane in zip(names, uuids, planes + field, strict=True):
            xml = (
                f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{uuid}"><Image ID="Image:0">'
                '<Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="uint16" SizeX="48" SizeY="40" SizeC="2" SizeZ="1" '
                f'SizeT="1">{parts}</Pixels></Image></OME>'
            )
            tifffile.imwrite(tmp_path / name, plane, description=xml, metadata=None)
    source = open_source(tmp_path, DecodeOptions(channel_pattern=pattern))
    assert len(source) == 2
    np.testing.assert_array_equal(source.read(1), (planes + 1).transpose(1, 2, 0))


def test_a_time_series_is_named_and_never_projected(tmp_path):
    path = tmp_path / "a.ome.tif"
    tifffile.imwrite(path, np.ones((5, 2, 8, 8), np.uint16), metadata={"axes": "TCYX"})
    with pytest.raises(DecodeError, match=r"^a time series of 5 frames\. Save each frame as a file of its own$"):
        decode_image(path.read_bytes(), DecodeOptions(projection="max"))


def read_masks(directory, write_mask, ignore=None):
    for name in ("images", "masks"):
        (directory / name).mkdir()
    for index in range(2):
        Image.new("RGB", (4, 1)).save(directory / f"images/{index}.png")
        write_mask(directory / f"masks/{index}", index)
    masks = Masks(open_source(directory / "images"))
    choose_mask_values([masks])
    classes = MaskClasses(masks, ignore)
    return classes.names, [
        classes.read(masks, index, next(masks.iterate_windows(index)))[0].tolist() for index in range(2)
    ]


@pytest.mark.parametrize(
    ("values", "dtype", "nodata", "ignore", "names", "expected"),
    [
        ([10, 20, 20, 255], "uint8", None, None, ["10", "20"], [0, 1, 1, VOID]),
        ([0, 255, 255, 0], "uint8", None, None, ["0", "255"], [0, 1, 1, 0]),
        ([0, 128, 255, 0], "uint8", None, None, ["0", "128", "255"], [0, 1, 2, 0]),
        ([0, 1, 11, 255], "uint8", None, ("11",), ["0", "1"], [0, 1, VOID, VOID]),
        ([0, 1, 1, 255], "uint8", None, ("none",), ["0", "1", "255"], [0, 1, 1, 2]),
        ([0, 1, 2, 2], "uint8", "0", None, ["1", "2"], [VOID, 0, 1, 1]),
        ([-1, 0, 1, -100], "int16", None, None, ["0", "1"], [VOID, 0, 1, VOID]),
        ([np.nan, 0, 1, 1], "float32", None, None, ["0", "1"], [VOID, 0, 1, 1]),
    ],
)
def test_void_is_never_a_class(values, dtype, nodata, ignore, names, expected, tmp_path):
    tags = [(42113, "s", 0, nodata)] if nodata else []

    def write_mask(stem, index):
        tifffile.imwrite(stem.with_suffix(".tif"), np.array([values], dtype), extratags=tags)

    assert read_masks(tmp_path, write_mask, ignore) == (names, [expected] * 2)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("is_permuted", [False, True])
def test_palette_masks_keep_their_indices_unless_palettes_disagree(suffix, is_permuted, tmp_path):
    def write_mask(stem, index):
        order = [1, 0, 2] if is_permuted and index else [0, 1, 2]
        mask = Image.fromarray(np.uint8([[order[0], order[1], 2, 2]]))
        mask.putpalette(np.array([[0, 0, 9], [0, 9, 0], [0, 9, 0]])[order].ravel().tolist())
        mask.save(stem.with_suffix(suffix))

    expected = (["#000009", "#000900"], [[0, 1, 1, 1]] * 2) if is_permuted else (["0", "1", "2"], [[0, 1, 2, 2]] * 2)
    assert read_masks(tmp_path, write_mask) == expected
