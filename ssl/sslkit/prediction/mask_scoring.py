"""Scores predicted masks against labelled ones."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sslkit.console import show_progress
from sslkit.data.images.converted_rasters import ConvertedRaster
from sslkit.data.labels.masks import VOID
from sslkit.data.labels.targets import Targets
from sslkit.evaluation.dense.feature_maps import ImageRegion, MaskedImages, sample_labelled_pixels
from sslkit.evaluation.metrics import Predictions
from sslkit.prediction.calibration import Calibration
from sslkit.prediction.segmenter import Segmenter

_CALIBRATION_PIXELS = 20_000


class ScoredMasks(NamedTuple):
    predictions: Predictions
    logits: Tensor  # of a sample of the pixels
    classes: Tensor


def score_masks(segmenter: Segmenter, images: MaskedImages, indices: list[int]) -> ScoredMasks:
    """At each mask's own size. Pixels without a label, or without image data, are left out."""
    class_count = len(images.classes.names)
    counts = torch.zeros(len(indices), 3, class_count, dtype=torch.float64)  # true, predicted and correct pixels
    pixel_fraction = _CALIBRATION_PIXELS / sum(math.prod(images.shapes[index]) for index in indices)
    samples = list[tuple[Tensor, Tensor]]()
    with show_progress("segmenting") as show:
        for row, index in enumerate(indices):
            image = ConvertedRaster(images.source.open_raster(index), segmenter.preprocessing)
            for result in segmenter.iterate_windows(image):
                mask = images.read_mask(ImageRegion(index, result.window))
                mask = mask.masked_fill(torch.from_numpy(result.is_nodata), VOID).to(segmenter.device)
                samples.append(
                    sample_labelled_pixels(result.logits, mask, math.ceil(pixel_fraction * mask.numel()), row)
                )
                truth = mask[mask != VOID]
                predicted = result.classify()[0][mask != VOID]
                outcomes = truth, predicted, truth[truth == predicted]
                counts[row] += torch.stack([classes.bincount(minlength=class_count) for classes in outcomes]).cpu()
            show((row + 1) / len(indices), f"{row + 1:,} images")
    predictions = Predictions(Targets("segmentation", images.classes.names, counts[:, 0]), counts[:, 1:])
    logits, classes = (torch.cat(parts).cpu() for parts in zip(*samples, strict=True))
    return ScoredMasks(predictions, logits, classes)


def calibrate_masks(scored: list[ScoredMasks]) -> Calibration | None:
    classes = torch.cat([part.classes for part in scored])
    return (
        Calibration.fit("segmentation", torch.cat([part.logits for part in scored]), classes) if len(classes) else None
    )
