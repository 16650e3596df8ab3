"""Scores several encoders on several datasets."""

import os
from collections.abc import Sequence

from torch import nn

from sslkit.argument_types import check_argument_types
from sslkit.config.loader import BackboneLike, Overrides
from sslkit.config.suites import resolve_datasets
from sslkit.console import logger
from sslkit.data.output_guard import check_not_an_input
from sslkit.data.sources import Data
from sslkit.distributed.context import get_distributed_context
from sslkit.distributed.runtime_errors import translate_runtime_errors
from sslkit.evaluation.scores import Json
from sslkit.files import PathLike, resolve_output_path
from sslkit.pipeline.comparison import check_result_suffix, open_comparison, write_comparison
from sslkit.report.score_tables import format_comparison_markdown


@check_argument_types
@translate_runtime_errors()
def compare(
    encoders: PathLike | nn.Module | Sequence[PathLike | nn.Module],
    suite: PathLike | None = None,
    *,
    train: Data | None = None,
    test: Data | None = None,
    target: str | Sequence[str] | None = None,
    group: str | Sequence[str] | None = None,
    task: str | None = None,
    split: str | None = None,
    log: bool = False,
    probes: str | Sequence[str] | None = None,
    backbone: BackboneLike | None = None,
    root: PathLike | None = None,
    out: PathLike | None = None,
    baseline: bool = True,
    set: Overrides = (),
) -> Json:
    """Score several encoders on one dataset or on a suite of them, and print one table.

    Args:
        encoders: Names that `load_encoder` takes, or modules. `RUN@steps` stands for all of a run's snapshots.
        suite: A YAML file or a shipped suite's name.
        train: Labelled data, as for `probe`, in place of a suite.
        test: Labelled test data.
        target: The column or columns to predict. A name may end in `*`.
        group: The column or columns whose values must stay on one side of a split.
        task: `classification`, `multi-label`, `regression` or `segmentation`, where the labels leave it open.
        split: For molecules without `test`: `scaffold`, `scaffold-folds`, `scaffold-repeats` or `random`.
        log: Whether quantities are fitted and scored as their log10.
        probes: The probes to fit. The default is `linear` and `knn`.
        backbone: The architecture of a checkpoint file, or the import path or module of a run's own backbone.
        root: The directory that the suite's paths start from.
        out: A .json, .csv, .md or .html file to write. The page plots snapshots' scores against their steps.
        baseline: Whether to add the first encoder's backbone untrained, and any fingerprints.
        set: Settings for every dataset, as for `probe`.

    Returns:
        Each encoder's scores on each dataset, and all paired differences.

    Raises:
        InputError: If a path, setting or file cannot be used.
    """
    path = None if out is None else resolve_output_path(out, directory=False)
    if path:
        check_result_suffix(path)
    context = get_distributed_context()
    options = {"target": target, "group": group, "task": task, "split": split, "log": log, "probes": probes}
    datasets = resolve_datasets(suite, root, train, test, options, set)
    listed = [encoders] if isinstance(encoders, str | os.PathLike | nn.Module) else encoders
    comparison = open_comparison(listed, backbone, datasets, baseline, context)
    sources = [source for evaluator in comparison.evaluators.values() for source in evaluator.sources]
    check_not_an_input(path, suite, *comparison.encoders.values(), *sources)
    result = comparison.run(context)
    if path:
        context.run_and_broadcast(lambda: write_comparison(path, result))
    logger.info(format_comparison_markdown(result))
    return result
