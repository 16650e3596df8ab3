"""Cuts views into a grid of tiles, without low-level cues about their neighbours."""

import torch

from sslkit.errors import InputError
from sslkit.views.view import ViewBatch


def extract_tiles(views: ViewBatch, grid: int, size: int) -> ViewBatch:
    """grid x grid tiles per view, in reading order, each at a random position in its cell.

    The gaps and the jitter keep lines from continuing across a border.
    """
    rows, channels, height, _ = views.inputs.shape
    cell = height // grid
    device = views.inputs.device
    if size > cell:
        raise InputError(f"A {height} px view is too small for {grid} x {grid} patches of {size} px. Raise its size.")
    keys = views.keys.fork("tiles").split(grid * grid)
    offsets = (keys.uniform(2) * (cell - size + 1)).long().view(rows, grid, grid, 2, 1)
    within = torch.arange(grid, device=device)[:, None] * cell + torch.arange(size, device=device)  # (grid, size)
    ys = offsets[..., 0, :] + within[:, None]
    xs = offsets[..., 1, :] + within  # (rows, grid, grid, size)
    indices = (ys[..., :, None] * height + xs[..., None, :]).view(rows, 1, -1).expand(-1, channels, -1)
    tiles = views.inputs.flatten(2).gather(2, indices).view(rows, channels, grid * grid, size, size)
    return ViewBatch(tiles.transpose(1, 2).flatten(0, 1), views.count * grid * grid, keys)


def drop_colour(tiles: ViewBatch, chance: float) -> ViewBatch:
    """With that chance, a tile shows one random channel in all of them, which hides chromatic aberration."""
    channels = tiles.inputs.shape[1]
    dropped, selection = tiles.keys.fork("colour dropping").uniform(2).split(1, dim=1)
    source = torch.where(
        dropped < chance, (selection * channels).long(), torch.arange(channels, device=selection.device)
    )
    return ViewBatch(tiles.inputs.take_along_dim(source[..., None, None], dim=1), tiles.count, tiles.keys)


def standardise_patches(tiles: ViewBatch) -> ViewBatch:
    """Zero mean and unit variance per tile, which hides gradients of light across the image."""
    inputs = torch.nn.functional.layer_norm(tiles.inputs, tiles.inputs.shape[1:], eps=1e-2)
    return ViewBatch(inputs, tiles.count, tiles.keys)
