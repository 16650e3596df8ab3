"""A balanced subset by hierarchical k-means (Vo et al., 2024)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sslkit.curation.neighbours import split_by_label
from sslkit.evaluation.kmeans import assign_to_centroids, refine_centroids, seed_centroids
from sslkit.evaluation.splits import build_permutation

_POINTS_PER_LEAF = 12
_MAX_LEAVES = 4096
_BRANCHING = 4
_MIN_TOP_CLUSTERS = 10
_FITTED_POINTS_PER_CLUSTER = 30
_ITERATIONS = 8
_RESAMPLING_ROUNDS = 5
_RESAMPLED_PER_CLUSTER = 2


@dataclass(frozen=True)
class ClusterTree:
    parents: list[Tensor]  # on the host: each point's leaf, then each cluster's parent, level by level

    @staticmethod
    def fit(points: Tensor, seed: int = 0) -> "ClusterTree":
        """k-means gives dense regions fewer centroids than their share of points. Each level flattens further."""
        parents: list[Tensor] = []
        count = max(1, min(_MAX_LEAVES, len(points) // _POINTS_PER_LEAF))
        while True:
            centroids = _fit_level(points, count, _RESAMPLING_ROUNDS * bool(parents), seed)
            parents.append(assign_to_centroids(points, centroids)[1].cpu())
            points = centroids
            count //= _BRANCHING
            if count < _MIN_TOP_CLUSTERS:
                return ClusterTree([*parents, torch.zeros(len(points), dtype=torch.int64)])

    def get_top_clusters(self) -> Tensor:
        """Of each point."""
        clusters = self.parents[0]
        for parents in self.parents[1:-1]:
            clusters = parents[clusters]
        return clusters

    def sample(self, size: int, seed: int = 0) -> Tensor:
        """A mask of `size` points. Each cluster divides its quota among its children as evenly as their sizes allow."""
        sizes = [torch.ones_like(self.parents[0])]
        for parents, count in zip(self.parents, map(len, self.parents[1:]), strict=False):
            sizes.append(torch.zeros(count, dtype=torch.int64).index_add_(0, parents, sizes[-1]))
        quotas = torch.tensor([size])
        for parents, capacities in zip(reversed(self.parents), reversed(sizes), strict=True):
            shuffled = build_permutation(len(parents), seed)
            child_quotas = torch.zeros_like(capacities)
            for quota, children in zip(quotas.tolist(), split_by_label(parents[shuffled], len(quotas)), strict=True):
                child_quotas[shuffled[children]] = divide_evenly(quota, capacities[shuffled[children]])
            quotas = child_quotas
        return quotas > 0


def divide_evenly(total: int, capacities: Tensor) -> Tensor:
    """Whole quotas that sum to `total`. Earlier entries get any remainder."""
    if total >= capacities.sum():
        return capacities
    ascending = capacities.sort().values
    larger_counts = torch.arange(len(ascending), 0, -1)
    smaller_sums = ascending.cumsum(0) - ascending
    first_open = int((smaller_sums + ascending * larger_counts <= total).sum())
    level, remainder = divmod(total - int(smaller_sums[first_open]), int(larger_counts[first_open]))
    has_room = capacities > level
    return capacities.clamp_max(level) + (has_room & (has_room.cumsum(0) <= remainder))


def _fit_level(points: Tensor, count: int, resampling_rounds: int, seed: int) -> Tensor:
    sample = points[build_permutation(len(points), seed)[: _FITTED_POINTS_PER_CLUSTER * count]]
    centroids = refine_centroids(sample, seed_centroids(sample, count, seed), _ITERATIONS)
    for round_index in range(resampling_rounds):
        distances, clusters = assign_to_centroids(points, centroids)
        order = distances.argsort()
        central = torch.cat([rows[:_RESAMPLED_PER_CLUSTER] for rows in split_by_label(clusters[order], count)])
        sample = points[order[central]]
        if len(sample) > count:
            centroids = refine_centroids(sample, seed_centroids(sample, count, seed + round_index), _ITERATIONS)
    return centroids
