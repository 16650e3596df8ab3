"""Collects the curves, scores and illustrations of runs, and writes their page."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from sslkit.config.encoder_references import EncoderReference
from sslkit.config.evaluation import EvaluationConfig
from sslkit.console import logger
from sslkit.data.sources import Data
from sslkit.distributed.context import DistributedContext
from sslkit.distributed.runtime_errors import translate_runtime_errors
from sslkit.errors import InputError
from sslkit.evaluation.scores import Json
from sslkit.files import write_text
from sslkit.methods.registry import get_import_paths
from sslkit.pipeline.encoder_loading import resolve_encoder
from sslkit.pipeline.modalities import get_encoder_modality, get_run_modality
from sslkit.pipeline.modality import AnyEncoder, Evaluator, RunSetup
from sslkit.pipeline.preparation import attach_validation
from sslkit.pipeline.scoring import append_initial_encoders, build_probe_result, open_evaluator
from sslkit.report.column_maps import build_column_maps
from sslkit.report.gallery import Grid
from sslkit.report.page import RunReport, render_page
from sslkit.report.score_tables import format_verdict
from sslkit.training.run_directory import RunDirectory
from sslkit.training.snapshots import list_snapshot_steps
from sslkit.user_code import AUGMENTATION_GROUP, METHOD_GROUP, is_allowed

_MAX_SCORED_SNAPSHOTS = 8
_MIN_PLOTTED_SAMPLES = 64
_MAX_PLOTTED_SAMPLES = 512  # images; in between, four batches' worth, so that it costs about one step


class DisplayOptions(NamedTuple):
    colour_columns: Sequence[str] = ()
    bands: str | Sequence[int | str] | None = None


_DEFAULT_DISPLAY = DisplayOptions()


def write_curves(run: RunDirectory, failure: str = "") -> None:
    """Write a report with only the curves. It is fast, because a stopped job may be near its time limit."""
    with suppress(OSError):  # the run itself reports a full disk
        write_text(run.report_path, render_page([replace(read_run_report(run), failure=failure)], {}))


def write_final_report(
    run: RunDirectory, setup: RunSetup, context: DistributedContext, draw_predictions: Callable[[], list[Grid]] = list
) -> None:
    """The encoder is saved by now, so a fault here does not fail the run."""
    write_curves(run)
    try:
        with translate_runtime_errors():
            run_report = read_run_report(run)
            encoder = resolve_encoder(run.path)
            run_report.scores = run.read_scores()
            encoders = [encoder]
            initial_indices: list[int | None] = [None]
            if setup.validation:
                initial_indices = append_initial_encoders(encoders, [run.path])
            snapshot_indices = _append_snapshots(encoders, [run] if setup.validation else [])
            evaluator = _open_validation_evaluator(encoders, [setup])
            if evaluator:
                _score_runs([run_report], evaluator, initial_indices, snapshot_indices, context)
            _add_gallery(run_report, encoder, setup, run, evaluator, 0, (), context)
            run_report.grids[:0] = draw_predictions()
            write_text(run.report_path, render_page([run_report], {}))
    except Exception as error:  # a user's method or one of timm's thousand backbones may raise anything
        logger.warning(f"The report has only the curves: {error}")
    logger.info(f"Report: {run.report_path}")


def read_run_report(run: RunDirectory) -> RunReport:
    if not run.config_path.is_file():
        raise InputError(f"{run.path} is not a run directory: it has no {run.config_path.name}.")
    return RunReport(run.path.absolute().name, run.read_config() or {}, run.read_metrics())


def _reopen_run(
    run: RunDirectory, run_report: RunReport, data: Data | None, with_val: bool, out: Path, context: DistributedContext
) -> RunSetup | None:
    """Reopen a run's data. None if it is unavailable, unless that would replace the run's own report."""
    method = run_report.config["method"]["name"]
    metadata = run_report.config["run"]
    try:
        if not (method in get_import_paths() or is_allowed(method, METHOD_GROUP)):
            raise InputError(f"Its method {method} is not built in or installed as an entry point.")
        if method == "finetune":
            raise InputError("Its finetune command draws them, with its labels.")
        location = metadata["data"].get("path", metadata["data"]["location"]) if data is None else data
        setup = get_run_modality(run_report.config).reopen_run(
            run_report.config, {"method": {"name": method}}, location, run, context
        )
        for view in setup.recipe.groups.values():
            for code in getattr(view, "custom_code", ()):
                if not is_allowed(code.name, AUGMENTATION_GROUP):
                    raise InputError(f"Its augmentation {code.name} is not installed as an entry point.")
        return attach_validation(setup, metadata.get("val") if with_val else None, context)
    except InputError as error:
        if data is not None or (out.exists() and out.resolve() == run.report_path.resolve()):
            raise InputError(
                f"Cannot show the images of {run.path}. {error} --data and --train say where they are now, "
                "and another --out gives a page without them."
            ) from error
        logger.warning(f"The report shows no images of {run.path}. {error}")
        return None


def _append_snapshots(encoders: list[AnyEncoder], runs: list[RunDirectory]) -> list[dict[int, int]]:
    """Append evenly spread snapshots of each run. Returns their indices in `encoders`, by step."""
    indices = []
    for run in runs:
        steps = list_snapshot_steps(run)
        positions = np.linspace(0, len(steps) - 1, min(len(steps), _MAX_SCORED_SNAPSHOTS)).round().astype(int)
        indices.append({steps[position]: len(encoders) + offset for offset, position in enumerate(positions)})
        encoders += [resolve_encoder(EncoderReference(str(run.path), step)) for step in indices[-1]]
    return indices


def _score_runs(
    reports: list[RunReport],
    evaluator: Evaluator,
    initial_indices: list[int | None],
    snapshot_indices: list[dict[int, int]],
    context: DistributedContext,
) -> dict[str, Json]:
    """Fills in each run's scores, and returns the later ones' differences from the first."""
    result = evaluator.run(len(reports), context)
    assert result is not None
    encoder_count = len(reports) + sum(index is not None for index in initial_indices) + sum(map(len, snapshot_indices))
    for position, report in enumerate(reports):
        report.scores = build_probe_result(result, position, encoder_count + position, initial_indices[position])
        report.snapshot_scores = {
            step: result.summarise_scores(index) for step, index in snapshot_indices[position].items()
        }
        logger.info(f"{report.name}: {format_verdict(report.scores)}")
    return {other.name: result.estimate_differences(index, 0) for index, other in enumerate(reports) if index}


def write_report(
    runs: list[RunDirectory],
    reports: list[RunReport],
    path: Path,
    data: Data | None,
    train: Data | None,
    test: Data | None,
    evaluation_config: EvaluationConfig,
    context: DistributedContext,
    display: DisplayOptions = _DEFAULT_DISPLAY,
) -> None:
    """On one process. `data` is the runs' training data if it has moved. Without `train`, their `--val` is scored."""
    encoders = [resolve_encoder(run.path) for run in runs]
    if len({encoder.modality for encoder in encoders}) > 1:
        raise InputError("Runs on images and runs on molecules cannot share a page.")
    setups = [_reopen_run(*pair, data, train is None, path, context) for pair in zip(runs, reports, strict=True)]
    setups = [setup and setup.with_display_bands(display.bands) for setup in setups]
    if any(display) and not any(setups):
        raise InputError("--colour and --bands need the runs' samples. Give --data.")
    evaluator = None
    initial_indices = append_initial_encoders(encoders, [run.path for run in runs])
    snapshot_indices = _append_snapshots(encoders, runs)
    if train is not None:
        evaluator = open_evaluator(encoders, train, test, evaluation_config, context)
    elif all(setups) and len({report.config["run"].get("val") for report in reports}) == 1:
        evaluator = _open_validation_evaluator(encoders, [setup for setup in setups if setup])
    differences = _score_runs(reports, evaluator, initial_indices, snapshot_indices, context) if evaluator else {}
    if len(reports) == 1 and not evaluator:
        reports[0].scores = runs[0].read_scores()
    for index, setup in enumerate(setups):
        if setup:
            _add_gallery(
                reports[index], encoders[index], setup, runs[index], evaluator, index, display.colour_columns, context
            )
    write_text(path, render_page(reports, differences))


def _open_validation_evaluator(encoders: list[AnyEncoder], setups: list[RunSetup]) -> Evaluator | None:
    validation = setups[0].validation
    if not validation:
        return None
    source = validation.source.select_subset(np.array(validation.indices))
    options = {"target": setups[0].recipe.data.target, "task": "classification", "group": validation.group_columns}
    return get_encoder_modality(encoders[0]).open_validation_evaluator(encoders, setups, source, options)


@torch.no_grad()
def _add_gallery(
    report: RunReport,
    encoder: AnyEncoder,
    setup: RunSetup,
    run: RunDirectory,
    evaluator: Evaluator | None,
    index: int,
    colour_columns: Sequence[str],
    context: DistributedContext,
) -> None:
    tested = evaluator.get_test_samples(index) if evaluator else None
    source, labels = tested or (setup.source, [])
    if not tested and (source.paths is not None or source.columns):
        with suppress(InputError):  # most data for pretraining has no labels
            labels = source.read_labels(setup.recipe.data.target)
    count = min(max(4 * setup.recipe.batch_size, _MIN_PLOTTED_SAMPLES), _MAX_PLOTTED_SAMPLES)
    gallery = get_encoder_modality(encoder).gallery_type(
        encoder, source, labels, count, context.device, setup.display_bands
    )
    report.grids = evaluator.draw_masks(index, setup.display_bands) if evaluator else []
    report.grids += setup.draw_views(run) + gallery.build_grids()
    report.points = gallery.build_points()
    mapped = gallery.mapped_indices
    report.column_maps = build_column_maps(source, colour_columns, mapped, gallery.features[: len(mapped)])
