"""Tree ensembles. scikit-learn grows them, and they are kept as plain arrays, which need no pickle."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sslkit.distributed.cores import count_usable_cores
from sslkit.evaluation.probes.feature_dataset import FeatureDataset, ScoreFunction

TREE_COUNT = 200
MAX_FOREST_VALUES = 2_000_000  # training rows times targets, since each tree stores that many
_ROWS_PER_CHUNK = 256  # whose features stay in a CPU's cache
_LEVELS_PER_PASS = 6  # a leaf is its own child, so finished paths need not be removed at every level


@dataclass(frozen=True)
class Forest:
    """The nodes of all trees. A leaf has the feature -1."""

    roots: Tensor
    features: Tensor
    thresholds: Tensor
    children: Tensor  # (nodes, 2): for values up to the threshold, and above it
    values: Tensor  # (nodes, targets)

    def __call__(self, features: Tensor) -> Tensor:
        return torch.cat(
            [self._predict_chunk(part) for part in features.to(self.values.device).split(_ROWS_PER_CHUNK)]
        ).to(features.device)

    def _predict_chunk(self, features: Tensor) -> Tensor:
        values = features.flatten()
        offsets = (
            torch.arange(len(features), device=features.device).repeat_interleave(len(self.roots)) * features.shape[1]
        )
        nodes = self.roots.repeat(len(features))
        sums = self.values.new_zeros(len(features), self.values.shape[1], dtype=torch.float64)
        children = self.children.flatten()
        while len(nodes):
            for _ in range(_LEVELS_PER_PASS):
                columns = self.features.index_select(0, nodes).clamp_min_(0).add_(offsets)
                is_above = values.index_select(0, columns) > self.thresholds.index_select(0, nodes)
                nodes = children.index_select(0, (2 * nodes).add_(is_above))
            is_leaf = self.features.index_select(0, nodes) < 0
            finished = is_leaf.nonzero()[:, 0]
            leaf_values = self.values.index_select(0, nodes.index_select(0, finished))
            sums.index_add_(0, offsets.index_select(0, finished) // features.shape[1], leaf_values.double())
            unfinished = (~is_leaf).nonzero()[:, 0]
            nodes = nodes.index_select(0, unfinished)
            offsets = offsets.index_select(0, unfinished)
        return sums / len(self.roots)


class RandomForest:
    """Breiman's: a third of the features at each split for quantities, and their square root for classes and labels."""

    estimator_name = "RandomForestRegressor"

    def __init__(self, dataset: FeatureDataset) -> None:
        self.dataset = dataset

    def fit(self, strength: float = 0, start: ScoreFunction | None = None, roughly: bool = False) -> Forest:
        from sklearn import ensemble

        features = torch.cat([block.cpu() for block in self.dataset.iterate_chunks()]).numpy()
        expected = self.dataset.get_target_matrix().cpu().numpy()
        # On 0/1 indicators, the squared error ranks splits as the Gini impurity does.
        max_features = 1 / 3 if self.dataset.targets.task == "regression" else "sqrt"
        estimator = getattr(ensemble, self.estimator_name)(
            TREE_COUNT, max_features=max_features, n_jobs=count_usable_cores(), random_state=0
        )
        estimator.fit(np.asfortranarray(features), expected[:, 0] if expected.shape[1] == 1 else expected)
        return _convert_trees([tree.tree_ for tree in estimator.estimators_])


class ExtraTrees(RandomForest):
    """Thresholds are random (Geurts et al., 2006), which is faster and smoother on dense features."""

    estimator_name = "ExtraTreesRegressor"


def _convert_trees(trees: list[Any]) -> Forest:
    sizes = [tree.node_count for tree in trees]
    roots = np.cumsum(sizes) - sizes
    children = np.concatenate([np.column_stack([tree.children_left, tree.children_right]) for tree in trees])
    is_leaf = children[:, 0] < 0
    children = np.where(is_leaf[:, None], np.arange(len(children))[:, None], children + roots.repeat(sizes)[:, None])
    features = np.where(is_leaf, -1, np.concatenate([tree.feature for tree in trees]))
    thresholds = np.concatenate([tree.threshold for tree in trees])
    values = np.concatenate([tree.value[..., 0] for tree in trees], dtype=np.float32)
    return Forest(*map(torch.from_numpy, (roots, features, thresholds, children, values)))
