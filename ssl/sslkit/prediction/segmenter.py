"""Predicts a class for each pixel of an image, window by window. Overlapping tiles are blended."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor

from sslkit.data.images.converted_rasters import ConvertedRaster, enclose_tiles
from sslkit.data.images.rasters import Window
from sslkit.encoders.batching import choose_inference_batch_size
from sslkit.encoders.encoder import Encoder
from sslkit.encoders.readout import extract_feature_maps
from sslkit.evaluation.dense.feature_maps import build_dense_inputs
from sslkit.methods.unet import resize_maps
from sslkit.prediction.head import Head

_OVERLAP = 1 / 4  # of a tile. Each is computed once, so this takes 1.8 times the work of abutting tiles
_MIN_TILES_PER_WINDOW = 4  # along a side. The tiles on a window's edge are computed for its neighbour too


@dataclass(frozen=True)
class WindowLogits:
    window: Window
    logits: Tensor  # (classes, rows, columns), at the window's size or coarser
    is_nodata: np.ndarray  # (height, width): whether no channel is valid

    def classify(self) -> tuple[Tensor, Tensor]:
        """Each pixel's likeliest class, and its probability."""
        size = self.window.height, self.window.width
        if self.logits.shape[1:] == size:
            best, classes = self.logits.max(0)
            return classes.short(), (best - self.logits.logsumexp(0)).exp()
        # Class by class, so that a large image does not need all its logits at once.
        best = self.logits.new_full(size, -torch.inf)
        total = best.clone()
        classes = best.new_zeros(size, dtype=torch.int16)
        for number, plane in enumerate(self.logits):
            enlarged = resize_maps(plane[None, None], size)[0, 0]
            classes.masked_fill_(enlarged > best, number)
            torch.maximum(best, enlarged, out=best)
            torch.logaddexp(total, enlarged, out=total)
        return classes, (best - total).exp()


class Segmenter:
    """A classifier's head gives all pixels of a tile the same logits, before they are blended."""

    def __init__(self, encoder: Encoder, head: Head, device: torch.device) -> None:
        self.encoder = encoder.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.head = head
        self.device = device
        self.preprocessing = encoder.spec.preprocessing

    @torch.no_grad()
    def iterate_windows(self, image: ConvertedRaster) -> Iterator[WindowLogits]:
        tile = self.preprocessing.tile
        if not tile:
            window = Window(0, 0, *image.shape)
            pixels, original = image.read_with_original(window)
            logits = self.compute_logits(build_dense_inputs(image, pixels, [], self.preprocessing))
            yield WindowLogits(window, logits[0], _find_nodata(original))
            return
        depth = max(len(self.head.names), self.preprocessing.channels)
        for window in image.raster.iterate_windows(
            image.raster.choose_window_shape(depth, _MIN_TILES_PER_WINDOW * tile)
        ):
            yield self._blend_tiles(image, window, tile)

    def compute_logits(self, images: Tensor) -> Tensor:
        """(N, classes, rows, columns), from scaled images or tiles."""
        inputs = self.preprocessing.normalise(images.to(self.device)).contiguous(memory_format=torch.channels_last)
        if self.head.task != "segmentation":
            return (
                self.head.compute_logits(self.head.readout.read(self.encoder, inputs))
                .float()
                .clamp_min(-1e4)[..., None, None]
            )
        logits = self.head.model.compute_logits(extract_feature_maps(self.encoder, inputs, self.head.model.levels))
        return self.head.calibration.apply(logits) if self.head.calibration else logits

    def _blend_tiles(self, image: ConvertedRaster, window: Window, tile: int) -> WindowLogits:
        tops, lefts = (_list_overlapping_starts(*pair, tile) for pair in zip(image.shape, window.slices, strict=True))
        outer, origins = enclose_tiles(list(product(tops, lefts)), tile)
        pixels, original = image.read_with_original(outer)
        is_nodata = _find_nodata(original)
        del original
        origins = [origin for origin in origins if not is_nodata[Window(*origin, tile, tile).slices].all()]
        weight = _build_tile_weight(tile, self.device)
        sums = torch.zeros(len(self.head.names), outer.height, outer.width, device=self.device)
        weights = torch.zeros(outer.height, outer.width, device=self.device)
        batch_size = choose_inference_batch_size(self.preprocessing, self.device)
        for start in range(0, len(origins), batch_size):
            batch = origins[start : start + batch_size]
            logits = self.compute_logits(build_dense_inputs(image, pixels, batch, self.preprocessing))
            for origin, tile_logits in zip(batch, logits, strict=True):
                rows, columns = Window(*origin, tile, tile).slices
                sums[:, rows, columns].addcmul_(resize_maps(tile_logits[None].contiguous(), (tile, tile))[0], weight)
                weights[rows, columns] += weight
        rows, columns = window._replace(top=window.top - outer.top, left=window.left - outer.left).slices
        logits = sums[:, rows, columns].div_(weights[rows, columns].clamp_min(1e-30))
        return WindowLogits(window, logits, is_nodata[rows, columns])


def _list_overlapping_starts(size: int, extent: slice, tile: int) -> list[int]:
    """Of one grid of tiles over an image's axis, those that reach into `extent`."""
    last = max(0, size - tile)
    starts = [*range(0, last, tile - round(_OVERLAP * tile)), last]
    return [start for start in starts if extent.start - tile < start < extent.stop]


def _build_tile_weight(tile: int, device: torch.device) -> Tensor:
    """It falls smoothly to 0 at the tile's edge, where the encoder sees padding."""
    centres = torch.arange(tile, device=device) + 0.5
    margins = torch.minimum(centres, tile - centres) / round(_OVERLAP * tile)
    ramp = (margins.clamp_max(1) * math.pi / 2).sin().square()
    return ramp[:, None] * ramp


def _find_nodata(pixels: np.ndarray) -> np.ndarray:
    if np.ma.isMaskedArray(pixels):
        return np.ma.getmaskarray(pixels).all(2)
    return ~np.isfinite(pixels).any(2) if pixels.dtype.kind == "f" else np.zeros(pixels.shape[:2], bool)
