"""TIFF files, with OME, ImageJ and GeoTIFF ones, at their own depth and with all their channels."""

import html
import re
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from sslkit.data.images.decode_options import DecodeError, DecodeOptions, select_bands
from sslkit.data.images.stacks import apply_orientation, arrange_axes, to_multichannel, validate_axes
from sslkit.data.images.tiff_validity import mask_invalid_values

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
RGB_NAMES = ("red", "green", "blue", "alpha")
_WHITE_IS_ZERO = 0
_RGB = 2
_PALETTE = 3
_CMYK = 5
_YCBCR = 6
_LAB = 8  # values of PhotometricInterpretation
_PREMULTIPLIED_ALPHA = 1
_STRAIGHT_ALPHA = 2  # values of ExtraSamples
_GDAL_METADATA = 42112


def decode_tiff(
    data: bytes, decode_options: DecodeOptions, path: Path | None = None, raw: bool = False
) -> np.ndarray | None:
    """Decode a TIFF. Returns None for an 8-bit palette, CMYK, Lab or inverted image, which Pillow converts.

    `path` locates the other files of a multi-file OME-TIFF. With `raw`, only this file's stored values are read.
    """
    import tifffile

    try:
        with tifffile.TiffFile(BytesIO(data)) as file:
            if len(get_ome_file_names(file)) < 2:
                return _read_first_image(file, decode_options, raw)
        if raw:
            file = tifffile.TiffFile(BytesIO(data), is_ome=False)
        elif path:
            file = tifffile.TiffFile(path)
        else:
            raise DecodeError("its planes are in other files. Give their directory, or set data.channel_pattern")
        with file:
            return _read_first_image(file, decode_options, raw)
    except (DecodeError, MemoryError):
        raise
    except Exception as error:  # a damaged file makes tifffile and its codecs raise many kinds
        raise DecodeError(f"a damaged TIFF: {error or type(error).__name__}") from error


def get_ome_file_names(file: Any) -> set[str]:
    """The files that an open OME-TIFF says its planes are in."""
    return set(map(html.unescape, re.findall(r'FileName="([^"]*)"', file.ome_metadata or "")))


def _needs_pillow(file: Any, raw: bool) -> bool:
    series = file.series[0]
    page = series.keyframe
    is_indexed = page.photometric == _PALETTE and (raw or file.is_imagej)
    is_coded = page.photometric in (_WHITE_IS_ZERO, _PALETTE, _CMYK, _LAB) and not file.is_imagej
    return (
        len(series.pages) == 1 and page.bitspersample <= 8 and (is_coded or page.bitspersample < 8) and not is_indexed
    )


def has_plain_values(file: Any, raw: bool) -> bool:
    """Whether GDAL gives the same values as tifffile, in the same orientation."""
    page = file.series[0].keyframe
    is_converted = page.photometric in (_CMYK, _LAB) or page.bitspersample == 1 or page.imagedepth > 1
    return not (is_converted or _needs_pillow(file, raw) or page.tags.valueof("Orientation", 1) != 1)


class TiffLayout:
    """How the stored values of a TIFF's first image become (H, W, C) pixels. It keeps no file open."""

    def __init__(self, file: Any, decode_options: DecodeOptions, is_windowed: bool = False) -> None:
        series = file.series[0]
        page = series.keyframe
        _check_is_complete(file)
        self.decode_options = decode_options
        self._unit_axes = tuple(
            index for index, axis in enumerate(series.axes) if series.shape[index] == 1 and axis not in "YX"
        )
        shape = tuple(size for index, size in enumerate(series.shape) if index not in self._unit_axes)
        named = "".join(axis for index, axis in enumerate(series.axes) if index not in self._unit_axes)
        self._axes = validate_axes(shape, _get_stored_axes(shape, named), decode_options, is_windowed)
        channels = shape[self._axes.index("C")] if "C" in self._axes else 1
        self._band_names = _get_band_names(file, page, channels) if decode_options.bands else []
        self._is_inverted = page.photometric == _WHITE_IS_ZERO and series.dtype.kind == "u"
        self._extra_samples = tuple(page.extrasamples)
        self._orientation = page.tags.valueof("Orientation", 1)
        self._is_multichannel = "C" in named or (decode_options.axes == self._axes and "S" not in named)
        self.may_have_transparency = (
            self._extra_samples in ((_PREMULTIPLIED_ALPHA,), (_STRAIGHT_ALPHA,))
            and channels in (2, 4)
            and series.dtype.kind == "u"
            and not (decode_options.bands or decode_options.alpha_is_data)
        )

    def has_transparency(self, pixels: np.ndarray) -> bool:
        """Whether the last channel is alpha. tifffile and GDAL label any fourth one so, and its values decide."""
        if not self.may_have_transparency:
            return False
        values = np.asarray(pixels)
        opaque_count = np.count_nonzero(values[..., -1] == np.iinfo(values.dtype).max)
        partial_count = np.count_nonzero(values[..., -1]) - opaque_count
        if (
            not opaque_count + partial_count
        ):  # a wholly transparent tile is blank, unlike an image with an empty channel
            return bool((values == values[0, 0]).all())
        return bool(partial_count <= opaque_count)

    def arrange(self, values: np.ndarray, has_transparency: bool | None = None) -> np.ndarray:
        """`values` has the axes of tifffile's series. By default, they decide `has_transparency`."""
        pixels = arrange_axes(values.squeeze(self._unit_axes), self._axes, self.decode_options)
        pixels = select_bands(~pixels if self._is_inverted else pixels, self.decode_options, self._band_names)
        if self.has_transparency(pixels) if has_transparency is None else has_transparency:
            pixels = _remove_alpha(pixels, is_premultiplied=self._extra_samples[0] == _PREMULTIPLIED_ALPHA)
        pixels = apply_orientation(pixels, self._orientation)
        return to_multichannel(pixels) if self._is_multichannel else pixels


def _check_is_one_image(file: Any) -> None:
    """Series of other shapes are thumbnails and labels."""
    if any(other.shape == file.series[0].shape and not other.keyframe.is_mask for other in file.series[1:]):
        raise DecodeError(f"it holds {len(file.series)} separate images. Split it up")


def _check_is_complete(file: Any) -> None:
    series = file.series[0]
    page = series.keyframe
    _check_is_one_image(file)
    if file.is_ome and any(page is None for page in series.pages):  # tifffile would fill them with zeros
        raise DecodeError("some of its planes are missing, or are in files that are not beside it")
    if np.add(page.dataoffsets, page.databytecounts).max(initial=0) > page.parent.filehandle.size:
        raise DecodeError("a truncated TIFF")


def _read_first_image(file: Any, decode_options: DecodeOptions, raw: bool) -> np.ndarray | None:
    if _needs_pillow(file, raw):
        _check_is_one_image(file)
        return None
    series = file.series[0]
    layout = TiffLayout(file, decode_options)
    return layout.arrange(mask_invalid_values(file, series, series.asarray(maxworkers=1)).reshape(series.shape))


def _get_band_names(file: Any, page: Any, count: int) -> list[str]:
    """From OME's channels, ImageJ's labels or GDAL's band descriptions."""
    names = []
    if file.is_ome:
        channels = re.findall(r"<(?:\w+:)?Channel\s[^>]*>", file.ome_metadata)[:count]
        names = [match[1] if (match := re.search(r'\sName="([^"]*)"', channel)) else "" for channel in channels]
    elif file.is_imagej:
        names = list(file.imagej_metadata.get("Labels", ()))[:count]
    elif metadata := page.tags.valueof(_GDAL_METADATA):
        descriptions = dict(re.findall(r'<Item name="DESCRIPTION" sample="(\d+)"[^>]*>([^<]*)<', metadata))
        names = [descriptions.get(str(index), "") for index in range(count)]
    if not any(names) and page.photometric in (_RGB, _YCBCR):
        return list(RGB_NAMES[:count])
    return list(map(html.unescape, names))


def _remove_alpha(pixels: np.ndarray, is_premultiplied: bool) -> np.ndarray:
    """An 8-bit image is composited on white, as a PNG is. In a deeper one, transparent pixels are invalid."""
    colours = pixels[..., :-1]
    alpha = np.asarray(pixels[..., -1:])
    if alpha.min() == np.iinfo(alpha.dtype).max:
        return colours
    if pixels.dtype != np.uint8:
        return np.ma.masked_where(np.broadcast_to(alpha == 0, colours.shape), colours)
    visible = colours * (1.0 if is_premultiplied else alpha / 255)
    return (visible + (255 - alpha)).round().clip(0, 255).astype(np.uint8)


def _get_stored_axes(shape: tuple[int, ...], named: str) -> str | None:
    """tifffile calls a pixel's samples S, and unlabelled pages I or Q."""
    if named[:1] not in "IQ":
        return named.replace("S", "C")
    # An (H, W, C) array that was written without saying so becomes H pages of W x C.
    return "YXC" if (len(shape) == 3 and 4 * shape[2] <= min(shape[:2])) or named == "QQS" else None
