"""Rows of a feature matrix with their targets, and how solvers standardise them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from sslkit.data.labels.targets import Targets

# Features to (N, targets) scores: about 1 for a class or label that applies, and 0 otherwise.
ScoreFunction = Callable[[Tensor], Tensor]
Link = Literal["identity", "softmax", "sigmoid", "margin"]
_MIN_CLIP_LIMIT = 10
_VALUES_PER_CHUNK = {"cpu": 2**21, "cuda": 2**26}


def get_rows_per_chunk(like: Tensor, width: int) -> int:
    """How many rows of `width` values to work on at a time."""
    return max(256, _VALUES_PER_CHUNK[like.device.type] // max(1, width))


@dataclass(frozen=True)
class FeatureDataset:
    """Rows of a feature matrix, with their targets. Indexing copies no features."""

    matrix: Tensor  # on the device that does the work; the rest is on the host
    rows: Tensor
    targets: Targets
    groups: Tensor | None = None
    # The starts and ends of runs of counts. Each has one scale, since standardising a count would amplify the rarest.
    count_blocks: Sequence[Sequence[int]] = ()

    @staticmethod
    def from_matrix(matrix: Tensor, targets: Targets, groups: Tensor | None = None) -> "FeatureDataset":
        return FeatureDataset(matrix, torch.arange(len(matrix)), targets, groups)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: Tensor) -> "FeatureDataset":
        groups = None if self.groups is None else self.groups[chosen]
        return replace(self, rows=self.rows[chosen], targets=self.targets[chosen], groups=groups)

    def iterate_chunks(self) -> Iterator[Tensor]:
        for rows in self.rows.split(
            get_rows_per_chunk(self.matrix, max(self.matrix.shape[1], len(self.targets.names)))
        ):
            yield self.matrix.index_select(0, rows.to(self.matrix.device))

    def iterate_with_targets(self) -> Iterator[tuple[Tensor, Tensor]]:
        start = 0
        for block in self.iterate_chunks():
            yield block, self.get_target_matrix(slice(start, start := start + len(block)))

    def get_target_matrix(self, rows: slice = slice(None)) -> Tensor:
        """What a perfect predictor would give, on the device."""
        values = self.targets.values[rows].to(self.matrix.device)
        return (F.one_hot(values, len(self.targets.names)) if values.ndim == 1 else values).to(self.matrix.dtype)


class Solver(Protocol):
    def __init__(self, dataset: FeatureDataset) -> None: ...

    def fit(self, strength: float, start: ScoreFunction | None = None, roughly: bool = False) -> ScoreFunction:
        """Minimise the mean loss plus `strength` times the penalty.

        `start` is an earlier fit that may save time. `roughly` is enough to rank strengths.
        """


@dataclass(frozen=True)
class FeatureScaler:
    mean: Tensor
    inverse_std: Tensor
    # No training row lies this many deviations out. A rarely active feature could otherwise reach thousands.
    clip_limit: float

    @staticmethod
    def fit(dataset: FeatureDataset) -> "FeatureScaler":
        # Subtracting one row first avoids cancellation under a large offset.
        origin = dataset.matrix[dataset.rows[0]]
        sums = dataset.matrix.new_zeros(2, 1, dtype=torch.float64)
        for block in dataset.iterate_chunks():
            sums = sums + torch.stack([block.sub_(origin).sum(0), block.square_().sum(0)])
        shift, power = sums / len(dataset)
        mean = origin + shift
        spread = (power - shift**2).clamp_min(0).sqrt()
        dense_width = len(spread) - sum(stop - start for start, stop in dataset.count_blocks)
        for start, stop in dataset.count_blocks:  # beside other features, it gets as much variance as all of those
            counts = spread[start:stop]
            spread[start:stop] = (counts.square().sum() / (dense_width or len(counts))).sqrt() * (counts > 0)
        # A feature that varies only by rounding must not be amplified.
        return FeatureScaler(
            mean.to(origin),
            torch.where(spread > 1e-6 * mean.abs(), 1 / spread, 0).to(origin),
            max(_MIN_CLIP_LIMIT, len(dataset) ** 0.5) if dense_width else torch.inf,
        )

    def to(self, device: torch.device | str) -> "FeatureScaler":
        return FeatureScaler(self.mean.to(device), self.inverse_std.to(device), self.clip_limit)

    def __call__(self, features: Tensor) -> Tensor:
        return (features - self.mean).mul_(self.inverse_std).clamp_(-self.clip_limit, self.clip_limit)


@dataclass(frozen=True)
class LinearModel:
    scaling: FeatureScaler
    weight: Tensor  # (D, targets), of standardised features
    bias: Tensor
    link: Link = "identity"

    def __call__(self, features: Tensor) -> Tensor:
        return apply_link(self.link, torch.addmm(self.bias, self.scaling(features), self.weight))


def apply_link(link: Link, scores: Tensor) -> Tensor:
    match link:
        case "softmax":
            return scores.softmax(1)
        case "sigmoid":
            return scores.double().sigmoid()
        case "margin":
            return (scores + 1) / 2
    return scores


def compute_covariance(blocks: Iterable[Tensor], count: int) -> Tensor:
    """Of centred rows, in float64."""
    return sum(((block.T @ block).double() for block in blocks), torch.tensor(0.0)) / count


def compute_principal_axes(dataset: FeatureDataset, scaling: FeatureScaler) -> tuple[Tensor, Tensor]:
    """The (D, axes) directions in which standardised features are uncorrelated, and their variances.

    A few rows span only as many axes, and a penalised fit stays within those.
    """
    like = dataset.matrix
    blocks = map(scaling, dataset.iterate_chunks())
    if len(dataset) < like.shape[1]:
        rows = torch.cat(list(blocks)).double()
        powers, mixtures = torch.linalg.eigh(rows @ rows.T)  # several times as fast as an SVD
        lengths = torch.where(powers > 1e-12 * powers[-1], powers.rsqrt(), 0)
        return (rows.T @ (mixtures * lengths)).to(like), (powers.clamp_min(0) / len(dataset)).to(like)
    matrix = compute_covariance(blocks, len(dataset))
    if not dataset.count_blocks:  # a sample of rows can miss a rare feature
        matrix.diagonal().clamp_(min=(scaling.inverse_std > 0).double())
    variances, axes = torch.linalg.eigh(matrix)
    return axes.to(like), variances.clamp_min(0).to(like)
