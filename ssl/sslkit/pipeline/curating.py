"""Removes near-duplicates, balances what is left, and writes the tables and the page."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sslkit.console import logger
from sslkit.curation.balancing import ClusterTree
from sslkit.curation.neighbours import find_neighbours, normalise_features
from sslkit.data.output_guard import check_not_an_input
from sslkit.errors import InputError
from sslkit.export.feature_files import Columns, write_csv
from sslkit.export.sample_tables import build_sample_table
from sslkit.files import write_text
from sslkit.pipeline.collections import Collection, EmbeddedSamples
from sslkit.report.curation_page import CurationSummary, render_curation_page

_OUTLIER_NEIGHBOURS = 5


class Curation(NamedTuple):
    kept: Columns
    dropped: Columns


def list_curation_files(path: Path) -> tuple[Path, Path, Path]:
    """The kept samples, the dropped ones, and the page."""
    return path, path.with_suffix(".dropped.csv"), path.with_suffix(".html")


def check_curation(collection: Collection, path: Path | None, size: int | None, threshold: float | None) -> None:
    if size is not None and not 0 < size <= len(collection.source):
        raise InputError(
            f"--size must be 1 to the {len(collection.source):,} samples of {collection.source.location}, not {size}."
        )
    if threshold is not None and (collection.source.noun != "images" or not 0 < threshold <= 1):
        raise InputError(f"--threshold is for images, and must be above 0 and at most 1. It is {threshold}.")
    for file in list_curation_files(path) if path else ():
        check_not_an_input(file, collection.source)


def curate_samples(
    collection: Collection,
    samples: EmbeddedSamples,
    path: Path | None,
    size: int | None,
    threshold: float | None,
    seed: int,
) -> Curation:
    source = collection.source
    indices = samples.indices
    points = normalise_features(samples.features)
    originals, similarities = collection.modality.find_originals(source.select_subset(indices), points, threshold)
    is_copy = originals != np.arange(len(indices))
    distinct = indices[~is_copy]
    points = points[torch.from_numpy(~is_copy)] if is_copy.any() else points
    tree = ClusterTree.fit(points, seed)
    is_kept = tree.sample(size or len(distinct), seed).numpy()
    clusters = _number_by_size(tree.get_top_clusters())
    outlier_scores = _compute_outlier_scores(points)

    results = {"cluster": clusters[is_kept].tolist(), "outlier_score": outlier_scores[is_kept].round(4).tolist()}
    kept = build_sample_table(source, distinct[is_kept], results)
    reasons: dict[int, tuple[str, str | None, float | None]] = {
        index: (f"unreadable: {reason}", None, None) for index, reason in samples.unreadable.items()
    }
    copies = zip(
        indices[is_copy].tolist(), indices[originals[is_copy]].tolist(), similarities[is_copy].tolist(), strict=True
    )
    reasons |= {
        index: ("duplicate", source.get_name(original), round(similarity, 3)) for index, original, similarity in copies
    }
    surplus = zip(distinct[~is_kept].tolist(), clusters[~is_kept].tolist(), strict=True)
    reasons |= {index: (f"cluster {cluster} is over-represented", None, None) for index, cluster in surplus}
    rows = sorted(reasons)
    explanations = {
        name: [reasons[row][column] for row in rows]
        for column, name in enumerate(("reason", "duplicate_of", "similarity"))
    }
    dropped = build_sample_table(source, np.array(rows, np.int64), explanations)

    summary = CurationSummary(
        source.location,
        source.noun,
        len(source),
        indices[is_copy],
        indices[originals[is_copy]],
        distinct,
        clusters,
        is_kept,
        outlier_scores,
    )
    logger.info(summary.describe())
    if size and size > len(distinct):
        logger.warning(f"Only {len(distinct):,} samples are distinct, which is fewer than --size {size:,}.")
    if path:
        kept_path, dropped_path, page_path = list_curation_files(path)
        write_csv(dropped_path, dropped)
        write_csv(kept_path, kept)
        write_text(
            page_path, render_curation_page(summary, collection.modality.build_drawer(collection.encoder, source))
        )
        logger.info(f"Kept: {kept_path}\nDropped: {dropped_path}\nPage: {page_path}")
    return Curation(kept, dropped)


def _number_by_size(clusters: Tensor) -> np.ndarray:
    """The largest cluster becomes 0."""
    return clusters.bincount().argsort(descending=True, stable=True).argsort()[clusters].numpy()


def _compute_outlier_scores(points: Tensor) -> np.ndarray:
    """The mean cosine distance to the nearest other samples."""
    distances = find_neighbours(points, _OUTLIER_NEIGHBOURS)[0] / 2
    return distances.where(distances.isfinite(), torch.nan).nanmean(1).nan_to_num(1).double().cpu().numpy()
