"""Block masks over a grid of patches."""

import torch
from torch import Tensor

from sslkit.randomness import Keys

_BLOCK_COUNT = 12
_MIN_ASPECT_RATIO = 0.3


def sample_block_order(keys: Keys, grid: int, largest: float) -> Tensor:
    """(rows, grid * grid) patch numbers, one random rectangle after another, so that any first few form blocks.

    A rectangle covers up to half of `largest`, the greatest fraction that will be masked.
    """
    draws = keys.fork("blocks").uniform(4 * _BLOCK_COUNT).view(-1, _BLOCK_COUNT, 4)
    area = grid**2 * largest * (0.1 + 0.4 * draws[..., 0])
    aspect = _MIN_ASPECT_RATIO ** (2 * draws[..., 1] - 1)
    extent = torch.stack([area * aspect, area / aspect], dim=2).sqrt().round().clamp(1, grid)  # (rows, blocks, 2)
    corner = (draws[..., 2:] * (grid - extent + 1)).floor()
    offsets = torch.arange(grid, device=draws.device) - corner[..., None]
    in_rows, in_columns = ((offsets >= 0) & (offsets < extent[..., None])).unbind(2)  # (rows, blocks, grid) each
    covered = (in_rows[..., :, None] & in_columns[..., None, :]).flatten(2)
    numbers = torch.arange(_BLOCK_COUNT, device=draws.device)[:, None]
    scattered = _BLOCK_COUNT + keys.fork("leftovers").uniform(grid * grid)
    return torch.where(covered, numbers, scattered[:, None]).amin(1).argsort(dim=1, stable=True)


def compute_block_distances(keys: Keys, grid: int, area: float, aspect_range: tuple[float, float]) -> Tensor:
    """(rows, grid * grid): each patch's distance from a random rectangle's centre, which is 1 at its edge.

    The rectangle lies inside the grid, and covers the fraction `area`. The nearest patches form a block of any count.
    """
    draws = keys.uniform(3)
    narrowest, widest = aspect_range
    aspect = narrowest + (widest - narrowest) * draws[:, 0]
    extent = torch.stack([area * aspect, area / aspect], dim=1).sqrt().clamp_max(1)  # (rows, 2)
    centre = extent / 2 + draws[:, 1:] * (1 - extent)
    cells = (torch.arange(grid, device=draws.device) + 0.5) / grid
    down, across = (2 * (cells - centre[..., None]).abs() / extent[..., None]).unbind(1)  # (rows, grid) each
    return torch.maximum(down[:, :, None], across[:, None]).flatten(1)
