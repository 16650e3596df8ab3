"""Draws masks over their images."""

from dataclasses import replace

import torch
from PIL import Image

from sslkit.data.images.converted_rasters import ConvertedRasterCache
from sslkit.data.sampler import sample_indices
from sslkit.encoders.encoder import Preprocessing
from sslkit.evaluation.dense.feature_maps import MaskedImages, build_dense_inputs
from sslkit.methods.unet import resize_maps
from sslkit.prediction.mask_files import choose_mask_colours
from sslkit.prediction.segmenter import Segmenter
from sslkit.report.contact_sheet import denormalise_view, overlay_mask
from sslkit.report.gallery import DISPLAYED_SAMPLE_COUNT, Grid, build_view_grid

_MIN_DISPLAY_SIZE = 192


@torch.no_grad()
def draw_masks(
    images: MaskedImages,
    indices: list[int],
    preprocessing: Preprocessing,
    count: int,
    bands: tuple[str, ...],
    segmenter: Segmenter | None = None,
) -> dict[str, list[Image.Image]]:
    """Titled columns of `count` images or tiles: plain, under their masks, and under any predicted ones."""
    regions = images.list_labelled_regions(
        [indices[row] for row in sample_indices(len(indices), count)], preprocessing.tile
    )
    rasters = ConvertedRasterCache(images.source, preprocessing)
    display = preprocessing.model_copy(update={"size": max(preprocessing.size, _MIN_DISPLAY_SIZE)})
    colours = choose_mask_colours(images.classes.names)
    columns: dict[str, list[Image.Image]] = {"image": [], "mask": []} | ({"predicted": []} if segmenter else {})
    for row in sample_indices(len(regions), count):
        raster = rasters.open(regions[row].image)
        pixels = raster.read(regions[row].window)
        (image,) = denormalise_view(
            display.normalise(build_dense_inputs(raster, pixels, [(0, 0)], display)), display, bands
        )
        columns["image"].append(image)
        columns["mask"].append(overlay_mask(image, images.read_mask(regions[row]).numpy(), colours))
        if segmenter:
            logits = segmenter.compute_logits(build_dense_inputs(raster, pixels, [(0, 0)], preprocessing))
            columns["predicted"].append(
                overlay_mask(image, resize_maps(logits, image.size)[0].argmax(0).cpu().numpy(), colours)
            )
    return columns


def build_mask_grid(
    segmenter: Segmenter, images: MaskedImages, indices: list[int], bands: tuple[str, ...] = ()
) -> Grid:
    columns = draw_masks(images, indices, segmenter.preprocessing, DISPLAYED_SAMPLE_COUNT, bands, segmenter)
    grid = build_view_grid("Masks", "Test images or tiles, under their labelled and their predicted masks.", columns)
    return replace(grid, are_drawings=True)
