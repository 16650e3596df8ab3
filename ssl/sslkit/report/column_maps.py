"""The feature map coloured by a table's column, and how strongly that column shows in the features."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslkit.data.labels.columns import NUMBER, UNLABELLED, get_column_key
from sslkit.data.sources import Source
from sslkit.report.charts import COLOURS

_BATCH_COLUMNS = ("batch", "plate", "site", "slide", "scanner", "group")
_NEIGHBOUR_COUNT = 10
_SEQUENTIAL_COLOURS = ("#440154", "#3b528b", "#21918c", "#5ec962", "#e3c800")


@dataclass(frozen=True)
class ColumnMap:
    title: str
    values: list[str]  # of each point
    colours: dict[str, str]
    note: str = ""


def choose_colours(values: list[str]) -> dict[str, str]:
    """For the commonest values."""
    commonest = Counter(filter(None, values)).most_common(len(COLOURS))
    return dict(zip(sorted(value for value, _ in commonest), COLOURS, strict=False))


def build_column_maps(source: Source, columns: Sequence[str], indices: list[int], features: Tensor) -> list[ColumnMap]:
    """For `columns`, or else for those that usually name a batch. `indices` holds each point's sample."""
    maps = []
    for column in columns or [name for name in source.columns if get_column_key(name) in _BATCH_COLUMNS]:
        for name, cells in source.read_annotations([column]).items():
            values, colours = _bin_numbers([cells[index] for index in indices])
            maps.append(
                ColumnMap(
                    f"Map of the features, by {name}",
                    values,
                    colours,
                    _describe_agreement(name, values, indices, features),
                )
            )
    return maps


def _bin_numbers(values: list[str]) -> tuple[list[str], dict[str, str]]:
    """Many different numbers become quintiles."""
    distinct = set(values) - {UNLABELLED}
    if len(distinct) <= len(COLOURS) or not all(map(NUMBER.fullmatch, distinct)):
        return values, choose_colours(values)
    edges = np.quantile([float(value) for value in values if value], np.linspace(0, 1, len(_SEQUENTIAL_COLOURS) + 1))
    names = [f"{low:.4g} to {high:.4g}" for low, high in pairwise(edges)]
    binned = [value and names[np.searchsorted(edges[1:-1], float(value))] for value in values]
    return binned, dict(zip(names, _SEQUENTIAL_COLOURS, strict=True))


def compute_neighbour_agreement(values: list[str], samples: list[int], features: Tensor) -> tuple[float, float] | None:
    """The fraction of nearest neighbours with a point's own value, and that of all other points.

    Tiles of one sample are not each other's neighbours.
    """
    is_known = torch.tensor(list(map(bool, values)))
    codes = torch.from_numpy(np.unique(values, return_inverse=True)[1])[is_known]
    owners = torch.tensor(samples)[is_known]
    is_other = owners[:, None] != owners
    if len(owners.unique()) < 2:
        return None
    directions = F.normalize(features[is_known], dim=1)
    cosines = (directions @ directions.T).where(is_other, -torch.inf)
    nearest = cosines.topk(min(_NEIGHBOUR_COUNT, int(is_other.sum(1).min()))).indices
    is_same = (codes[:, None] == codes).double()
    return float(is_same.gather(1, nearest).mean()), float(is_same[is_other].mean())


def _describe_agreement(column: str | None, values: list[str], samples: list[int], features: Tensor) -> str:
    agreement = compute_neighbour_agreement(values, samples, features)
    if not agreement:
        return ""
    return (
        f"{agreement[0]:.0%} of a sample's nearest neighbours have its {column}, against {agreement[1]:.0%} by chance."
    )
