"""Photometric operations on (N, C, H, W) floats in [0, 1], with one parameter per image.

They match torchvision's, and may overwrite their input.
"""

from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_LUMA = (0.2989, 0.587, 0.114)
_NOISE_WINDOWS = 2**20


def _reshape_per_image(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def compute_luminance(images: Tensor) -> Tensor:
    """(N, 1, H, W). Channels that are not RGB count equally."""
    if images.shape[1] != 3:
        return images.mean(1, keepdim=True)
    red, green, blue = images.split(1, dim=1)
    return (red * _LUMA[0]).add_(green, alpha=_LUMA[1]).add_(blue, alpha=_LUMA[2])


def blend(images: Tensor, factor: Tensor, is_contrast: Tensor, is_saturation: Tensor, is_8_bit: bool) -> Tensor:
    """Brightness, contrast or saturation: each blends with a target (black, mean grey, grey), in one formula.

    Images that are not 8-bit are not clipped, and each of their channels keeps its own mean under a change of contrast.
    """
    grey = compute_luminance(images)
    rest = 1 - factor
    offset = (grey if is_8_bit else images).mean((2, 3), keepdim=True) * _reshape_per_image(rest * is_contrast)
    target = grey.mul_(_reshape_per_image(rest * is_saturation))
    torch.addcmul(target.add_(offset) if is_8_bit else target + offset, images, _reshape_per_image(factor), out=images)
    return images.clamp_(0, 1) if is_8_bit else images


def shift_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Rotate the HSV hue of RGB images, without the usual branches on which channel is largest."""
    red, green, blue = images.split(1, dim=1)
    high = torch.maximum(green, blue)
    low = torch.minimum(green, blue)
    value = torch.maximum(red, high)
    floor = torch.minimum(red, low)
    chroma = value - floor
    # The way round the hexagon from red, 0 to 3 sixths: one channel rises, red falls, then the other rises.
    away = high.add_(low).sub_(floor, alpha=2).add_(value).sub_(red)
    sixths = away.div_(chroma.clamp_min(1e-12)).copysign_(green - blue).add_(_reshape_per_image(6 * turns))
    # Each channel falls from `value` as the hue moves from 1 to 2 sixths away from its own.
    distance = sixths - torch.arange(0, 6, 2, device=images.device, dtype=images.dtype).view(1, 3, 1, 1)
    distance = distance.sub_((distance * (1 / 6)).round_(), alpha=6).abs_()
    return torch.addcmul(value, distance.sub_(1).clamp_(0, 1), chroma, value=-1, out=images)


def to_grey(images: Tensor) -> Tensor:
    return compute_luminance(images).expand_as(images)


def blur(images: Tensor, sigma: Tensor, radius: int) -> Tensor:
    """A Gaussian of 2 * radius + 1 taps per axis, with reflected edges."""
    count, channels, height, width = images.shape
    radius = min(radius, height - 1, width - 1)
    offsets = torch.arange(-radius, radius + 1, device=images.device, dtype=images.dtype)
    exponents = -0.5 * (offsets / sigma[:, None]) ** 2
    # Denormal taps would slow a CPU tenfold.
    taps = exponents.clamp_min(-30).softmax(1).repeat_interleave(channels, dim=0)
    planes = F.pad(images, [radius] * 4, mode="reflect").flatten(0, 1)[None]
    planes = F.conv2d(planes, taps[:, None, None, :], groups=count * channels)
    return F.conv2d(planes, taps[:, None, :, None], groups=count * channels).view_as(images)


def solarize(images: Tensor) -> Tensor:
    return torch.minimum(images, 1 - images)


def flip(images: Tensor) -> Tensor:
    return images.flip(3)


def rotate_quarter_turns(images: Tensor, quarters: int) -> Tensor:
    return images.rot90(quarters, (2, 3))


def add_noise(images: Tensor, deviation: Tensor, offset: Tensor) -> Tensor:
    """Gaussian noise: for each image, a window on one fixed sequence, starting at `offset` in [0, 1).

    Hashing a key for every pixel would take longer than all the other operations together.
    """
    windows = _get_noise(images[0].numel() + _NOISE_WINDOWS, images.device).unfold(0, images[0].numel(), 1)
    return images.addcmul_(windows[(offset * _NOISE_WINDOWS).long()].view_as(images), _reshape_per_image(deviation))


@torch.compiler.assume_constant_result
def _get_noise(length: int, device: torch.device) -> Tensor:
    return _draw_noise(length, device)


@lru_cache(16)
def _draw_noise(length: int, device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).standard_normal(length, np.float32)).to(device)
