"""Images with masks, as a frozen encoder's feature maps."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslkit.data.images import standalone
from sslkit.data.images.converted_rasters import (
    ConvertedRaster,
    ConvertedRasterCache,
    Origins,
    enclose_tiles,
    group_tiles,
)
from sslkit.data.images.decode_options import DecodeError
from sslkit.data.images.input_spec import InputSpec
from sslkit.data.images.rasters import Window
from sslkit.data.labels.masks import VOID, MaskClasses, Masks
from sslkit.data.skipping import SkippedSamples
from sslkit.data.sources import Source, Subset
from sslkit.encoders.encoder import Encoder, Preprocessing
from sslkit.encoders.readout import extract_feature_maps
from sslkit.errors import InputError
from sslkit.evaluation.image_hashes import hash_raster
from sslkit.evaluation.splits import build_permutation

_MAX_CACHED_BYTES = 2**29  # of maps, per set of images; the others are computed each time
FeatureMaps = dict[int, Tensor]  # by block or stage, (1, D, rows, columns)


@dataclass(frozen=True)
class ImageRegion:
    """A whole image, or one tile of it."""

    image: int
    window: Window  # a tile reaches past the edge of an image that is smaller


class MaskedImages:
    """Those of a source that have a mask and can be read."""

    def __init__(self, source: Source, masks: Masks, classes: MaskClasses) -> None:
        self.source = Subset(source, masks.images)
        self.masks = masks
        self.classes = classes
        self.shapes = dict[int, tuple[int, int]]()
        self.hashes = dict[int, int]()

    def inspect(self, input_spec: InputSpec | None) -> Self:
        """Fill `shapes` and `hashes`, and check each mask. Images that do not fit `input_spec` are skipped."""
        skipped = SkippedSamples(self.source, len(self.masks))
        for index in range(len(self.masks)):
            try:
                raster = self.source.open_raster(index)
                if input_spec:
                    input_spec.convert(raster.read_sample() if input_spec.tile else raster.read_all())
                image_hash = hash_raster(raster)
            except DecodeError as error:
                skipped.add({index: str(error)})
                continue
            shape = self.masks.open(index).shape
            if shape != raster.shape:
                sizes = "{1} x {0}, and its image {3} x {2}".format(*shape, *raster.shape)
                raise InputError(f"{self.masks.get_name(index)} is {sizes}. They must be the same size.")
            for window in self.masks.iterate_windows(index):
                self.read_mask(ImageRegion(index, window))
            self.shapes[index] = shape
            self.hashes[index] = image_hash
        return self

    def read_mask(self, region: ImageRegion) -> Tensor:
        """int16 class numbers of the window's size, with `VOID` past the image."""
        mask = torch.from_numpy(self.classes.read(self.masks, region.image, region.window))
        padding = 0, region.window.width - mask.shape[1], 0, region.window.height - mask.shape[0]
        return F.pad(mask, padding, value=VOID)

    def list_labelled_regions(self, images: list[int], tile: int | None) -> list[ImageRegion]:
        """Whole images, or their tiles, that have a labelled pixel."""
        regions = [region for image in images for region in self._iterate_labelled_regions(image, tile)]
        if not regions:
            raise InputError(f"The training masks in {self.masks.location} hold only ignored pixels.")
        return regions

    def _iterate_labelled_regions(self, image: int, tile: int | None) -> Iterator[ImageRegion]:
        if not tile:
            region = ImageRegion(image, Window(0, 0, *self.shapes[image]))
            yield from [region] if (self.read_mask(region) != VOID).any() else []
            return
        for origins in group_tiles(self.masks.open(image), tile, depth=8):
            window, local_origins = enclose_tiles(origins, tile)
            is_labelled = self.read_mask(ImageRegion(image, window)) != VOID
            for origin, local_origin in zip(origins, local_origins, strict=True):
                if is_labelled[Window(*local_origin, tile, tile).slices].any():
                    yield ImageRegion(image, Window(*origin, tile, tile))


def sample_labelled_pixels(maps: Tensor, mask: Tensor, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """The (pixels, D) values of (D, rows, columns) `maps` at random labelled pixels of `mask`, and their classes."""
    labelled = (mask != VOID).nonzero()
    pixels = labelled[build_permutation(len(labelled), seed)[:count]]
    grid = ((pixels + 0.5) / pixels.new_tensor(mask.shape) * 2 - 1).flip(1)[None, None]
    values = F.grid_sample(maps[None], grid, padding_mode="border", align_corners=False)[0, :, 0].T
    return values, mask[pixels[:, 0], pixels[:, 1]].long()


def build_dense_inputs(
    image: ConvertedRaster, pixels: np.ndarray, origins: Origins, preprocessing: Preprocessing
) -> Tensor:
    """Scaled (N, C, size, size): the tiles at `origins` of a window's `pixels`, or without a tile size, all of them."""
    bounds = image.get_bounds(pixels)
    if preprocessing.tile:
        return standalone.cut_tiles(pixels, origins, bounds, preprocessing.model_dump())
    scaled = torch.from_numpy(standalone.scale_intensities(pixels, *bounds, preprocessing.mean)).permute(2, 0, 1)
    return F.interpolate(scaled[None], (preprocessing.size,) * 2, mode="bicubic", antialias=True)


class FeatureMapLoader:
    """Computes and caches feature maps: of a whole image resized to the encoder's size, or of each of its tiles."""

    def __init__(self, images: MaskedImages, encoder: Encoder, levels: list[int], device: torch.device) -> None:
        self.images = images
        self.levels = levels
        self.device = device
        self.encoder = encoder.to(device)
        self.preprocessing = encoder.spec.preprocessing
        self._rasters = ConvertedRasterCache(images.source, self.preprocessing)
        self._cache = dict[ImageRegion, tuple[FeatureMaps, Tensor]]()
        self._cached_bytes = 0

    @torch.no_grad()
    def read(self, region: ImageRegion) -> tuple[FeatureMaps, Tensor]:
        """The region's feature maps and its mask."""
        entry = self._cache.get(region) or self._compute(region)
        if region not in self._cache and self._cached_bytes < _MAX_CACHED_BYTES:
            self._cache[region] = entry
            self._cached_bytes += sum(tensor.nbytes for tensor in [*entry[0].values(), entry[1]])
        return entry[0], entry[1].long()

    def _compute(self, region: ImageRegion) -> tuple[FeatureMaps, Tensor]:
        image = self._rasters.open(region.image)
        inputs = build_dense_inputs(image, image.read(region.window), [(0, 0)], self.preprocessing)
        maps = extract_feature_maps(self.encoder, self.preprocessing.normalise(inputs.to(self.device)), self.levels)
        return dict(zip(self.levels, maps, strict=True)), self.images.read_mask(region).to(self.device)
