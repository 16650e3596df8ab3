"""Each point's nearest other points. Large sets are searched within k-means cells, in about N ** 1.5 time."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from sslkit.evaluation.kmeans import fit_centroids
from sslkit.evaluation.probes.feature_dataset import get_rows_per_chunk
from sslkit.evaluation.splits import build_permutation

_MAX_EXACT_POINTS = 8192
_SEARCHED_CELLS = 3  # per point, so that a neighbour just across a border is found
_FITTED_POINTS_PER_CELL = 40


def normalise_features(features: Tensor, mean: Tensor | None = None) -> Tensor:
    """Centred unit vectors, among which distance ranks as cosine does. It overwrites `features`."""
    features.sub_(features.mean(0) if mean is None else mean)
    return F.normalize(features, dim=1, out=features)


def find_neighbours(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """(N, count) squared distances and indices, nearest first. Where too few are found, the distance is infinite."""
    distances = points.new_full((len(points), count), torch.inf)
    indices = torch.zeros_like(distances, dtype=torch.int64)
    for members, queries in _iterate_cells(points):
        candidates = points[members]
        norms = candidates.square().sum(1)
        for rows in queries.split(get_rows_per_chunk(points, len(members))):
            block = points[rows]
            nearest = torch.addmm(norms, block, candidates.T, alpha=-2).topk(
                min(count + 1, len(members)), largest=False
            )
            found = members[nearest.indices]
            new_distances = (nearest.values + block.square().sum(1, keepdim=True)).clamp_min(0)
            new_distances[found == rows[:, None]] = torch.inf
            best = torch.cat([distances[rows], new_distances], dim=1).topk(count, largest=False)
            distances[rows] = best.values
            indices[rows] = torch.cat([indices[rows], found], dim=1).gather(1, best.indices)
    return distances, indices


def _iterate_cells(points: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each cell's members, and the points that search it."""
    if len(points) <= _MAX_EXACT_POINTS:
        rows = torch.arange(len(points), device=points.device)
        yield rows, rows
        return
    cell_count = math.isqrt(len(points))
    centroids = fit_centroids(
        points[build_permutation(len(points))[: _FITTED_POINTS_PER_CELL * cell_count]], cell_count, 6
    )
    norms = centroids.square().sum(1)
    blocks = points.split(get_rows_per_chunk(points, cell_count))
    cells = torch.cat(
        [
            torch.addmm(norms, block, centroids.T, alpha=-2).topk(_SEARCHED_CELLS, largest=False).indices
            for block in blocks
        ]
    )
    all_members = split_by_label(cells[:, 0], cell_count)
    all_visitors = split_by_label(cells[:, 1:].flatten(), cell_count)
    for members, visitors in zip(all_members, all_visitors, strict=True):
        if len(members) > _MAX_EXACT_POINTS:  # a mass of nearly equal points, which would take quadratic time
            parts = members[points[members, 0].argsort()].split(_MAX_EXACT_POINTS)
            yield from zip(parts, parts, strict=True)
        elif len(members):
            yield members, torch.cat([members, visitors // (_SEARCHED_CELLS - 1)])


def split_by_label(labels: Tensor, count: int) -> tuple[Tensor, ...]:
    """The rows that have each of `count` labels."""
    return labels.argsort(stable=True).split(labels.bincount(minlength=count).tolist())
