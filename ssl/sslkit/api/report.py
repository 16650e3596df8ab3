"""Writes the HTML report of one or several runs."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from sslkit.argument_types import check_argument_types
from sslkit.config.evaluation import build_evaluation_config
from sslkit.config.loader import BackboneLike
from sslkit.console import logger
from sslkit.data.sources import Data
from sslkit.distributed.context import get_distributed_context
from sslkit.distributed.runtime_errors import translate_runtime_errors
from sslkit.errors import InputError
from sslkit.files import PathLike, resolve_output_path
from sslkit.pipeline.encoder_loading import build_encoder_references
from sslkit.pipeline.reporting import DisplayOptions, read_run_report, write_report
from sslkit.training.run_directory import RunDirectory


@check_argument_types
@translate_runtime_errors()
def report(
    runs: PathLike | Iterable[PathLike],
    *,
    out: PathLike | None = None,
    data: Data | None = None,
    train: Data | None = None,
    test: Data | None = None,
    target: str | Sequence[str] | None = None,
    group: str | Sequence[str] | None = None,
    task: str | None = None,
    split: str | None = None,
    colour: str | Sequence[str] | None = None,
    bands: str | Sequence[int | str] | None = None,
    backbone: BackboneLike | None = None,
) -> Path:
    """Write one offline page of scores, curves and illustrations.

    Args:
        runs: One run directory, or several to overlay.
        out: An .html file. The default is a single run's `report.html`, or else `sslkit-report.html`.
        data: The runs' training data, if it has moved or was a `Dataset`.
        train: Labelled data to score on. Without it, the runs' `val` is scored.
        test: Labelled test data.
        target: The column or columns to predict. A name may end in `*`.
        group: The column or columns whose values must stay on one side of a split.
        task: `classification`, `multi-label`, `regression` or `segmentation`, where the labels leave it open.
        split: For molecules without `test`: `scaffold`, `scaffold-folds`, `scaffold-repeats` or `random`.
        colour: The column or columns to colour the feature map by. The default is any of batch, plate or site.
        bands: The channels to show as red, green and blue, by index or name. The default is true colour, if known.
        backbone: The import path or module of the runs' own backbone.

    Returns:
        The page's path.

    Raises:
        InputError: If a path, setting or file cannot be used.
    """
    directories = [
        RunDirectory(Path(run).expanduser()) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)
    ]
    if not directories or (test is not None and train is None):
        raise InputError("Give one or more run directories, and --train beside any --test.")
    reports = [read_run_report(directory) for directory in directories]
    build_encoder_references([directory.path for directory in directories], backbone)  # allows its import
    context = get_distributed_context()
    if len({report.name for report in reports}) < len(reports):
        reports = [
            replace(report, name=str(directory.path)) for report, directory in zip(reports, directories, strict=True)
        ]
    path = resolve_output_path(
        out or (directories[0].report_path if len(directories) == 1 else "sslkit-report.html"), directory=False
    )
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report is an HTML page, so {path} must end in .html.")
    evaluation_config = build_evaluation_config({"target": target, "group": group, "task": task, "split": split})
    display = DisplayOptions([colour] if isinstance(colour, str) else colour or (), bands)
    context.run_and_broadcast(
        lambda: write_report(
            directories, reports, path, data, train, test, evaluation_config, context.as_single_process(), display
        )
    )
    logger.info(f"Report: {path}")
    return path
