"""The files of a run."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any, NotRequired, TypedDict
from uuid import uuid4

import torch
import yaml

from sslkit import __version__
from sslkit.data.sources import Source
from sslkit.errors import InputError, TrainingError
from sslkit.files import atomic_write, check_format_version, check_no_other_files
from sslkit.training.checkpoints import CheckpointStore

RUN_FORMAT_VERSION = 2  # adds init.safetensors, `bands`, content digests, and scaffolds without counter-ions
MetricsRecord = dict[str, float]


class DataMetadata(TypedDict):
    location: str  # as the user gave it
    samples: int
    tiles_per_image: int
    fingerprint: str
    content: NotRequired[str | None]
    path: NotRequired[str]  # absolute, at the last start


class BatchNormSpan(TypedDict):
    from_step: int
    samples: int  # that the backbone's BatchNorm sees at once


class ParentRun(TypedDict):
    path: str
    id: str


class RunMetadata(TypedDict):
    """The `run` section of config.yaml."""

    format_version: int
    id: str
    versions: dict[str, str]
    data: DataMetadata
    preprocessing: NotRequired[dict[str, Any]]
    init_weight_sum: NotRequired[float]
    teacher: NotRequired[dict[str, Any]]
    val: NotRequired[str]
    val_fingerprint: NotRequired[str]
    val_content: NotRequired[str]
    extends: NotRequired[ParentRun]
    batchnorm: NotRequired[list[BatchNormSpan]]


def create_run_metadata(source: Source, tiles_per_image: int = 1) -> RunMetadata:
    data = DataMetadata(
        location=source.location,
        samples=len(source),
        tiles_per_image=tiles_per_image,
        fingerprint=source.fingerprint,
        content=source.compute_content_digest(),
    )
    return {
        "format_version": RUN_FORMAT_VERSION,
        "id": uuid4().hex[:12],
        "versions": {"sslkit": __version__, "torch": str(torch.__version__)},
        "data": data,
    }


def get_modality_name(config: dict[str, Any]) -> str:
    return str(config.get("samples", "images"))


def get_sample_count(config: dict[str, Any]) -> int:
    return int(min(config["run"]["data"]["samples"], config.get("subset") or math.inf))


def find_best_record(records: list[MetricsRecord]) -> MetricsRecord | None:
    """That of the best encoder, in a run that keeps it."""
    step = next((record["kept_step"] for record in reversed(records) if "kept_step" in record), None)
    return next((record for record in records if record["step"] == step), None)


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_path = path / "config.yaml"
        self.metrics_path = path / "metrics.jsonl"
        self.checkpoints = CheckpointStore(path / "checkpoints")
        self.job_directory = path / "slurm"
        self.job_recipe = self.job_directory / "recipe.yaml"
        self.report_path = path / "report.html"
        self.targets_directory = path / "teacher"
        self.scores_path = path / "scores.json"
        self.snapshot_directory = path / "snapshots"
        self.tensorboard_directory = path / "tensorboard"
        self.initial_encoder_path = path / "init.safetensors"

    def read_config(self) -> dict[str, Any] | None:
        """The saved settings, or None where a new run may start. A directory with anything else in it is refused."""
        if not self.config_path.is_file():
            check_no_other_files(self.path, [self.job_directory.name] if self.job_recipe.is_file() else [])
            return None
        try:
            config = yaml.safe_load(self.config_path.read_bytes())
            version = int(config["run"]["format_version"])
        except (yaml.YAMLError, KeyError, TypeError, ValueError):
            raise InputError(f"{self.config_path} is not an sslkit run's. Choose a new or empty directory.") from None
        check_format_version(version, RUN_FORMAT_VERSION, self.path)
        return dict(config)

    def write_config(self, settings: dict[str, Any], metadata: RunMetadata) -> None:
        with atomic_write(self.config_path) as partial:
            config = settings | {"run": metadata}
            partial.write_text(yaml.safe_dump(config, sort_keys=False, default_flow_style=None, width=120))

    def read_scores(self) -> dict[str, Any] | None:
        """Those of a fine-tuned model."""
        return json.loads(self.scores_path.read_bytes()) if self.scores_path.is_file() else None

    def read_metrics(self) -> list[MetricsRecord]:
        records = []
        for line in self.metrics_path.read_bytes().splitlines() if self.metrics_path.exists() else []:
            with suppress(ValueError):  # truncated by a crash or a full disk
                records.append(json.loads(line))
        return records

    def read_metrics_until(self, step: int) -> list[MetricsRecord]:
        return [record for record in self.read_metrics() if step and record["step"] <= step]

    def rewind_metrics(self, step: int) -> list[MetricsRecord]:
        """Drop the rows after a checkpoint, whose steps will run again. Returns the rest."""
        records = self.read_metrics_until(step)
        self.write_metrics(records)
        return records

    def write_metrics(self, records: list[MetricsRecord]) -> None:
        with atomic_write(self.metrics_path) as partial:
            partial.write_text("".join(json.dumps(record) + "\n" for record in records))

    def append_metrics(self, record: MetricsRecord) -> None:
        try:
            with self.metrics_path.open("a") as file:
                file.write(json.dumps(record) + "\n")
        except OSError as error:
            raise TrainingError(f"Cannot write {self.metrics_path}: {error}. The checkpoints are intact.") from error
