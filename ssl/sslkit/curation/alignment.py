"""Compares two thumbnails after aligning them, so that a slightly cropped copy still matches."""

import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_SHIFT = 0.2  # of half the image's size
_MAX_ZOOM = 0.2
# Each level's size, its Gauss-Newton steps, and the correlation below which a pair goes no further.
_LEVELS = ((8, 2, 0.6), (16, 3, 0.7), (32, 2, 0.0))
_BLOCK_GRID = 4
_FLAT_BLOCK_POWER = 0.05  # relative to the mean over the blocks
_MIN_DETAIL_CORRELATION = 0.6


def compute_similarity(first: Tensor, second: Tensor, noise: Tensor) -> Tensor:
    """(N,) in [0, 1], for two (N, 32, 32) batches: how well their fine detail agrees in the second worst of 16 blocks.

    A correlation over the whole image would be high for any two that share a horizon or a round cell. `noise` is each
    pair's standard deviation that compression may add, in the batches' units.
    """
    similarities = first.new_zeros(len(first))
    rows = torch.arange(len(first), device=first.device)
    warps = first.new_zeros(len(first), 4)  # the shift across and down, then the zoom across and down
    for size, step_count, min_correlation in _LEVELS:
        if not len(rows):
            return similarities
        fixed, moving = (F.avg_pool2d(images[rows, None], len(first[0]) // size) for images in (first, second))
        warps = _align_images(fixed, moving, warps, step_count)
        moved, is_inside = _warp_images(moving, warps)
        is_kept = _correlate(fixed, moved, is_inside) >= min_correlation
        rows, warps, fixed, moved, is_inside = (values[is_kept] for values in (rows, warps, fixed, moved, is_inside))
    if len(rows):
        similarities[rows] = _compare_detail(fixed, moved, is_inside, noise[rows])
    return similarities


def _get_coordinates(images: Tensor) -> Tensor:
    """Of the pixels' centres along one axis, in [-1, 1]."""
    size = images.shape[2]
    return (2 * torch.arange(size, device=images.device) + 1) / size - 1


def _warp_images(images: Tensor, warps: Tensor) -> tuple[Tensor, Tensor]:
    """Resample (N, 1, S, S) images. Also return where the result comes from inside them."""
    size = images.shape[2]
    positions = warps[:, :2, None] + (1 + warps[:, 2:, None]) * _get_coordinates(images)  # (N, 2, S)
    pixel_positions = ((positions + 1) * size / 2 - 0.5).clamp(0, size - 1)
    # Linear interpolation along each axis is one small matrix product.
    weights = (1 - (pixel_positions[..., None] - torch.arange(size, device=images.device)).abs()).clamp_min_(0)
    is_inside = positions.abs() <= 1 - 0.5 / size
    return (weights[:, 1] @ images[:, 0] @ weights[:, 0].mT)[:, None], (
        is_inside[:, 1, :, None] & is_inside[:, 0, None]
    )[:, None]


def _standardise(images: Tensor, is_inside: Tensor) -> Tensor:
    count = is_inside.sum((2, 3), keepdim=True)
    centred = (images - (images * is_inside).sum((2, 3), keepdim=True) / count) * is_inside
    return centred * (centred.square().sum((2, 3), keepdim=True) / count + 1e-9).rsqrt()


def _correlate(first: Tensor, second: Tensor, is_inside: Tensor) -> Tensor:
    return (_standardise(first, is_inside) * _standardise(second, is_inside)).sum((1, 2, 3)) / is_inside.sum((1, 2, 3))


def _align_images(fixed: Tensor, moving: Tensor, warps: Tensor, step_count: int) -> Tensor:
    """Lucas-Kanade steps on the gradients of `fixed`."""
    size = fixed.shape[2]
    coordinates = _get_coordinates(fixed)
    down, across = torch.gradient(
        fixed[:, 0] / (fixed.std((1, 2, 3))[:, None, None] + 1e-6), spacing=2 / size, dim=(1, 2)
    )
    jacobians = torch.stack([across, down, across * coordinates, down * coordinates[:, None]], dim=1).flatten(2)
    hessians = jacobians @ jacobians.mT + 0.1 * size**2 * torch.eye(4, device=fixed.device)
    solvers = torch.linalg.inv_ex(hessians).inverse @ jacobians
    limits = warps.new_tensor([_MAX_SHIFT, _MAX_SHIFT, _MAX_ZOOM, _MAX_ZOOM])
    for _ in range(step_count):
        moved, is_inside = _warp_images(moving, warps)
        residuals = _standardise(fixed, is_inside) - _standardise(moved, is_inside)
        warps = (warps + (solvers * residuals.flatten(2)).sum(2)).clamp(-limits, limits)
    return warps


def _compare_detail(first: Tensor, second: Tensor, is_inside: Tensor, noise: Tensor) -> Tensor:
    first, second = (_extract_detail(images) * is_inside for images in (first, second))
    first_power, second_power = (images.square().mean((2, 3), keepdim=True) + 1e-9 for images in (first, second))
    first = first * first_power.rsqrt()
    second = second * second_power.rsqrt()
    errors, powers = (
        F.adaptive_avg_pool2d(values / 2, _BLOCK_GRID).flatten(1)
        for values in ((first - second) ** 2, first**2 + second**2)
    )
    noise_power = noise[:, None] ** 2 / first_power.minimum(second_power).flatten(1)
    unexplained = (errors - noise_power).clamp_min(0) / (powers + _FLAT_BLOCK_POWER)
    # Noise explains any difference between two flat images, so what detail they have must also correlate.
    correlation = 1 - (errors / (powers + _FLAT_BLOCK_POWER)).sum(1) / (powers / (powers + _FLAT_BLOCK_POWER)).sum(1)
    return (1 - unexplained.topk(2).values[:, 1]).clamp_min(0) * (correlation >= _MIN_DETAIL_CORRELATION)


def _extract_detail(images: Tensor) -> Tensor:
    """A band-pass filter. The finest detail does not survive resampling and JPEG."""
    offsets = torch.arange(images.shape[2], device=images.device)
    fine, coarse = ((-((offsets[:, None] - offsets) ** 2) / (2 * sigma**2)).softmax(1) for sigma in (0.7, 2.0))
    return fine @ images @ fine.T - coarse @ images @ coarse.T
