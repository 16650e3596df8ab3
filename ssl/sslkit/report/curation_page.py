"""The page of `curate`: duplicate groups, clusters and outliers."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from sslkit.data.sampler import sample_indices
from sslkit.report.gallery import Grid, Thumbnail
from sslkit.report.page import load_template

_ROW_LENGTH = 6
_GROUP_LENGTH = 3
_MAX_DUPLICATE_GROUPS = 24
_OUTLIER_COUNT = 4 * _ROW_LENGTH
DrawSample = Callable[[int], Thumbnail]


@dataclass(frozen=True)
class CurationSummary:
    location: str
    noun: str
    sample_count: int
    copies: np.ndarray  # sample indices
    originals: np.ndarray  # of each copy
    distinct: np.ndarray  # sample indices. The remaining fields have a value for each
    clusters: np.ndarray
    is_kept: np.ndarray
    outlier_scores: np.ndarray

    def describe(self) -> str:
        unreadable_count = self.sample_count - len(self.copies) - len(self.distinct)
        return (
            f"Kept {self.is_kept.sum():,} of {self.sample_count:,} {self.noun}. "
            f"Dropped {len(self.copies):,} duplicates, "
            f"{(~self.is_kept).sum():,} from over-represented clusters and {unreadable_count:,} unreadable ones."
        )


def _build_duplicate_grids(summary: CurationSummary, draw: DrawSample) -> list[Grid]:
    groups = defaultdict[int, list[int]](list)
    for copy, original in zip(summary.copies.tolist(), summary.originals.tolist(), strict=True):
        groups[original].append(copy)
    largest = sorted(groups, key=lambda original: -len(groups[original]))[:_MAX_DUPLICATE_GROUPS]
    return [
        Grid(
            f"{len(groups[original]) + 1:,} copies",
            "",
            [[replace(draw(original), caption="original"), *map(draw, groups[original][: _GROUP_LENGTH - 1])]],
        )
        for original in largest
    ]


def _build_cluster_grids(summary: CurationSummary, draw: DrawSample) -> list[Grid]:
    grids = []
    for cluster in np.unique(summary.clusters).tolist():
        is_member = summary.clusters == cluster
        members = summary.distinct[is_member]
        note = f"{len(members):,} {summary.noun}, of which {summary.is_kept[is_member].sum():,} are kept."
        grids.append(
            Grid(
                f"Cluster {cluster}",
                note,
                [list(map(draw, members[sample_indices(len(members), _ROW_LENGTH)].tolist()))],
            )
        )
    return grids


def _build_outlier_grids(summary: CurationSummary, draw: DrawSample) -> list[Grid]:
    rows = (-summary.outlier_scores).argsort()[:_OUTLIER_COUNT].tolist()
    thumbnails = [
        replace(draw(int(summary.distinct[row])), caption=f"{summary.outlier_scores[row]:.2f}") for row in rows
    ]
    return [Grid("", "", [thumbnails[start : start + _ROW_LENGTH]]) for start in range(0, len(rows), _ROW_LENGTH)]


def render_curation_page(summary: CurationSummary, draw: DrawSample) -> str:
    sections = [
        (
            "Duplicates",
            "The largest groups. The first of each stays.",
            _GROUP_LENGTH,
            _build_duplicate_grids(summary, draw),
        ),
        (
            "Clusters",
            "Random members of each top-level cluster, the largest first.",
            _ROW_LENGTH,
            _build_cluster_grids(summary, draw),
        ),
        (
            "Outliers",
            "The furthest from their nearest neighbours. None is dropped for that.",
            _ROW_LENGTH,
            _build_outlier_grids(summary, draw),
        ),
    ]
    return load_template("curation.html").render(title=summary.location, summary=summary.describe(), sections=sections)
