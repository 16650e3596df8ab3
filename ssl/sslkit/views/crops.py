"""Samples crop boxes, and crops images to them."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslkit.randomness import Keys
from sslkit.views.view import View

_ATTEMPTS = 10


def sample_crop_parameters(view: View, keys: Keys) -> np.ndarray:
    """(rows, attempts + 1, 2): each attempt's height and width relative to an image of area 1, then the position."""
    draws = keys.fork("crop").uniform(2 * _ATTEMPTS + 2).double().numpy().reshape(len(keys), -1, 2)
    minimum, maximum = view.scale
    narrowest, widest = view.ratio
    area = minimum + (maximum - minimum) * draws[:, :-1, 0]
    ratio = narrowest * (widest / narrowest) ** draws[:, :-1, 1]
    draws[:, :-1, 0] = np.sqrt(area / ratio)
    draws[:, :-1, 1] = np.sqrt(area * ratio)
    return draws


def compute_crop_boxes(view: View, draws: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Whole-pixel (top, left, height, width) per row, distributed as torchvision's RandomResizedCrop.

    `sizes` is (height, width) per row, or one such row for all.
    """
    heights = sizes[:, :1]
    widths = sizes[:, 1:]
    trials = np.rint(draws[:, :-1] * np.sqrt(heights * widths)[..., None])
    fits = (trials >= 1) & (trials <= sizes[:, None])
    fits = fits[..., 0] & fits[..., 1]
    first = np.arange(len(draws)), fits.argmax(1)
    extent = trials[first]
    corner = draws[:, -1] * (sizes - extent + 1)
    if not fits[first].all():  # take the largest central box of an allowed ratio
        largest = np.hstack([np.minimum(heights, widths / view.ratio[0]), np.minimum(widths, heights * view.ratio[1])])
        extent = np.where(fits[first][:, None], extent, largest.round().clip(1))
        corner = np.where(fits[first][:, None], corner, (sizes - extent) // 2)
    return np.concatenate([corner, extent], axis=1).astype(np.int64)


def compute_cell_centres(geometry: Tensor, size: int) -> Tensor:
    """Where the cells of a size x size grid over each view lie in its image.

    (..., 6) rows of `Batch.geometry` give (..., size, size, 2): across and down, as fractions of the image.
    """
    top, left, height, width, flipped, turns = geometry[..., None, None].unbind(-3)
    across = (torch.arange(size, device=geometry.device, dtype=geometry.dtype) + 0.5) / size - 0.5
    down = across[:, None]
    cos = (turns * torch.pi / 2).cos()
    sin = (turns * torch.pi / 2).sin()
    across, down = (across * cos - down * sin) * (1 - 2 * flipped), across * sin + down * cos
    return torch.stack([left + width * (across + 0.5), top + height * (down + 0.5)], dim=-1)


def resize_images(images: Tensor, size: tuple[int, int], interpolation: str = "bilinear") -> Tensor:
    """(N, C, H, W) to (N, C, *size), antialiased. torch's uint8 kernel is fastest on channels-last memory."""
    return F.interpolate(images, size, mode=interpolation, antialias=True)


def crop_image(image: Tensor, boxes: np.ndarray, size: int, interpolation: str = "bilinear") -> list[Tensor]:
    """Cut a (1, C, H, W) image of any size into (1, C, size, size) views."""
    return [
        resize_images(image[:, :, top : top + height, left : left + width], (size, size), interpolation)
        for top, left, height, width in boxes.tolist()
    ]


class BatchCropper:
    """Cuts small images on any device. Cropping and resizing is one matrix product per axis."""

    def __init__(
        self, canvas: int, size: int, device: torch.device, dtype: torch.dtype, interpolation: str = "bilinear"
    ) -> None:
        # table[n - 1] resamples n pixels to `size`. It sits in the middle of zeros, so any offset is a window on it.
        table = torch.zeros(canvas, 2 * canvas, size)
        for extent in range(1, canvas + 1):
            weights = resize_images(torch.eye(extent)[None, None], (extent, size), interpolation)
            table[extent - 1, canvas : canvas + extent] = weights[0, 0]
        self._rows = table.flatten(0, 1).to(device, dtype)
        self._canvas = canvas
        self._pixels = torch.arange(canvas, device=device)

    def __call__(self, images: Tensor, boxes: Tensor) -> Tensor:
        """(N, canvas, C, canvas) floats and (N * V, 4) boxes to (N * V, C, size, size).

        With the channels between the two axes, neither product has to copy the images.
        """
        count, canvas, channels, _ = images.shape
        down = self._compute_weights(boxes[:, 0], boxes[:, 2])
        across = self._compute_weights(boxes[:, 1], boxes[:, 3])
        rows = down.mT.reshape(count, -1, canvas) @ images.flatten(2)  # (N, V * size, C * canvas)
        return (rows.view(len(boxes), -1, canvas) @ across).unflatten(1, (-1, channels)).transpose(1, 2)

    def _compute_weights(self, start: Tensor, extent: Tensor) -> Tensor:
        first_row = (2 * extent - 1) * self._canvas - start
        return F.embedding(first_row[:, None] + self._pixels, self._rows)  # (N, canvas, size)
