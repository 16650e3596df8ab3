"""Scores several encoders on several datasets, and writes the result."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from json import dumps
from pathlib import Path

from torch import nn

from sslkit.config.encoder_references import EncoderReference
from sslkit.config.loader import BackboneLike
from sslkit.config.suites import LabelledDataset
from sslkit.console import logger
from sslkit.distributed.context import DistributedContext
from sslkit.errors import InputError
from sslkit.evaluation.scores import Json
from sslkit.export.feature_files import write_csv
from sslkit.files import PathLike, write_text
from sslkit.pipeline.encoder_loading import EncoderLike, build_encoder_references, resolve_encoder
from sslkit.pipeline.modality import Evaluator
from sslkit.pipeline.scoring import RESULT_FORMAT_VERSION, build_comparison, open_evaluator
from sslkit.report.page import render_comparison_page
from sslkit.report.score_tables import build_comparison_rows, format_comparison_markdown
from sslkit.training.run_directory import RunDirectory
from sslkit.training.snapshots import list_snapshot_steps

_SUFFIXES = (".json", ".csv", ".md", ".html")


@dataclass(frozen=True)
class Comparison:
    encoders: dict[str, EncoderLike]  # by name
    evaluators: dict[str, Evaluator]  # by the dataset's title
    has_baseline: bool

    def run(self, context: DistributedContext) -> Json:
        names = list(self.encoders)
        if self.has_baseline:
            names += [f"{names[0]}, untrained", *next(iter(self.evaluators.values())).reference_names]
        steps = {
            name: {"run": encoder.source, "step": encoder.version}
            for name, encoder in self.encoders.items()
            if isinstance(encoder, EncoderReference) and isinstance(encoder.version, int)
        }
        result: Json = {"format_version": RESULT_FORMAT_VERSION, "encoders": names, "data": {}}
        for title, evaluator in self.evaluators.items():
            logger.info(f"== {title}")
            evaluation_result = evaluator.run(int(self.has_baseline), context)
            result["data"][title] = context.run_and_broadcast(lambda: build_comparison(evaluation_result, names))  # noqa: B023
        return result | ({"steps": steps} if steps else {})


def open_comparison(
    encoders: Sequence[PathLike | nn.Module],
    backbone: BackboneLike | None,
    datasets: dict[str, LabelledDataset],
    has_baseline: bool,
    context: DistributedContext,
) -> Comparison:
    named = []
    references = build_encoder_references(encoders, backbone)
    for number, (encoder, reference) in enumerate(zip(encoders, references, strict=True), 1):
        name = os.fspath(encoder) if isinstance(encoder, str | os.PathLike) else f"encoder {number}"
        named += _expand_snapshots(name, reference)
    if not named or len(dict(named)) < len(named):
        raise InputError("Give one or more encoders to compare, each once.")
    loaded = [resolve_encoder(reference) for _, reference in named]
    evaluators = {title: open_evaluator(loaded, *dataset, context) for title, dataset in datasets.items()}
    return Comparison(dict(named), evaluators, has_baseline)


def _expand_snapshots(name: str, reference: EncoderLike) -> list[tuple[str, EncoderLike]]:
    if not (isinstance(reference, EncoderReference) and reference.version == "steps"):
        return [(name, reference)]
    steps = list_snapshot_steps(RunDirectory(reference.path))
    if not steps:
        raise InputError(f"{reference.source} has no snapshots. A run keeps them with --set runtime.keep_every=STEPS.")
    return [(name.replace("@steps", f"@step={step}"), replace(reference, version=step)) for step in steps]


def check_result_suffix(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"Cannot tell which format to write {path} in. End its name in {', '.join(_SUFFIXES)}.")


def write_comparison(path: Path, result: Json) -> None:
    match path.suffix.lower():
        case ".csv":
            write_csv(path, build_comparison_rows(result))
        case ".html":
            write_text(path, render_comparison_page(result))
        case ".md":
            write_text(path, format_comparison_markdown(result) + "\n")
        case _:
            write_text(path, dumps(result, indent=2) + "\n")
