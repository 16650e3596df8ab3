"""Applies a predictor to data."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from sslkit.config.loader import Overrides, parse_overrides
from sslkit.console import logger
from sslkit.data.output_guard import check_not_an_input
from sslkit.data.sources import Data, Source
from sslkit.distributed.context import DistributedContext
from sslkit.errors import InputError
from sslkit.export.feature_files import Columns, write_csv
from sslkit.files import PathLike, resolve_output_path
from sslkit.pipeline.embedding import compute_embeddings, prepare_embedding
from sslkit.pipeline.encoder_loading import EncoderLike
from sslkit.pipeline.modalities import get_encoder_modality
from sslkit.pipeline.modality import AnyEncoder
from sslkit.pipeline.predictors import load_head
from sslkit.prediction.calibration import DEFAULT_COVERAGE
from sslkit.prediction.columns import build_prediction_columns, compute_outputs
from sslkit.prediction.head import Head
from sslkit.prediction.mask_files import MASK_SUFFIXES
from sslkit.settings import flatten_config


@dataclass(frozen=True)
class PredictionRequest:
    """A `predict` command that has passed its checks."""

    encoder: AnyEncoder
    head: Head
    source: Source
    output: Path | None
    writes_masks: bool
    per_tile: bool
    coverage: float
    confidence: bool


def open_for_head(
    predictor: EncoderLike, head: Head, data: Data, per_tile: bool, overrides: Overrides, context: DistributedContext
) -> tuple[AnyEncoder, Source]:
    """Unlike `embed`, it refuses images of another kind than the head was fitted on."""
    encoder, source = prepare_embedding(predictor, data, per_tile, head.readout, overrides, context)
    return encoder, get_encoder_modality(encoder).restrict_to_trained_kind(encoder, head, source, context)


def prepare_prediction(
    predictor: PathLike,
    data: Data,
    out: PathLike | None,
    per_tile: bool,
    coverage: float | None,
    confidence: bool,
    overrides: Overrides,
    context: DistributedContext,
) -> PredictionRequest:
    head = load_head(predictor, context.device)
    suffix = ".csv" if out is None else Path(out).suffix.lower()
    if suffix not in ("", ".csv", *MASK_SUFFIXES):
        raise InputError(f"{out} must end in .csv for a table. For masks, give a directory, or a .tif or .png file.")
    writes_masks = suffix != ".csv"
    _check_options(head, writes_masks, per_tile, coverage, confidence)
    settings = flatten_config(parse_overrides(overrides))
    is_tiling_allowed = head.task != "segmentation" and (per_tile or writes_masks)
    refused = ({"data.scaling", "data.standardise"} | (set() if is_tiling_allowed else {"data.tile"})) & settings.keys()
    if refused:
        raise InputError(f"{min(refused)} cannot be changed: the head was trained on the features without it.")
    output = None if out is None else resolve_output_path(out, directory=not suffix)
    encoder, source = open_for_head(predictor, head, data, per_tile, overrides, context)
    check_not_an_input(output, source, predictor)
    return PredictionRequest(
        encoder, head, source, output, writes_masks, per_tile, coverage or DEFAULT_COVERAGE, confidence
    )


def _check_options(head: Head, writes_masks: bool, per_tile: bool, coverage: float | None, confidence: bool) -> None:
    if head.task == "segmentation" and not writes_masks:
        raise InputError("This predictor writes masks, so --out must be a directory, or a .tif or .png file.")
    if writes_masks and head.task not in ("classification", "segmentation"):
        raise InputError(f"Predictions for {head.task} are a table, so --out must end in .csv.")
    if writes_masks and (per_tile or coverage is not None):
        raise InputError("--per-tile and --coverage are for a table, so --out must end in .csv.")
    if confidence and not writes_masks:
        raise InputError("--confidence is for masks. A table has the probabilities already.")
    if coverage is not None and not 0 < coverage < 1:
        raise InputError(f"--coverage is a fraction between 0 and 1, such as 0.95, not {coverage}.")
    if coverage is not None and not head.calibration:
        raise InputError("--coverage needs held-out labels, and this predictor was not calibrated on any.")


def run_prediction(request: PredictionRequest, context: DistributedContext) -> Columns:
    head = request.head
    output = request.output
    if request.writes_masks:
        assert output is not None
        modality = get_encoder_modality(request.encoder)
        return modality.write_masks(request.encoder, head, request.source, output, request.confidence, context)
    if not head.calibration:
        logger.info("No held-out labels have calibrated this predictor, so it gives no sets or intervals.")
    reduce = partial(compute_outputs, head, device=context.device)
    rows = compute_embeddings(request.encoder, request.source, context, head.readout, request.per_tile, reduce)
    predictions = build_prediction_columns(head, torch.from_numpy(rows.features), request.coverage)
    table_columns = {
        f"table_{name}" if name in predictions or name == rows.name_column else name: column
        for name, column in rows.columns.items()
    }
    columns = {rows.name_column: rows.paths} | table_columns | predictions
    if output:
        context.run_and_broadcast(lambda: write_csv(output, columns))
        noun = "tiles" if request.per_tile else request.source.noun
        novel = f" {sum(predictions['is_novel']):,} lie far from the training set." if head.novelty else ""
        logger.info(f"Wrote predictions for {len(rows.paths):,} {noun} to {output}.{novel}")
    return columns
