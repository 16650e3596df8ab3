"""Loads and saves predictors: an encoder and a head, in a directory or in a fine-tuned run."""

import os
from pathlib import Path

import torch

from sslkit.config.encoder_references import PUBLISHED_PREFIXES, parse_encoder_reference
from sslkit.console import logger
from sslkit.encoders.backbone import choose_unet_levels
from sslkit.encoders.readout import extract_feature_maps
from sslkit.errors import InputError
from sslkit.evaluation.dense.decoders import UNetDecoder
from sslkit.export.native_export import serialise_encoder
from sslkit.files import PathLike, check_no_other_files, write_files
from sslkit.methods.finetune import FinetuneSettings
from sslkit.methods.unet import get_map_shapes
from sslkit.pipeline.encoder_loading import EncoderLike, load_image_encoder
from sslkit.pipeline.modality import AnyEncoder
from sslkit.prediction.head import Head
from sslkit.prediction.models import LayerStack
from sslkit.prediction.storage import HEAD_CONFIG, read_head, serialise_head
from sslkit.training.run_directory import RunDirectory


def find_head(encoder: EncoderLike, device: torch.device) -> Head | None:
    """The head that is stored with `encoder`, if there is one."""
    if isinstance(encoder, AnyEncoder):
        return None
    reference = parse_encoder_reference(encoder)
    if reference.source.startswith(PUBLISHED_PREFIXES) or reference.version not in (None, "last"):
        return None
    if (reference.path / HEAD_CONFIG).is_file():
        return read_head(reference.path, device)
    return read_checkpoint_head(encoder, device)


def load_head(predictor: PathLike, device: torch.device) -> Head:
    head = find_head(predictor, device)
    if not head:
        raise InputError(
            f"{os.fspath(predictor)} is not a predictor. Give the directory of `sslkit probe --save`, "
            "of `sslkit finetune`, or of an export of either."
        )
    if parse_encoder_reference(predictor).size:
        raise InputError("A head was fitted at its encoder's input size, so a predictor takes no @PIXELS.")
    return head


def read_checkpoint_head(encoder: PathLike, device: torch.device) -> Head | None:
    """The uncalibrated head in a fine-tuned run's newest checkpoint."""
    run = RunDirectory(parse_encoder_reference(encoder).path)
    config = run.read_config() if run.config_path.is_file() else None
    if not (config and config["method"].pop("name") == "finetune" and (checkpoint := run.checkpoints.read_newest())):
        return None
    settings = FinetuneSettings(**config["method"])
    weights = {name: value.to(device) for name, value in checkpoint.get_by_prefix("method.head.").items()}
    if settings.task == "segmentation":
        return Head(settings.task, list(settings.names), _build_unet_decoder(encoder, weights))
    layers = [str(2 * index) for index in range(len(settings.hidden_widths) + 1)]  # a ReLU lies between them
    model = LayerStack(
        [weights[f"{layer}.weight"].T.double() for layer in layers],
        [weights[f"{layer}.bias"].double() for layer in layers],
    )
    if settings.task == "regression":
        model = model.scale_outputs(*torch.tensor([settings.spread, settings.mean], dtype=torch.float64, device=device))
    return Head(settings.task, list(settings.names), model, is_log=settings.log)


def _build_unet_decoder(reference: EncoderLike, weights: dict[str, torch.Tensor]) -> UNetDecoder:
    encoder = load_image_encoder(reference)
    preprocessing = encoder.spec.preprocessing
    levels = choose_unet_levels(encoder.model)
    blank = torch.zeros(1, preprocessing.channels, preprocessing.size, preprocessing.size)
    return UNetDecoder(
        levels, get_map_shapes(extract_feature_maps(encoder, blank, levels)), preprocessing.size, False, weights
    )


def write_predictor(directory: Path, encoder: AnyEncoder, head: Head) -> None:
    check_no_other_files(directory)
    write_files(directory, serialise_encoder(encoder) | serialise_head(head))
    logger.info(f"Saved the predictor. Apply it with: sslkit predict {directory} --data PATH --out FILE")
