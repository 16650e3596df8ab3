"""Decodes files and in-memory images to (H, W, C) arrays at their own bit depth, oriented as a viewer shows them."""

import re
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
import simplejpeg
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from sslkit.data.images import tiff
from sslkit.data.images.decode_options import DecodeError, DecodeOptions, check_image_size, select_bands
from sslkit.data.images.stacks import apply_orientation, arrange_axes, infer_axes, validate_axes

IMAGE_SUFFIXES = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".npy", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
WINDOWED_SUFFIXES = (".jp2", ".zarr")  # formats that are read from a path, and never from bytes
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")  # not EPS, which Pillow would hand to Ghostscript
_PNG_DEPTH = 24  # the offset of the bit depth byte
_APP1 = re.compile(b"\xff\xe1")  # starts a JPEG's EXIF and XMP, and cannot occur in its pixel data


def has_image_suffix(name: str) -> bool:
    return name[-5:].lower().endswith(IMAGE_SUFFIXES + WINDOWED_SUFFIXES) or ".zarr/" in name


def decode_image(
    data: bytes,
    decode_options: DecodeOptions,
    min_size: int | None = None,
    *,
    path: Path | None = None,
    raw: bool = False,
) -> np.ndarray:
    """Decode a file to (H, W, C) pixels. Invalid values are NaN among floats, and masked among integers.

    Args:
        min_size: Allows a large JPEG to be decoded at a reduced size that keeps this many pixels.
        path: Locates the other files of a multi-file OME-TIFF.
        raw: Return this one file's stored values: palette indices instead of colours.
    """
    try:
        if data.startswith(np.lib.format.MAGIC_PREFIX):
            shape, _ = read_array_header(BytesIO(data))
            axes = validate_axes(shape, infer_axes(shape), decode_options)
            return select_bands(arrange_axes(np.load(BytesIO(data)), axes, decode_options), decode_options)
        is_tiff = data.startswith(tiff.SIGNATURES)
        if is_tiff and (pixels := tiff.decode_tiff(data, decode_options, path, raw)) is not None:
            return pixels
        pixels = None if is_tiff else _decode_plain_jpeg(data, min_size)
        return _select_colours(
            _decode_with_pillow(data, decode_options, min_size, raw) if pixels is None else pixels, decode_options
        )
    except UnidentifiedImageError:
        raise DecodeError("not an image, or a kind that cannot be read") from None
    except (OSError, ValueError, SyntaxError, EOFError, TokenError, Image.DecompressionBombError) as error:
        raise DecodeError(str(error)) from error


def _select_colours(pixels: np.ndarray, decode_options: DecodeOptions) -> np.ndarray:
    return select_bands(pixels, decode_options, tiff.RGB_NAMES[: pixels.shape[2]] if pixels.shape[2] > 2 else ())


def read_array_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and type of a .npy file."""
    npy = np.lib.format
    shape, _, dtype = (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)
    return shape, dtype


def _decode_plain_jpeg(data: bytes, min_size: int | None) -> np.ndarray | None:
    """Fast path for common JPEGs. Pillow gives the same pixels, but parses the file in Python and copies twice."""
    with suppress(ValueError):  # another format, or a damaged file that Pillow will report
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        check_image_size(height, width)
        reducible = min_size and min(height, width) >= 2 * min_size
        may_be_rotated = _APP1.search(data)
        if colours in ("YCbCr", "Gray") and not (reducible or may_be_rotated):
            return simplejpeg.decode_jpeg(data, "GRAY" if colours == "Gray" else "RGB")
    return None


def _decode_with_pillow(data: bytes, decode_options: DecodeOptions, min_size: int | None, raw: bool) -> np.ndarray:
    image: Any = Image.open(BytesIO(data), formats=_FORMATS)
    check_image_size(image.height, image.width)
    # Pillow would silently drop the low bits of these two.
    if image.format == "PNG" and data[_PNG_DEPTH] == 16:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1) if "exif" in image.info else 1
        return apply_orientation(_decode_16_bit_png(data, decode_options), orientation)
    if (
        image.format == "PPM"
        and image.mode == "RGB"
        and image.tile[0].codec_name != "raw"
        and image.tile[0].args[1] > 255
    ):
        raise DecodeError("a 16-bit colour PPM. Save it as PNG or TIFF")
    if min_size:
        image.draft(None, (min_size, min_size))
    ImageOps.exif_transpose(image, in_place=True)
    return np.atleast_3d(np.array(image)) if raw and image.mode == "P" else _convert_pillow_image(image, decode_options)


def _decode_16_bit_png(data: bytes, decode_options: DecodeOptions) -> np.ndarray:
    import imagecodecs

    try:
        pixels = np.atleast_3d(imagecodecs.png_decode(data))
    except imagecodecs.PngError as error:
        raise DecodeError(f"a damaged PNG: {error}") from error
    if pixels.shape[2] % 2 or decode_options.alpha_is_data:
        return pixels
    return (65535 - (65535 - pixels[..., :-1]) * (pixels[..., -1:] / 65535)).round().astype(np.uint16)  # on white


def _convert_pillow_image(image: Image.Image, decode_options: DecodeOptions) -> np.ndarray:
    if image.mode.startswith(("I", "F")) or (decode_options.alpha_is_data and image.mode in ("LA", "RGBA")):
        pixels = np.array(image)
        return arrange_axes(pixels, "YXC"[: pixels.ndim], decode_options)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.atleast_3d(np.array(image if image.mode == mode else image.convert(mode)))


def decode_object(image: Any, decode_options: DecodeOptions) -> np.ndarray:
    """From a Pillow image, an array or a tensor."""
    if isinstance(image, Image.Image):
        check_image_size(image.height, image.width)
        return _select_colours(_convert_pillow_image(image, decode_options), decode_options)
    if not isinstance(image, np.ndarray | torch.Tensor):
        raise DecodeError(f"a {type(image).__name__} is not a Pillow image, an array or a tensor")
    shape = tuple(image.shape)
    axes = infer_axes(shape)
    if isinstance(image, torch.Tensor):
        axes = axes or ("CYX" if len(shape) == 3 else None)
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    return select_bands(
        arrange_axes(np.array(image, subok=True), validate_axes(shape, axes, decode_options), decode_options),
        decode_options,
    )
