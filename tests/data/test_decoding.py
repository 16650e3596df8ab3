import io
import pickle
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from sslkit.data.images.decode_options import DecodeError, DecodeOptions
from sslkit.data.images.decoding import decode_image, decode_object

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)


def decode_file(path, min_size=None, **decode_options):
    return decode_image(path.read_bytes(), DecodeOptions(**decode_options), min_size)


def encode_image(image, path, **options):
    image.save(path, **options)
    return path


def build_png(width, height, depth, rows, colours=2, interlaced=0):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colours, 0, 0, interlaced))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def build_npy_header(shape, dtype="<u2"):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})
    return file.getvalue()


@pytest.mark.parametrize("kind", ["PNG", "BMP", "TIFF", "WEBP", "PPM"])
def test_content_decides_the_format_not_the_name(kind, tmp_path):
    path = encode_image(Image.fromarray(PIXELS), tmp_path / "a.jpg", format=kind, lossless=True)
    assert np.array_equal(decode_file(path), PIXELS)


@pytest.mark.parametrize("options", [{}, {"subsampling": 0}, {"progressive": True}, {"keep_rgb": True}])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_jpegs_decode_to_pillows_pixels(mode, options, tmp_path):
    path = encode_image(
        Image.fromarray(np.tile(PIXELS, (5, 5, 1))[1:, 3:]).convert(mode), tmp_path / "a.jpg", **options
    )
    assert np.array_equal(decode_file(path), np.atleast_3d(Image.open(path)))
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(DecodeError, match=r"(?i)truncated"):
        decode_file(path)


def test_files_look_as_in_a_viewer(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert decode_file(encode_image(Image.fromarray(PIXELS), tmp_path / "a.jpg", exif=exif)).shape == (8, 6, 3)
    assert np.array_equal(
        decode_file(encode_image(Image.fromarray(PIXELS), tmp_path / "a.png", exif=exif)), np.rot90(PIXELS, -1)
    )
    assert np.array_equal(
        decode_file(encode_image(Image.fromarray(PIXELS[..., 0]), tmp_path / "b.png")), PIXELS[..., :1]
    )
    assert (decode_file(encode_image(Image.new("RGBA", (4, 4), (9, 9, 9, 0)), tmp_path / "c.png")) == 255).all()
    cyan = decode_file(encode_image(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), tmp_path / "d.jpg"))
    assert np.abs(cyan - np.array([0, 255, 255])).max() < 3
    palette = Image.new("P", (4, 4), 1)
    palette.putpalette([0, 0, 0, 10, 20, 30])
    assert (decode_file(encode_image(palette, tmp_path / "e.png")) == (10, 20, 30)).all()


@pytest.mark.parametrize(("colours", "channels"), [(0, 1), (2, 3), (4, 2), (6, 4)])
def test_a_16_bit_png_keeps_every_level(colours, channels):
    levels = np.random.default_rng(0).integers(0, 2**16, (5, 7, channels))
    data = build_png(7, 5, 16, b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels), colours)
    assert np.array_equal(decode_image(data, DecodeOptions(alpha_is_data=True)), levels)
    if channels in (2, 4):
        opacity = levels[..., -1:] / 65535
        levels = (levels[..., :-1] * opacity + 65535 * (1 - opacity)).round()
    assert np.array_equal(decode_image(data, DecodeOptions()), levels)


def test_an_interlaced_one_does_too():
    assert decode_image(build_png(1, 1, 16, b"\0\0\1\0\2\1\3", interlaced=1), DecodeOptions()).tolist() == [
        [[1, 2, 259]]
    ]


def test_alpha_can_be_a_channel_and_deep_ppm_is_never_cut_down(tmp_path):
    path = encode_image(Image.new("RGBA", (4, 4), (1, 2, 3, 4)), tmp_path / "a.png")
    assert (decode_file(path, alpha_is_data=True) == (1, 2, 3, 4)).all()
    assert (decode_image(b"P5 2 2 65535 " + b"\x0b\xb8" * 4, DecodeOptions()) == 3000).all()
    with pytest.raises(DecodeError, match="16-bit colour PPM"):
        decode_image(b"P6 2 2 65535 " + bytes(24), DecodeOptions())


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "not an image"),
        (build_png(8, 8, 8, b"".join(b"\0" + row.tobytes() for row in PIXELS))[:-60], "truncated"),
        (build_png(9000, 9000, 8, b""), "limit of 80,000,000 pixels"),
        (build_png(9000, 9000, 16, b""), "limit of 80,000,000 pixels"),
        (build_png(8, 8, 16, bytes(100)), "damaged PNG"),
        (build_npy_header((9000, 9000)), "limit of 80,000,000 pixels"),
        (build_npy_header((8000, 8000, 16)), "limit of 1,000,000,000 values"),
        (build_npy_header((8, 8), "O") + pickle.dumps(1), "allow_pickle"),
        (build_npy_header((8, 8)), "EOF"),
        (b"II*\0" + bytes(range(40)), "damaged TIFF"),
        (build_png(1000, 2, 8, b""), "aspect ratio"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image"),
    ],
)
def test_broken_and_oversized_files(content, reason, tmp_path):
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(DecodeError, match=reason):
        decode_file(tmp_path / "a.png")


def test_a_large_jpeg_is_decoded_no_smaller_than_asked(tmp_path):
    path = encode_image(Image.new("RGB", (1600, 800)), tmp_path / "a.jpg")
    assert decode_file(path, min_size=150).shape == (200, 400, 3)


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 13])
@pytest.mark.parametrize("dtype", ["u1", ">u2", "i4", "f8"])
def test_arrays_with_channels_first_or_last(channels, dtype, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 200, (20, 24, channels)).astype(dtype)
    for layout in (pixels, pixels.transpose(2, 0, 1), np.asfortranarray(pixels)):
        np.save(tmp_path / "a.npy", layout)
        for decoded in (decode_file(tmp_path / "a.npy"), decode_object(layout, DecodeOptions())):
            assert np.array_equal(decoded, pixels) and decoded.dtype.isnative


def test_ambiguous_objects_and_non_images_are_refused():
    cube = np.arange(30 * 40 * 50).reshape(30, 40, 50)
    assert np.array_equal(decode_object(cube, DecodeOptions(axes="yxc")), cube)
    assert np.array_equal(decode_object(torch.from_numpy(cube), DecodeOptions()), cube.transpose(1, 2, 0))
    assert np.array_equal(decode_object(Image.fromarray(PIXELS), DecodeOptions()), PIXELS)
    for image, reason in [(cube, "data.axes"), (np.zeros((8, 8), complex), "not real"), ("a.png", "a str is not")]:
        with pytest.raises(DecodeError, match=reason):
            decode_object(image, DecodeOptions())
