"""Chooses the samples to label: a typical one from each region that no label covers yet."""

import torch
from torch import Tensor

from sslkit.curation.neighbours import split_by_label
from sslkit.evaluation.kmeans import assign_to_centroids, refine_centroids, seed_centroids
from sslkit.evaluation.splits import build_permutation

_MIN_FITTED_POINTS = 50_000
_FITTED_POINTS_PER_CLUSTER = 20
_ITERATIONS = 20


def select_representatives(points: Tensor, labelled: Tensor, count: int, seed: int = 0) -> tuple[list[int], list[int]]:
    """The indices of `count` points, and how many points each stands for, the most first.

    They are the points nearest to new k-means centroids. The `labelled` features are centroids that cannot move.
    """
    sample = points[build_permutation(len(points), seed)[: max(_MIN_FITTED_POINTS, _FITTED_POINTS_PER_CLUSTER * count)]]
    initial = torch.cat([labelled, seed_centroids(sample, count, seed, labelled)])
    centroids = refine_centroids(sample, initial, _ITERATIONS, fixed_count=len(labelled))
    distances, clusters = assign_to_centroids(points, centroids)
    order = distances.argsort(stable=True)
    members = sorted(split_by_label(clusters[order], len(centroids))[len(labelled) :], key=len, reverse=True)
    chosen = {int(order[rows[0]]): len(rows) for rows in members if len(rows)}
    for index in reversed(order.tolist()):  # equal points leave clusters empty
        if len(chosen) == count:
            break
        chosen.setdefault(index, 1)
    return list(chosen), list(chosen.values())
