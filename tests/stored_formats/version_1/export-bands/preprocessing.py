"""Turns an array of pixels into an encoder's input, with numpy and torch alone. Exports carry this very file.

config = json.loads((folder / "preprocessing.json").read_text())
features = model(preprocess(pixels, config)).mean(0)
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

PERCENTILES = (0.01, 99.99)  # become 0 and 1
HEADROOM = 3  # values this many ranges beyond either end are clipped


def percentiles(values: np.ndarray) -> tuple[list[float], list[float]]:
    """The low and the high level of each column of (N, C) values."""
    lows, highs = [], []
    for column in values.T.astype(np.float64, order="C"):
        finite = column[np.isfinite(column)]
        low, high = np.percentile(finite, PERCENTILES).tolist() if len(finite) else (0.0, 1.0)
        lows.append(low)
        highs.append(high if high > low else low + (float(np.ptp(finite)) or max(1, abs(low))))
    return lows, highs


def bounds(pixels: np.ndarray, levels: dict[str, Any] | None) -> tuple[list[float], list[float]]:
    """What becomes 0 and 1 in this (H, W, C) image."""
    if levels is None:
        return [0.0], [255.0 if pixels.dtype == np.uint8 else 1.0]
    if levels["scaling"] == "dataset":
        return levels["low"], levels["high"]
    stride = max(1, min(pixels.shape[:2]) // 256)
    return percentiles(pixels[::stride, ::stride].reshape(-1, pixels.shape[2]))


def scaled(pixels: np.ndarray, low: list[float], high: list[float], fill: Any) -> np.ndarray:
    """float32, mostly in [0, 1]. What is not finite becomes `fill`."""
    start, span = np.array(low, np.float32), np.subtract(high, low).astype(np.float32)
    values = np.subtract(pixels, start, dtype=np.float32, order="C")
    values /= span
    np.clip(values, -HEADROOM, 1 + HEADROOM, out=values)
    if pixels.dtype.kind == "f":
        np.copyto(values, np.array(fill, np.float32), where=~np.isfinite(pixels))
    return values


def tile_corners(shape: tuple[int, ...], tile: int) -> list[tuple[int, int]]:
    """The fewest evenly spaced tiles that cover an image."""
    tops, lefts = (np.linspace(0, max(0, side - tile), -(-side // tile)).round().astype(int) for side in shape[:2])
    return [(top, left) for top in tops.tolist() for left in lefts.tolist()]


def cut_tile(pixels: np.ndarray, top: int, left: int, tile: int) -> np.ndarray:
    """An image that is smaller than a tile is mirrored to fill it, which keeps its scale."""
    part = pixels[top : top + tile, left : left + tile]
    return np.pad(part, [(0, tile - part.shape[0]), (0, tile - part.shape[1]), (0, 0)], "symmetric")


def resized(values: np.ndarray, size: int, crop_pct: float) -> torch.Tensor:
    """(H, W, C) values to (C, size, size): the shorter side becomes size / crop_pct, and the centre is cropped."""
    image = torch.from_numpy(values).permute(2, 0, 1)
    shape = [max(size, int(side * int(size / crop_pct) / min(values.shape[:2]))) for side in values.shape[:2]]
    if shape != list(values.shape[:2]):
        image = F.interpolate(image[None], shape, mode="bicubic", antialias=True)[0]
    top, left = ((side - size) // 2 for side in shape)
    return image[:, top : top + size, left : left + size]


def pieces(pixels: np.ndarray, config: dict[str, Any]) -> torch.Tensor:
    """(tiles, C, size, size), scaled but not normalised. Without a tile size, the image is the one piece."""
    tile, (low, high) = config["tile"], bounds(pixels, config["levels"])
    if config["crop_mode"] == "transformers" and pixels.dtype == np.uint8 and not (tile or config["levels"]):
        return resized(pixels.copy(), config["size"], config["crop_pct"])[None] / 255  # that library resizes in 8 bits
    parts = [cut_tile(pixels, *at, tile) for at in tile_corners(pixels.shape, tile)] if tile else [pixels]
    crop_pct = 1 if tile else config["crop_pct"]
    return torch.stack([resized(scaled(part, low, high, config["mean"]), config["size"], crop_pct) for part in parts])


def preprocess(pixels: np.ndarray, config: dict[str, Any]) -> torch.Tensor:
    """(H, W, C) or (H, W) pixels, with the file's own values, to a batch for the model: one row per tile."""
    pixels, (mean, std) = np.atleast_3d(pixels), torch.tensor([config["mean"], config["std"]])[..., None, None]
    if pixels.shape[2] != len(mean) and not (pixels.dtype == np.uint8 and (pixels.shape[2], len(mean)) == (1, 3)):
        raise ValueError(f"Expected (height, width, {len(mean)}) pixels, not {pixels.shape}.")
    return (pieces(np.broadcast_to(pixels, (*pixels.shape[:2], len(mean))), config) - mean) / std
