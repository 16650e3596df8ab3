"""Turns an array of pixels into an encoder's input, with numpy and torch alone. Exports include a copy of this file.

config = json.loads((directory / "preprocessing.json").read_text())
features = model(preprocess(pixels, config)).mean(0)
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

PERCENTILES = (0.01, 99.99)  # become 0 and 1
HEADROOM = 3  # values this many ranges beyond either end are clipped


def compute_percentiles(values: np.ndarray) -> tuple[list[float], list[float]]:
    """The low and the high percentile of each column of (N, C) values."""
    lows = []
    highs = []
    for column in values.T.astype(np.float64, order="C"):
        finite = column[np.isfinite(column)]
        low, high = np.percentile(finite, PERCENTILES).tolist() if len(finite) else (0.0, 1.0)
        lows.append(low)
        highs.append(high if high > low else low + (float(np.ptp(finite)) or max(1, abs(low))))
    return lows, highs


def fill_invalid(pixels: np.ndarray) -> np.ndarray:
    """A masked array as float32, with NaN where it is masked."""
    return pixels.astype(np.float32).filled(np.nan) if isinstance(pixels, np.ma.MaskedArray) else pixels


def to_exact_8_bits(pixels: np.ndarray) -> np.ndarray | None:
    """The uint8 image, if `pixels` is one or is one saved as 16-bit integers or as floats in [0, 1]."""
    if pixels.dtype == np.uint8:
        return pixels
    for step in (257, 256) if pixels.dtype == np.uint16 else ():
        if not (pixels[::8, ::8] % step).any() and not (pixels % step).any():
            return (pixels // step).astype(np.uint8)
    if pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1 + 1e-5:
        rounded = (pixels * 255).round()
        return rounded.astype(np.uint8) if np.abs(pixels * 255 - rounded).max() < 1e-3 else None
    return None


def to_8_bit_image(pixels: np.ndarray, overview: np.ndarray | None = None) -> np.ndarray | None:
    """A grey or RGB image whose type implies its range, as uint8 or as floats in [0, 1]. None for any other image.

    The 1st and 99th percentiles decide, so that a few hot pixels do not. For a window, its image's `overview` does.
    """
    if pixels.shape[2] not in (1, 3):
        return None
    is_masked = np.ma.is_masked(pixels)
    exact = to_exact_8_bits(np.ma.filled(pixels, 0) if is_masked else np.asarray(pixels))
    if overview is not None and to_8_bit_image(overview) is None:
        return None
    if exact is not None:
        return np.where(np.ma.getmaskarray(pixels), np.nan, exact / np.float32(255)) if is_masked else exact
    is_deep_colour = pixels.dtype == np.uint16 and pixels.shape[2] == 3
    if not (is_deep_colour or pixels.dtype.kind == "f"):
        return None
    values = fill_invalid(pixels) / np.float32(65535 if is_deep_colour else 1)
    if overview is not None:
        return values.clip(0, 1)
    sample = _subsample(values)
    low, high = np.percentile(sample[np.isfinite(sample)], (1, 99)) if np.isfinite(sample).any() else (0, 1)
    # 12-bit data in a 16-bit file never reaches a quarter of its range.
    return values.clip(0, 1) if (high >= 0.25 if is_deep_colour else low >= -0.01 and high <= 1.01) else None


def to_encoder_range(
    pixels: np.ndarray, mean: Sequence[float], std: Sequence[float], overview: np.ndarray | None = None
) -> np.ndarray:
    """Convert any (H, W, C) image for an 8-bit encoder: uint8, or floats of about [0, 1], with `len(mean)` channels.

    An image that is not grey or RGB is scaled by its own percentiles. For an RGB encoder, its channels are then
    assigned to red, green and blue in turn and summed, which equals repeating and rescaling the first layer's weights.
    """
    channels = len(mean)
    count = pixels.shape[2]
    if count != channels and channels != 3:
        raise ValueError(f"it has {count} channels, not {channels}")
    image = to_8_bit_image(pixels, overview)
    if image is not None:
        image = image.repeat(channels // count, axis=2) if count < channels else image
        return image if image.dtype == np.uint8 else np.where(np.isnan(image), np.float32(mean), image)
    pixels = fill_invalid(pixels)
    centre = np.float32(np.mean(mean))
    bounds = compute_bounds(pixels if overview is None else fill_invalid(overview), {"scaling": "image"})
    scaled = scale_intensities(pixels, *bounds, centre)
    standardised = (scaled - centre) / np.float32(np.mean(std))
    mixing = np.eye(channels)[np.arange(count) % channels] * channels / count if count > 1 else np.ones((1, channels))
    return standardised @ (mixing * std).astype(np.float32) + np.float32(mean)


def choose_sample_stride(shape: tuple[int, ...]) -> int:
    return max(1, min(shape[:2]) // 256)


def _subsample(pixels: np.ndarray) -> np.ndarray:
    stride = choose_sample_stride(pixels.shape)
    return pixels[::stride, ::stride].reshape(-1, pixels.shape[2])


def compute_bounds(pixels: np.ndarray, levels: dict[str, Any] | None) -> tuple[list[float], list[float]]:
    """The values of this (H, W, C) image that map to 0 and to 1."""
    if levels is None:
        return [0.0], [255.0 if pixels.dtype == np.uint8 else 1.0]
    if levels["scaling"] == "dataset":
        return levels["low"], levels["high"]
    return compute_percentiles(_subsample(pixels))


def scale_intensities(pixels: np.ndarray, low: list[float], high: list[float], fill: Any) -> np.ndarray:
    """float32, mostly in [0, 1]. What is not finite becomes `fill`."""
    start = np.array(low, np.float32)
    span = np.subtract(high, low).astype(np.float32)
    values = np.subtract(pixels, start, dtype=np.float32, order="C")
    values /= span
    np.clip(values, -HEADROOM, 1 + HEADROOM, out=values)
    if pixels.dtype.kind == "f":
        np.copyto(values, np.array(fill, np.float32), where=~np.isfinite(pixels))
    return values


def compute_tile_starts(size: int, tile: int) -> list[int]:
    """Along one axis, the fewest evenly spaced tiles that cover it."""
    return np.linspace(0, max(0, size - tile), -(-size // tile)).round().astype(int).tolist()


def compute_tile_origins(shape: tuple[int, ...], tile: int) -> list[tuple[int, int]]:
    return list(product(compute_tile_starts(shape[0], tile), compute_tile_starts(shape[1], tile)))


def extract_tile(pixels: np.ndarray, top: int, left: int, tile: int) -> np.ndarray:
    """An image that is smaller than a tile is mirrored to fill it, which keeps its scale."""
    part = pixels[top : top + tile, left : left + tile]
    if part.shape[:2] == (tile, tile):
        return part
    return np.pad(part, [(0, tile - part.shape[0]), (0, tile - part.shape[1]), (0, 0)], "symmetric")


def resize_and_crop(
    values: np.ndarray, size: int, crop_pct: float, timm_config: dict[str, Any] | None = None
) -> torch.Tensor:
    """(H, W, C) values to (C, size, size): the shorter side becomes size / crop_pct, and the centre is cropped.

    With `timm_config`, the filter, crop mode and rounding are those of timm's transform for 8-bit images.
    """
    image = torch.from_numpy(values).permute(2, 0, 1)
    config = timm_config or {}
    shape = [
        max(size, int(side_length * int(size / crop_pct) / min(values.shape[:2]))) for side_length in values.shape[:2]
    ]
    if config.get("crop_mode") == "squash":
        shape = [min(shape)] * 2
    if shape != list(values.shape[:2]):
        mode = "bilinear" if config.get("interpolation") == "bilinear" else "bicubic"
        image = F.interpolate(image[None], shape, mode=mode, antialias=True)[0]
    top, left = (round((side_length - size) / 2) if config else (side_length - size) // 2 for side_length in shape)
    return image[:, top : top + size, left : left + size]


def _get_timm_config(config: dict[str, Any]) -> dict[str, Any] | None:
    return None if config["levels"] or config["crop_mode"] == "transformers" else config


def cut_tiles(
    pixels: np.ndarray, origins: list[tuple[int, int]], bounds: tuple[list[float], list[float]], config: dict[str, Any]
) -> torch.Tensor:
    """(tiles, C, size, size), scaled but not normalised."""
    tiles = (extract_tile(pixels, *origin, config["tile"]) for origin in origins)
    scaled = (scale_intensities(tile, *bounds, config["mean"]) for tile in tiles)
    return torch.stack([resize_and_crop(tile, config["size"], 1, _get_timm_config(config)) for tile in scaled])


def split_into_inputs(pixels: np.ndarray, config: dict[str, Any]) -> torch.Tensor:
    """As `cut_tiles`, for all of an image. Without a tile size, the whole image is one tile."""
    bounds = compute_bounds(pixels, config["levels"])
    if config["tile"]:
        return cut_tiles(pixels, compute_tile_origins(pixels.shape, config["tile"]), bounds, config)
    if pixels.dtype == np.uint8 and not config["levels"]:  # timm and transformers resize in 8 bits
        return resize_and_crop(pixels.copy(), config["size"], config["crop_pct"], _get_timm_config(config))[None] / 255
    scaled = scale_intensities(pixels, *bounds, config["mean"])
    return resize_and_crop(scaled, config["size"], config["crop_pct"], _get_timm_config(config))[None]


def get_band_indices(config: dict[str, Any]) -> list[int]:
    """The bands that the encoder takes. None if it takes all, or if it selects by names, which an array lacks."""
    bands = config["reading"].get("bands") or ()
    return list(map(int, bands)) if all(map(str.isdecimal, bands)) else []


def preprocess(pixels: np.ndarray, config: dict[str, Any]) -> torch.Tensor:
    """(H, W, C) or (H, W) pixels, with the file's own values, to a batch for the model: one row per tile."""
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    indices = get_band_indices(config)
    pixels = pixels[..., indices] if indices else pixels
    mean, std = torch.tensor([config["mean"], config["std"]])[..., None, None]
    if config["levels"] is None:
        pixels = to_encoder_range(pixels, config["mean"], config["std"])
    elif pixels.shape[2] != len(mean) and not (pixels.dtype == np.uint8 and (pixels.shape[2], len(mean)) == (1, 3)):
        raise ValueError(f"Expected (height, width, {len(mean)}) pixels, not {pixels.shape}.")
    pixels = np.broadcast_to(fill_invalid(pixels), (*pixels.shape[:2], len(mean)))
    return (split_into_inputs(pixels, config) - mean) / std
