"""Loads an encoder from an export directory."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from sslkit.encoders.encoder import Encoder, EncoderSpec
from sslkit.encoders.foreign_encoders import read_timm_directory
from sslkit.encoders.joined_encoder import AnyMoleculeEncoder, JoinedEncoder
from sslkit.encoders.molecule_encoder import MoleculeEncoder
from sslkit.encoders.transformers_models import to_timm_weights
from sslkit.errors import InputError
from sslkit.export.contents import CONFIG, FORMAT_VERSION, SELECTION, WEIGHTS
from sslkit.files import check_format_version


def _build_image_encoder(config: dict[str, Any], weights: dict[str, Tensor]) -> Encoder:
    spec = EncoderSpec.model_validate(config["sslkit"]["encoder"])
    is_transformers = "model_type" in config
    weights = {name: value for name, value in weights.items() if name not in config["sslkit"].get("head_keys", ())}
    return Encoder.create(
        spec, to_timm_weights(weights, config, spec.preprocessing.size) if is_transformers else weights
    )


def _build_molecule_encoder(config: dict[str, Any], weights: dict[str, Tensor]) -> AnyMoleculeEncoder:
    build = JoinedEncoder.from_record if "parts" in config["sslkit"] else MoleculeEncoder.from_run_config
    return build(config["sslkit"], weights)


_BUILDERS: dict[str, Callable[..., Encoder | AnyMoleculeEncoder]] = {
    "images": _build_image_encoder,
    "molecules": _build_molecule_encoder,
}


def read_export(directory: Path) -> Encoder | AnyMoleculeEncoder:
    encoder = _read_encoder(directory)
    if (directory / SELECTION).is_file():
        try:
            encoder.selected_on = frozenset(load_file(directory / SELECTION)["hashes"].tolist())
        except (SafetensorError, KeyError) as error:
            raise InputError(f"{directory / SELECTION} is damaged: {error}") from error
    return encoder


def read_exported_backbone_name(directory: Path) -> str:
    """Empty unless `directory` is an export of an image encoder."""
    with suppress(OSError, KeyError, TypeError, ValueError):
        return str(json.loads((directory / CONFIG).read_bytes())["sslkit"]["encoder"]["architecture"]["name"])
    return ""


def _read_encoder(directory: Path) -> Encoder | AnyMoleculeEncoder:
    try:
        config = json.loads((directory / CONFIG).read_bytes())
        if "model_type" in config and "sslkit" not in config:
            raise InputError(f"{directory} holds a transformers model. Name it as hf:{directory}.")
        if "architecture" in config and "sslkit" not in config:
            return read_timm_directory(directory)
        record = config["sslkit"]
        check_format_version(record["format_version"], FORMAT_VERSION, directory)
        return _BUILDERS[record.get("samples", "images")](config, load_file(directory / WEIGHTS))
    except (KeyError, TypeError, json.JSONDecodeError, ValidationError):
        raise InputError(f"{directory / CONFIG} was not written by `sslkit export`, or is damaged.") from None
    except (SafetensorError, OSError) as error:
        raise InputError(f"Cannot read {directory / WEIGHTS}: {error}") from error
