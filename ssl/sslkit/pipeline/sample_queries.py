"""Chooses samples to label, and finds the samples that are most like a query."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from sslkit.console import logger
from sslkit.curation.neighbours import normalise_features
from sslkit.curation.selection import select_representatives
from sslkit.data.labels.columns import UNLABELLED, find_label_column
from sslkit.data.labels.targets import Targets
from sslkit.data.sources import Source
from sslkit.errors import InputError
from sslkit.evaluation.kmeans import assign_to_centroids
from sslkit.evaluation.probes.feature_dataset import FeatureDataset
from sslkit.evaluation.probes.knn import find_nearest
from sslkit.export.feature_files import Columns, write_csv
from sslkit.export.sample_tables import build_sample_table
from sslkit.pipeline.collections import EmbeddedSamples
from sslkit.report.score_tables import align_table

_MAX_PRINTED_ROWS = 50
_SAME_SAMPLE_DISTANCE = 1e-5


def find_labelled_rows(source: Source, target: str | Sequence[str] | None, count: int) -> np.ndarray:
    """A mask of the samples that have a value in `target`, or else in a column of labels. Directories do not count."""
    columns = [target] if isinstance(target, str) else target or list(filter(None, [find_label_column(source.columns)]))
    is_labelled = np.zeros(len(source), bool)
    for cells in source.read_annotations(columns).values() if columns else ():
        is_labelled |= np.array(cells) != UNLABELLED
    unlabelled_count = len(source) - int(is_labelled.sum())
    if not 0 < count <= unlabelled_count:
        where = f" in the column {', '.join(columns)}" * bool(columns)
        raise InputError(
            f"--count is {count:,}, and {source.location} has {unlabelled_count:,} samples without a label{where}."
        )
    return is_labelled


def select_samples(
    source: Source,
    samples: EmbeddedSamples,
    is_labelled: np.ndarray,
    others: EmbeddedSamples | None,
    count: int,
    seed: int,
    path: Path | None,
) -> Columns:
    """`others` are labelled samples from other data, which may repeat some of `source`."""
    mean = samples.features.mean(0)
    points = normalise_features(samples.features, mean)
    is_candidate = torch.from_numpy(~is_labelled[samples.indices]).to(points.device)
    labelled = points[~is_candidate]
    if others:
        labelled = torch.cat([labelled, normalise_features(others.features, mean)])
        is_candidate &= assign_to_centroids(points, labelled)[0] > _SAME_SAMPLE_DISTANCE
    candidates = samples.indices[is_candidate.cpu().numpy()]
    if len(candidates) < count:
        raise InputError(f"--count is {count:,}, and only {len(candidates):,} readable samples have no label.")
    rows, sizes = select_representatives(points[is_candidate] if len(labelled) else points, labelled, count, seed)
    columns = build_sample_table(source, candidates[rows], {"cluster_size": sizes})
    _report_table(
        columns,
        path,
        f"Selected {count:,} of {len(candidates):,} unlabelled samples, given {len(labelled):,} labelled ones.",
    )
    return columns


def search_samples(
    source: Source,
    samples: EmbeddedSamples,
    queries: Source,
    embedded_queries: EmbeddedSamples,
    count: int,
    path: Path | None,
) -> Columns:
    """Exact, by the cosine of the features that `embed` gives."""
    no_targets = Targets("regression", [], samples.features[:, :0])
    cosines, rows = find_nearest(
        FeatureDataset.from_matrix(samples.features, no_targets), embedded_queries.features, count
    )
    results: Columns = {
        "query": [queries.get_name(index) for index in embedded_queries.indices.repeat(rows.shape[1]).tolist()],
        "rank": list(range(1, rows.shape[1] + 1)) * len(rows),
        "similarity": [round(cosine, 5) for cosine in cosines.flatten().tolist()],
    }
    columns = build_sample_table(source, samples.indices[rows.flatten().cpu().numpy()], results)
    _report_table(columns, path, f"The {rows.shape[1]:,} nearest of {len(samples.indices):,} samples, for each query.")
    return columns


def _report_table(columns: Columns, path: Path | None, summary: str) -> None:
    if path:
        write_csv(path, columns)
        logger.info(f"{summary} Wrote {path}")
        return
    rows = [list(map(str, row)) for row in islice(zip(*columns.values(), strict=True), _MAX_PRINTED_ROWS)]
    if len(next(iter(columns.values()))) > _MAX_PRINTED_ROWS:
        summary += f" These are the first {_MAX_PRINTED_ROWS} rows, and --out writes all."
    logger.info(f"{align_table([list(columns), *rows])}\n{summary}")
