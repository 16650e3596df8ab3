"""Euclidean k-means on any device, in chunks."""

import torch
from torch import Tensor

from sslkit.evaluation.probes.feature_dataset import get_rows_per_chunk
from sslkit.evaluation.splits import build_permutation

_SEEDING_ROUNDS = 64


def assign_to_centroids(points: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's squared distance to its nearest centroid, and that centroid's index."""
    norms = centroids.square().sum(1)
    distances = points.new_empty(len(points))
    indices = points.new_empty(len(points), dtype=torch.int64)
    step = get_rows_per_chunk(points, max(centroids.shape))
    for start in range(0, len(points), step):
        rows = slice(start, start + step)
        nearest = torch.addmm(norms, points[rows], centroids.T, alpha=-2).min(1)
        distances[rows] = nearest.values + points[rows].square().sum(1)
        indices[rows] = nearest.indices
    return distances.clamp_min_(0), indices


def refine_centroids(points: Tensor, centroids: Tensor, iterations: int, fixed_count: int = 0) -> Tensor:
    """Lloyd's iterations. A centroid without points stays where it is, as the first `fixed_count` do."""
    for _ in range(iterations):
        _, indices = assign_to_centroids(points, centroids)
        sums = torch.zeros_like(centroids).index_add_(0, indices, points)
        counts = indices.bincount(minlength=len(centroids))[:, None]
        counts[:fixed_count] = 0
        centroids = torch.where(counts > 0, sums / counts, centroids)
    return centroids


def seed_centroids(points: Tensor, count: int, seed: int = 0, fixed: Tensor | None = None) -> Tensor:
    """k-means++, which draws each point in proportion to its squared distance from `fixed` and the earlier ones.

    Many centroids are drawn in batches.
    """
    generator = torch.Generator().manual_seed(seed)
    distances = assign_to_centroids(points, fixed)[0] if fixed is not None and len(fixed) else None
    chosen = list[Tensor]()
    remaining = count
    while remaining:
        batch_size = min(remaining, 1 + count // _SEEDING_ROUNDS)
        weights = torch.ones(len(points)) if distances is None else distances.cpu() + 1e-12
        chosen.append(points[weights.multinomial(batch_size, generator=generator)])
        to_new = assign_to_centroids(points, chosen[-1])[0]
        distances = to_new if distances is None else distances.minimum(to_new)
        remaining -= batch_size
    return torch.cat(chosen)


def fit_centroids(points: Tensor, count: int, iterations: int = 10, seed: int = 0) -> Tensor:
    """Start from `count` random points."""
    return refine_centroids(points, points[build_permutation(len(points), seed)[:count]], iterations)
