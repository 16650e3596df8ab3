"""Writes an encoder's export directory, with its model card."""

import os
from pathlib import Path

import torch

from sslkit.config.encoder_references import PUBLISHED_PREFIXES, parse_encoder_reference
from sslkit.config.evaluation import EvaluationConfig
from sslkit.config.loader import Overrides, parse_overrides
from sslkit.console import logger
from sslkit.data.sources import Data
from sslkit.distributed.context import get_distributed_context
from sslkit.errors import InputError, format_suggestion
from sslkit.export.formats import EXPORT_FORMATS
from sslkit.export.model_card import MODEL_CARD_NAME, render_model_card
from sslkit.files import check_no_other_files, write_files
from sslkit.pipeline.encoder_loading import (
    EncoderLike,
    load_initial_encoder,
    resolve_encoder,
)
from sslkit.pipeline.modalities import get_encoder_modality
from sslkit.pipeline.predictors import find_head
from sslkit.pipeline.scoring import score_encoder
from sslkit.prediction.storage import serialise_head
from sslkit.report.score_tables import describe_protocol, escape_markdown, format_verdict
from sslkit.settings import flatten_config
from sslkit.training.run_directory import RunDirectory, find_best_record, get_modality_name, get_sample_count


def write_export(
    encoder: EncoderLike,
    directory: Path,
    format: str | None,
    data: Data | None,
    train: Data | None,
    test: Data | None,
    evaluation_config: EvaluationConfig,
    overrides: Overrides,
    keeps_head: bool,
) -> None:
    """With `train`, the card holds the score of a linear probe. Files that are already there are never replaced."""
    if format and format not in EXPORT_FORMATS:
        raise InputError(f"Unknown export format {format!r}.{format_suggestion(format, EXPORT_FORMATS)}")
    loaded = resolve_encoder(encoder)
    head = find_head(encoder, torch.device("cpu")) if keeps_head else None
    is_changed = (
        data is not None
        or {"data.scaling", "data.tile", "data.standardise"} & flatten_config(parse_overrides(overrides)).keys()
    )
    is_resized = isinstance(encoder, os.PathLike) and parse_encoder_reference(encoder).size
    if head and (is_changed or is_resized):
        raise InputError(
            "@PIXELS, --data and these data.* settings change the features that the head takes. Add --no-head."
        )
    modality = get_encoder_modality(loaded)
    loaded, export, description = modality.build_export(
        loaded, format, data, train, overrides, head, get_distributed_context()
    )
    export = export.with_selection(loaded.selected_on)
    files = export.files | (serialise_head(head) if head else {})
    unchanged = [
        name for name in files if (directory / name).is_file() and (directory / name).read_bytes() == files[name]
    ]
    check_no_other_files(directory, [*unchanged, MODEL_CARD_NAME] if unchanged else [])
    has_card = (directory / MODEL_CARD_NAME).exists()  # it may have been edited, so it is kept
    origin, scores = _describe_provenance(encoder)
    if train is not None:
        if has_card:
            raise InputError(
                f"{directory} already has a model card. For one with these scores, choose a new directory."
            )
        initial = load_initial_encoder(encoder)
        result = score_encoder(loaded, initial, train, test, evaluation_config)
        scores = f"{format_verdict(result)} {describe_protocol(result)}"
    if not has_card:
        files[MODEL_CARD_NAME] = render_model_card(export, loaded, description, origin, scores, bool(head))
    write_files(directory, files)
    if head and not export.has_head and export.library != "sslkit":
        logger.warning(
            f"{export.library} has no model with this head, and loads only the encoder. `sslkit predict` takes both."
        )
    logger.info(f"Exported. {directory / MODEL_CARD_NAME} has the code that loads it with {export.library}.")


def _describe_provenance(encoder: EncoderLike) -> tuple[str, str]:
    """Where the weights come from, and any score from their training."""
    reference = parse_encoder_reference(encoder if isinstance(encoder, str | os.PathLike) else "")
    name = reference.source
    version = reference.version
    scores = "None were measured for this export."
    run = RunDirectory(Path(name).expanduser())
    published = _get_published_name(name)
    if published:
        return f"The weights are those of {published}, whose licence applies.", scores
    if version == "init" or not (
        name and run.config_path.is_file() and (config := run.read_config()) and (records := run.read_metrics())
    ):
        return "How it was trained is not recorded.", scores
    best_record = None if version else find_best_record(records)
    record = best_record or next((record for record in records if record["step"] == version), records[-1])
    if "val_knn" in record and not reference.size:
        selection = f", which chose this encoder, of step {record['step']:,}" if best_record else ""
        scores = (
            f"kNN accuracy on the run's validation {get_modality_name(config)}{selection}: {record['val_knn']:.1%}."
        )
    start, teacher = (_describe_source(config[role]) if config.get(role) else "" for role in ("init", "teacher"))
    method_name = escape_markdown(config["method"]["name"]) + (teacher and f", taught by {teacher}")
    start = start or "random weights"
    samples = f"{get_sample_count(config):,}"
    if method_name == "finetune":
        return (
            f"Fine-tuned from {start} on {samples} labelled {get_modality_name(config)}.",
            scores,
        )
    return f"Pretrained from {start} with {method_name}, on {samples} unlabelled {get_modality_name(config)}.", scores


def _describe_source(name: str) -> str:
    published = _get_published_name(name)
    return f"{published} (see its licence)" if published else "another encoder"


def _get_published_name(name: str) -> str | None:
    """A local directory's name stays out of the card."""
    source = parse_encoder_reference(name).source
    location = source.partition(":")[2]
    is_local = Path(location).expanduser().exists() or location.startswith(("/", "~", "."))
    return escape_markdown(source) if source.startswith(PUBLISHED_PREFIXES) and not is_local else None
