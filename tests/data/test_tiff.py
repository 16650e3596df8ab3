from io import BytesIO

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from sslkit.data.images.decode_options import DecodeError, DecodeOptions
from sslkit.data.images.decoding import decode_image

STACK = np.random.default_rng(0).integers(0, 4096, (2, 5, 40, 48), dtype=np.uint16)  # Z, C, Y, X
FIELD = STACK[0].transpose(1, 2, 0)


def encode_tiff(array, **options):
    file = BytesIO()
    tifffile.imwrite(file, array, **{"photometric": "minisblack"} | options)
    return file.getvalue()


def encode_with_pillow(image, **options):
    file = BytesIO()
    image.save(file, "TIFF", **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        encode_tiff(FIELD, planarconfig="contig"),
        encode_tiff(FIELD),
        encode_tiff(STACK[0], planarconfig="separate", byteorder=">"),
        encode_tiff(STACK[0], ome=True, metadata={"axes": "CYX"}, compression="zlib"),
        encode_tiff(STACK[0], imagej=True, metadata={"axes": "CYX"}),
        encode_tiff(FIELD, planarconfig="contig", compression="lzw", predictor=True, tile=(16, 16), bigtiff=True),
        encode_tiff(FIELD.astype(np.float64), planarconfig="contig", compression="zstd"),
    ],
    ids=["samples", "undeclared", "planar", "OME", "ImageJ", "tiled LZW", "float"],
)
def test_every_level_of_every_channel_survives(data):
    assert np.array_equal(decode_image(data, DecodeOptions()), FIELD)


def test_a_fourth_channel_stays_unless_it_is_an_opaque_alpha():
    for dtype in (np.uint8, np.uint16):
        four = FIELD[..., :4].astype(dtype)
        assert np.array_equal(decode_image(encode_tiff(four, photometric="rgb"), DecodeOptions()), four)
    assert decode_image(encode_with_pillow(Image.new("RGBA", (8, 8), (1, 2, 3, 255))), DecodeOptions()).shape == (
        8,
        8,
        3,
    )


@pytest.mark.parametrize("mode", ["1", "L", "P", "CMYK", "RGB", "I;16", "F"])
def test_pillows_files_read_as_pillow_shows_them(mode):
    deep = mode in ("I;16", "F")
    image = Image.fromarray(FIELD[..., 0] if deep else FIELD[..., :3].astype(np.uint8))
    data = encode_with_pillow(image if mode == "I;16" else image.convert(mode), compression="packbits")
    shown = Image.open(BytesIO(data)).convert({"1": "L", "P": "RGB", "CMYK": "RGB"}.get(mode, mode))
    assert np.array_equal(decode_image(data, DecodeOptions()), np.atleast_3d(shown))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_pillows(orientation):
    plain = Image.fromarray(FIELD[..., 0])
    plain.getexif()[274] = orientation
    data = encode_tiff(FIELD[..., 0], extratags=[(274, "H", 1, orientation)])
    assert np.array_equal(decode_image(data, DecodeOptions())[..., 0], ImageOps.exif_transpose(plain))


def test_a_geotiffs_nodata_is_masked():
    heights = FIELD[..., 0].astype(np.int16)
    heights[:3] = -9999
    decoded = decode_image(encode_tiff(heights, extratags=[(42113, "s", 0, "-9999")]), DecodeOptions())[..., 0]
    assert decoded.dtype == np.int16 and decoded.mask[:3].all() and not decoded.mask[3:].any()
    assert np.array_equal(decoded[3:], heights[3:])


@pytest.mark.parametrize(
    ("data", "named", "decode_options", "expected"),
    [
        (encode_tiff(STACK[0]), "data.axes", {"axes": "CYX"}, FIELD),
        (encode_tiff(STACK[0], metadata=None), "data.axes", {"axes": "ZYX", "projection": "max"}, FIELD.max(2)),
        (encode_tiff(STACK[0], imagej=True, metadata={"axes": "ZYX"}), "data.axes=CYX", {"axes": "CYX"}, FIELD),
        (
            encode_tiff(STACK, ome=True, metadata={"axes": "ZCYX"}),
            "data.projection",
            {"projection": "mean"},
            STACK.mean(0).round().transpose(1, 2, 0),
        ),
    ],
    ids=["channels", "planes", "mislabelled", "OME"],
)
def test_an_ambiguous_stack_names_the_setting_that_resolves_it(data, named, decode_options, expected):
    with pytest.raises(DecodeError, match=named):
        decode_image(data, DecodeOptions())
    assert np.array_equal(decode_image(data, DecodeOptions(**decode_options)), np.atleast_3d(expected))


def test_what_would_be_lost_or_fabricated_is_refused():
    positions = BytesIO()
    with tifffile.TiffWriter(positions, ome=True) as writer:
        for plane in STACK[0]:
            writer.write(plane)
    huge = bytearray(encode_tiff(FIELD[..., 0], metadata=None))
    for tag in list(tifffile.TiffFile(BytesIO(huge)).pages[0].tags.values())[:2]:
        huge[tag.valueoffset : tag.valueoffset + 4] = (60_000).to_bytes(4, "little")
    whole = encode_tiff(STACK[0], ome=True, metadata={"axes": "CYX"}, compression="zlib")
    cases = {
        positions.getvalue(): "5 separate images",
        bytes(huge): "limit of 80,000,000",
        encode_tiff(FIELD)[:9000]: ".",
    }
    for data, reason in (cases | {whole[: len(whole) // 2]: "."}).items():
        with pytest.raises(DecodeError, match=reason):
            decode_image(data, DecodeOptions())
