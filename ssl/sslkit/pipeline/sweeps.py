"""Trains the runs of a sweep, and ranks them on `--val`."""

import json
import os
from pathlib import Path
from typing import Any

from sslkit.cluster.batch_script import ARRAY_INDEX_VARIABLE
from sslkit.config.evaluation import EvaluationConfig
from sslkit.config.schema import ConfigTree
from sslkit.console import logger
from sslkit.data.sources import Data
from sslkit.distributed.context import DistributedContext
from sslkit.errors import InputError, TrainingError
from sslkit.export.feature_files import write_csv
from sslkit.files import check_format_version, check_no_other_files, write_text
from sslkit.pipeline.method_choice import choose_method
from sslkit.pipeline.modalities import detect_modality
from sslkit.pipeline.modality import RunSetup
from sslkit.pipeline.preparation import prepare_run
from sslkit.pipeline.reporting import read_run_report, write_report
from sslkit.pipeline.runner import check_needs_no_labels, run_training
from sslkit.report.charts import COLOURS
from sslkit.training.run_directory import RunDirectory, find_best_record

SWEEP_FORMAT_VERSION = 1
_RECORD_NAME = "sweep.json"
_FAILURE_NAME = "failure.txt"


def check_sweep_directory(directory: Path) -> None:
    if not (directory / _RECORD_NAME).is_file():
        job_directory = RunDirectory(directory).job_directory
        check_no_other_files(directory, [job_directory.name] if (job_directory / "job.sh").is_file() else [])


def run_sweep(
    configs: dict[str, ConfigTree], data: Data, val: Data | None, directory: Path, context: DistributedContext
) -> None:
    """Train each run in turn, or in a job array this task's run. One that diverges or collapses stops no other."""
    context.run_and_broadcast(lambda: check_sweep_directory(directory))
    for config in configs.values():
        check_needs_no_labels(config)
        settings = {key: value for key, value in config.items() if key != "extend"}
        settings = choose_method(settings, data, None, context.hardware).user_config
        detect_modality(settings, data).validate_config(settings)
    index = os.environ.get(ARRAY_INDEX_VARIABLE)
    names = [list(configs)[int(index)]] if index else list(configs)
    errors = []
    for name in names:
        logger.info(f"== {name}")
        run = RunDirectory(directory / name)
        setup = prepare_run(configs[name], data, val, run, context, context.hardware)
        context.run_and_broadcast(lambda: _record_validation(directory, setup))  # noqa: B023
        errors.append(_train_run(setup, run, context))
    runs = [RunDirectory(directory / name) for name in configs]
    ranked = context.run_and_broadcast(lambda: _write_ranking(runs, directory))
    if ranked and setup.recipe.runtime.report:
        context.run_and_broadcast(lambda: _write_overlay(ranked, data, directory, context.as_single_process()))
    if all(errors):
        raise TrainingError(f"No run of this command finished. {names[0]}: {errors[0]}")


def _record_validation(directory: Path, setup: RunSetup) -> None:
    """Scores from different `--val` data could not be ranked."""
    path = directory / _RECORD_NAME
    fingerprint = setup.validation and setup.validation.source.fingerprint
    if not path.is_file():
        write_text(path, json.dumps({"format_version": SWEEP_FORMAT_VERSION, "val_fingerprint": fingerprint}))
    record = json.loads(path.read_bytes())
    check_format_version(record["format_version"], SWEEP_FORMAT_VERSION, directory)
    if record["val_fingerprint"] != fingerprint:
        raise InputError(
            f"The sweep in {directory} began with another --val, or none. Give the same, or another --out."
        )


def _train_run(setup: RunSetup, run: RunDirectory, context: DistributedContext) -> str:
    """Returns why the run stopped itself, if it did."""
    context.run_and_broadcast(lambda: (run.path / _FAILURE_NAME).unlink(missing_ok=True))
    try:
        run_training(setup, run, context)
    except TrainingError as error:
        if type(error) is not TrainingError:  # an infrastructure fault, which the other runs would meet too
            raise
        failure = str(error)
        logger.warning(f"{run.path} failed. {failure}")
        context.run_and_broadcast(lambda: write_text(run.path / _FAILURE_NAME, failure))
        return failure
    return ""


def _describe_run(run: RunDirectory) -> dict[str, Any]:
    records = run.read_metrics()
    last = records[-1] if records else {}
    if (run.path / _FAILURE_NAME).is_file():
        return {"run": run.path.name, "status": "failed", "val_knn": None}
    if last.get("total_steps") not in run.checkpoints.list_steps():
        return {"run": run.path.name, "status": "unfinished", "val_knn": None}
    return {"run": run.path.name, "status": "finished", "val_knn": (find_best_record(records) or last).get("val_knn")}


def _write_ranking(runs: list[RunDirectory], directory: Path) -> list[RunDirectory]:
    """Returns the finished runs, best first, once none is unfinished."""
    rows = sorted(map(_describe_run, runs), key=lambda row: (row["status"] != "finished", -(row["val_knn"] or 0)))
    write_csv(directory / "ranking.csv", {column: [row[column] for row in rows] for column in rows[0]})
    is_scored = any(row["val_knn"] is not None for row in rows)
    lines = ["By kNN accuracy on --val:" if is_scored else "Not ranked: that needs --val."]
    for row in rows:
        score = row["status"] if row["val_knn"] is None else f"{row['val_knn']:.1%}"
        lines.append(f"{score:>10}  {directory / row['run']}")
    logger.info("\n".join(lines))
    if any(row["status"] == "unfinished" for row in rows):
        return []
    return [RunDirectory(directory / row["run"]) for row in rows if row["status"] == "finished"]


def _write_overlay(runs: list[RunDirectory], data: Data, directory: Path, context: DistributedContext) -> None:
    runs = runs[: len(COLOURS)]
    path = RunDirectory(directory).report_path
    try:
        write_report(runs, list(map(read_run_report, runs)), path, data, None, None, EvaluationConfig(), context)
    except InputError as error:
        logger.warning(f"The sweep has no report: {error}")
    else:
        logger.info(f"Report: {path}")
