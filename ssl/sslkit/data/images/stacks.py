"""Arrays of any layout and type to (H, W, C) pixels."""

import math

import numpy as np

from sslkit.data.images.decode_options import (
    MAX_CHANNELS,
    DecodeError,
    DecodeOptions,
    check_image_size,
    check_windowed_size,
)

_MAX_INFERRED_CHANNELS = 16  # an axis this short, beside two longer ones, holds channels
_FLOAT32_SENTINEL = 3.4e38


def validate_axes(
    shape: tuple[int, ...], axes: str | None, decode_options: DecodeOptions, is_windowed: bool = False
) -> str:
    """Return the axes of an array of `shape`, before it is decoded. `axes` are the file's own labels, if it has any.

    With `is_windowed`, the pixel limit is left to whatever is decoded at once.
    """
    requested = decode_options.axes or ""
    # A file's own labels may confuse channels and planes, but not either with Y or X.
    if len(requested) == len(shape) and (axes is None or all(axes.find(axis) == requested.find(axis) for axis in "YX")):
        axes = requested
    if axes and "T" in axes:
        raise DecodeError(f"a time series of {shape[axes.index('T')]} frames. Save each frame as a file of its own")
    if axes is None or len(set(axes)) < len(axes) or not {*"YX"} <= set(axes) <= {*"ZCYX"}:
        examples = {3: "CYX (channels), YXC or ZYX (depth)", 4: "ZCYX or CZYX"}
        advice = f"Set data.axes to {examples[len(shape)]}" if len(shape) in examples else "Split it up"
        raise DecodeError(f"a stack of shape {shape} does not say which axis holds channels or depth. {advice}")
    sizes = dict(zip(axes, shape, strict=True))
    planes = math.prod(sizes.get(axis, 1) for axis in "ZC")
    (check_windowed_size if is_windowed else check_image_size)(sizes["Y"], sizes["X"], planes)
    if sizes.get("C", 1) > MAX_CHANNELS:
        raise DecodeError(f"{sizes['C']} channels are past the limit of {MAX_CHANNELS}")
    if sizes.get("Z", 1) > 1 and not decode_options.projection:
        alternative = "" if "C" in axes else f", or if they are channels, data.axes={axes.replace('Z', 'C')}"
        raise DecodeError(f"a stack of {sizes['Z']} planes. Set data.projection to max or mean{alternative}")
    return axes


def infer_axes(shape: tuple[int, ...]) -> str | None:
    """The axes of an unlabelled array, or None if `shape` is ambiguous."""
    if len(shape) != 3:
        return "YX" if len(shape) == 2 else None
    first, middle, last = shape
    if last in (1, 3) or last < min(first, middle, _MAX_INFERRED_CHANNELS + 1) or first == middle != last:
        return "YXC"
    return "CYX" if first < min(middle, last, _MAX_INFERRED_CHANNELS + 1) or middle == last != first else None


def arrange_axes(array: np.ndarray, axes: str, decode_options: DecodeOptions) -> np.ndarray:
    """(H, W, C) in this machine's byte order: integers as they are, with any mask, and other numbers as float32."""
    if array.dtype.kind not in "biuf":
        raise DecodeError(f"its values are {array.dtype}, not real numbers")
    if array.dtype.kind == "b":
        array = array * np.uint8(255)
    array = _to_float32(array) if array.dtype.kind == "f" else array.astype(array.dtype.newbyteorder("="), copy=False)
    if "Z" in axes:
        array = project_planes(np.moveaxis(array, axes.index("Z"), 0), decode_options)
        axes = axes.replace("Z", "")
    array = array.transpose([axes.index(axis) for axis in "YXC" if axis in axes])
    return array if "C" in axes else array[..., None]


def _to_float32(array: np.ndarray) -> np.ndarray:
    """With NaN for masked values, and for the extreme ones that mark missing data even in a file without a tag."""
    with np.errstate(over="ignore"):
        values = np.ma.filled(array.astype(np.float32, copy=False), np.nan)
    if np.fmin.reduce(values, axis=None) < -_FLOAT32_SENTINEL or np.fmax.reduce(values, axis=None) > _FLOAT32_SENTINEL:
        return np.where(np.abs(values) > _FLOAT32_SENTINEL, np.float32("nan"), values)
    return values


def join_planes(planes: list[np.ndarray], axis: int) -> np.ndarray:
    """Concatenate, keeping any masks."""
    if any(map(np.ma.isMaskedArray, planes)):
        return np.ma.concatenate(planes, axis)
    return np.concatenate(planes, axis)


def project_planes(planes: np.ndarray, decode_options: DecodeOptions) -> np.ndarray:
    """Along the first axis, in the planes' own type, so that stacks and single planes mix."""
    if decode_options.projection != "mean":
        return planes.max(0) if np.ma.isMaskedArray(planes) else np.fmax.reduce(planes)
    if planes.dtype.kind == "f":
        return np.ma.masked_invalid(planes).mean(0, dtype=np.float64).filled(np.nan).astype(planes.dtype)
    return planes.mean(0, dtype=np.float64).round().astype(planes.dtype)


def to_multichannel(pixels: np.ndarray) -> np.ndarray:
    """Widen three 8-bit channels to uint16, so that they are not mistaken for RGB."""
    return pixels.astype(np.uint16) if pixels.dtype == np.uint8 and pixels.shape[2] == 3 else pixels


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Apply a TIFF or EXIF orientation."""
    pixels = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels
    flipped = [axis for axis, codes in enumerate([(3, 4, 7, 8), (2, 3, 6, 7)]) if orientation in codes]
    return np.flip(pixels, tuple(flipped)).copy() if flipped else pixels
