"""Spherical k-means."""

import torch
import torch.nn.functional as F
from torch import Tensor

_SCORES_PER_CHUNK = 2**24


def spherical_kmeans(points: Tensor, centroids: Tensor, iterations: int) -> tuple[Tensor, Tensor]:
    """Moves (K, D) `centroids` among (N, D) unit `points`. Returns them, and each point's nearest. Empty ones stay."""
    parts = points.split(max(1, _SCORES_PER_CHUNK // len(centroids)))
    for _ in range(iterations):
        sums = torch.zeros_like(centroids)
        for part in parts:
            scores = part @ centroids.T
            members = torch.zeros_like(scores).scatter_(1, scores.max(1, keepdim=True).indices, 1)
            sums.addmm_(members.T, part)  # a GPU's index_add_ would round differently on each process
        centroids = torch.where(sums.any(1, keepdim=True), F.normalize(sums, dim=1), centroids)
    return centroids, torch.cat([(part @ centroids.T).max(1).indices for part in parts])
