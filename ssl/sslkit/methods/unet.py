"""A light U-Net decoder on a backbone's feature maps, and its loss."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslkit.data.labels.masks import VOID
from sslkit.methods.losses import precise

resize_maps = partial(F.interpolate, mode="bilinear")


class UNet(nn.Module):
    """From the coarsest map up, each level doubles the size and concatenates the next finer map."""

    def __init__(
        self, map_shapes: list[list[int]], input_size: int, classes: int, width: int, is_backbone_frozen: bool
    ) -> None:
        """`map_shapes` holds each map's channel count and size, finest first."""
        super().__init__()
        finest = max(map_shapes[0][1], input_size // 4)  # a transformer's maps are all as coarse as its last
        self.sizes = [max(size, finest // 2**level) for level, (_, size) in enumerate(map_shapes)]
        # Frozen channels differ widely in scale. Trained ones adapt, and GroupNorm keeps the samples independent.
        build_norm = partial(nn.BatchNorm2d, affine=False) if is_backbone_frozen else partial(nn.GroupNorm, 1)
        self.entries = nn.ModuleList(
            nn.Sequential(build_norm(channels), nn.Conv2d(channels, width, 1)) for channels, _ in map_shapes
        )
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(2 * width, width, 3, padding=1, bias=False), nn.GroupNorm(8, width), nn.ReLU())
            for _ in map_shapes
        )
        self.classify = nn.Conv2d(width, classes, 1)

    def forward(self, maps: list[Tensor]) -> Tensor:
        """(N, classes, rows, columns) logits."""
        coarser = None
        for level in reversed(range(len(maps))):
            skip = resize_maps(self.entries[level](maps[level]), self.sizes[level])
            upsampled = skip if coarser is None else resize_maps(coarser, self.sizes[level])
            coarser = self.stages[level](torch.cat([skip, upsampled], 1))
        return self.classify(coarser)


def get_map_shapes(maps: list[Tensor]) -> list[list[int]]:
    return [list(feature_map.shape[1:3]) for feature_map in maps]


def dice_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """One minus the mean soft Dice score of the classes, over all the batch's labelled pixels."""
    probabilities = logits.softmax(1) * (masks != VOID)[:, None]
    truth = masks[:, None] == torch.arange(logits.shape[1], device=masks.device)[:, None, None]
    both = probabilities.sum((0, 2, 3)) + truth.sum((0, 2, 3))
    return 1 - ((2 * (probabilities * truth).sum((0, 2, 3)) + 1) / (both + 1)).mean()


def segmentation_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """Cross-entropy plus Dice, at the size of the (N, H, W) `masks`."""
    logits = resize_maps(precise(logits), masks.shape[1:])
    labelled_count = (masks != VOID).sum().clamp_min(1)
    entropy = F.cross_entropy(logits, masks, ignore_index=VOID, reduction="sum") / labelled_count
    return entropy + dice_loss(logits, masks)
