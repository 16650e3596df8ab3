"""Measures how far a sample's features lie from those of the training set."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sslkit.data.labels.targets import Targets
from sslkit.evaluation.kmeans import assign_to_centroids, fit_centroids
from sslkit.evaluation.probes.feature_dataset import FeatureDataset, FeatureScaler
from sslkit.evaluation.splits import build_permutation

_MAX_CENTROIDS = 256
_ROWS_PER_CENTROID = 8
_THRESHOLD_QUANTILE = 0.99


@dataclass(frozen=True)
class NoveltyDetector:
    """The distance to the nearest k-means centroid of the standardised training features.

    Unlike a nearest-neighbour search, its size and its time do not grow with the training set.
    """

    scaling: FeatureScaler
    centroids: Tensor
    threshold: float  # the distance that 99% of held-out training samples are within

    @staticmethod
    def fit(features: Tensor, count_blocks: Sequence[Sequence[int]] = ()) -> "NoveltyDetector":
        """From a sample of at least 2 training rows."""
        rows = build_permutation(len(features))
        is_held_out = torch.arange(len(rows)) % 3 == 1
        no_targets = Targets("regression", [], features[:, :0])
        scaling = FeatureScaler.fit(
            FeatureDataset(features, rows[~is_held_out], no_targets[rows[~is_held_out]], None, count_blocks)
        )
        points = scaling(features[rows])
        fitted = points[~is_held_out]
        centroids = fit_centroids(fitted, max(1, min(_MAX_CENTROIDS, len(fitted) // _ROWS_PER_CENTROID)))
        distances = assign_to_centroids(points[is_held_out], centroids)[0].sqrt()
        threshold = distances.quantile(_THRESHOLD_QUANTILE, interpolation="higher")
        return NoveltyDetector(scaling, centroids, max(float(threshold), 1e-6))

    def compute_novelty(self, features: Tensor) -> Tensor:
        """(N,) distances in units of the threshold."""
        return assign_to_centroids(self.scaling(features), self.centroids)[0].sqrt() / self.threshold
