"""The weighted nearest-neighbour vote of the self-supervised literature."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sslkit.data.labels.targets import Targets
from sslkit.evaluation.probes.feature_dataset import FeatureDataset, ScoreFunction

NEIGHBOUR_COUNT = 20
TEMPERATURE = 0.07
_SIMILARITIES_PER_CHUNK = {"cpu": 2**22, "cuda": 2**28}


def find_nearest(dataset: FeatureDataset, queries: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The cosine similarities and the indices of each query's nearest rows, nearest first."""
    queries = F.normalize(queries, dim=1)
    start = 0
    cosines = queries.new_zeros(len(queries), 0)
    indices = queries.new_zeros(len(queries), 0, dtype=torch.int64)
    for block in dataset.iterate_chunks():
        block = F.normalize(block, dim=1)
        parts = queries.split(max(1, _SIMILARITIES_PER_CHUNK[block.device.type] // len(block)))
        best = [(part @ block.T).topk(min(count, len(block)), sorted=False) for part in parts]
        cosines = torch.cat([cosines, torch.cat([top.values for top in best])], dim=1)
        indices = torch.cat([indices, torch.cat([top.indices for top in best]) + start], dim=1)
        cosines, kept = cosines.topk(min(count, cosines.shape[1]))
        indices = indices.gather(1, kept)
        start = start + len(block)
    return cosines, indices


@dataclass(frozen=True)
class NeighbourVote:
    """The mean target of the nearest examples, weighted by exp(cosine / temperature)."""

    dataset: FeatureDataset

    def __call__(self, queries: Tensor) -> Tensor:
        targets = self.dataset.targets
        truth = targets.values.to(queries.device)
        cosines, indices = find_nearest(self.dataset, queries, NEIGHBOUR_COUNT)
        votes = (cosines.double() / TEMPERATURE).softmax(1)
        if targets.task == "classification":
            return votes.new_zeros(len(queries), len(targets.names)).scatter_add_(1, truth[indices], votes)
        return F.embedding_bag(indices, truth, per_sample_weights=votes, mode="sum")


class NearestNeighbours:
    def __init__(self, dataset: FeatureDataset) -> None:
        self.dataset = dataset

    def fit(self, strength: float = 0, start: ScoreFunction | None = None, roughly: bool = False) -> NeighbourVote:
        return NeighbourVote(self.dataset)


def predict_knn(reference: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """Each query's class number."""
    targets = Targets("classification", [""] * (int(labels.max()) + 1), labels)
    return NearestNeighbours(FeatureDataset.from_matrix(reference, targets)).fit()(queries).argmax(1)
