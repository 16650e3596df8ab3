"""Resolves an ENCODER name: a run, an export, a checkpoint file, a module, `timm:NAME` or `hf:REPO`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import nn

from sslkit.config.encoder_references import PUBLISHED_PREFIXES, EncoderReference, parse_encoder_reference
from sslkit.config.loader import BackboneLike, parse_backbone
from sslkit.console import logger
from sslkit.encoders.adaptation import resize_encoder
from sslkit.encoders.architectures import Architecture
from sslkit.encoders.encoder import Encoder
from sslkit.encoders.foreign_encoders import read_checkpoint_file, read_published_timm_model, wrap_module
from sslkit.encoders.joined_encoder import FIXED_FEATURE_NAMES, AnyMoleculeEncoder, FixedFeatures, JoinedEncoder
from sslkit.encoders.molecule_encoder import MoleculeEncoder
from sslkit.encoders.transformers_models import read_transformers_model
from sslkit.errors import InputError
from sslkit.export.contents import CONFIG
from sslkit.export.onnx_export import MODEL
from sslkit.export.reading import read_export, read_exported_backbone_name
from sslkit.files import PathLike
from sslkit.pipeline.modality import AnyEncoder
from sslkit.training.best_checkpoint import get_stored_encoder
from sslkit.training.run_directory import RunDirectory, get_modality_name
from sslkit.training.snapshots import list_snapshot_steps, read_encoder_weights, read_snapshot
from sslkit.user_code import register_code

_ENCODER_TYPES: dict[str, type[Encoder | MoleculeEncoder]] = {"images": Encoder, "molecules": MoleculeEncoder}
_MOLECULE_NAMES = " For molecules, it may also be morgan, rdkit-descriptors, or several joined with +."
EncoderLike = PathLike | AnyEncoder


def build_encoder_reference(
    encoder: PathLike | nn.Module, backbone: BackboneLike | None = None, **preprocessing: Any
) -> EncoderLike:
    """From what a caller gave, and so allows to be imported. `preprocessing` may hold `size`, `mean` and `std`."""
    preprocessing = {name: value for name, value in preprocessing.items() if value is not None}
    if isinstance(encoder, nn.Module):
        if backbone is not None or (preprocessing and isinstance(encoder, AnyEncoder)):
            raise InputError(f"This {type(encoder).__name__} is loaded already, so it takes no further settings.")
        if isinstance(encoder, AnyEncoder):
            return encoder
        return wrap_module(Architecture(name=register_code(encoder, "backbone")), preprocessing)
    reference = replace(parse_encoder_reference(encoder), **preprocessing)
    if "size" in preprocessing:
        reference = replace(reference, has_unit=True)
    if reference.backbone and backbone is not None:
        raise InputError(f"{encoder} names its backbone already. Leave out --backbone.")
    if reference.backbone:
        register_code(reference.backbone.name, "backbone")
    return reference if backbone is None else replace(reference, backbone=parse_backbone(backbone))


def build_encoder_references(encoders: Sequence[PathLike | nn.Module], backbone: BackboneLike | None) -> list[Any]:
    """`backbone` is for those that need one: checkpoint files, and runs with a user's own backbone."""
    needs_backbone = [backbone is not None and _needs_backbone(encoder) for encoder in encoders]
    if backbone is not None and not any(needs_backbone):
        raise InputError("--backbone is for checkpoint files, and for runs with your own backbone. None was given.")
    return [
        build_encoder_reference(encoder, backbone if is_needed else None)
        for encoder, is_needed in zip(encoders, needs_backbone, strict=True)
    ]


def _needs_backbone(encoder: PathLike | nn.Module) -> bool:
    if isinstance(encoder, nn.Module) or (reference := parse_encoder_reference(encoder)).backbone:
        return False
    run = RunDirectory(reference.path)
    config = run.read_config() if run.config_path.is_file() else None
    name = config["backbone"]["name"] if config else read_exported_backbone_name(reference.path)
    return ":" in name or reference.is_file


def resolve_encoder(encoder: EncoderLike) -> AnyEncoder:
    if isinstance(encoder, AnyEncoder):
        return encoder
    reference = parse_encoder_reference(encoder)
    name = reference.source
    size = reference.size
    loaded = _load_source(reference)
    if not (size or reference.backbone):
        return loaded
    loaded = check_encoder_type(loaded, Encoder, name, "it takes no @PIXELS and no --backbone")
    architecture = loaded.spec.architecture
    if reference.backbone and (
        reference.backbone.name != architecture.name or reference.backbone.args not in ({}, architecture.args)
    ):
        raise InputError(f"{name} has the backbone {architecture.name} with {architecture.args}. Leave out --backbone.")
    if not size:
        return loaded
    if not reference.has_unit and size != loaded.spec.preprocessing.size:
        logger.info(f"Resizing the input of {name} from {loaded.spec.preprocessing.size} to {size} px.")
    return resize_encoder(loaded, size)


def _load_source(reference: EncoderReference) -> AnyEncoder:
    name = reference.source
    run = RunDirectory(reference.path)
    if not reference.is_file and (reference.weights or reference.normalisation):
        raise InputError(f"@weights, @mean and @std are for checkpoint files, and {name} is not one.")
    if not name.startswith(PUBLISHED_PREFIXES) and run.config_path.is_file():
        if reference.size and not reference.has_unit:
            _check_not_a_step(run, reference.size)
        return _load_from_run(run, reference.version)
    if reference.version is not None:
        suffix = reference.version if isinstance(reference.version, str) else "step"
        raise InputError(f"@{suffix} is for run directories, and {name} is not one.")
    if reference.parts:
        return _join_encoders(reference.parts)
    if name in FIXED_FEATURE_NAMES and not reference.path.exists():
        return JoinedEncoder([FixedFeatures.create(name)])
    if name.startswith("hf:"):
        return read_transformers_model(name.removeprefix("hf:"), reference.size)
    if name.startswith("timm:"):
        return read_published_timm_model(name.removeprefix("timm:"))
    if not (reference.is_file and reference.path.exists()):
        return _load_export(name)
    if not reference.backbone:
        raise InputError(
            f"{name} does not record its architecture. Give --backbone NAME, or write {name}@backbone=NAME. "
            "For an encoder from sslkit, give its directory."
        )
    size = {"size": reference.size} if reference.size and reference.backbone.is_custom else {}
    return read_checkpoint_file(reference.path, reference.backbone, reference.weights, reference.normalisation | size)


def _check_not_a_step(run: RunDirectory, number: int) -> None:
    """Refuse a number that looks more like a step of `run` than like an input size."""
    is_usual_size = number % 16 == 0 or (number > 16 and number % 10 != 0 and (number % 4 == 0 or number % 14 == 0))
    if not is_usual_size or number in (*run.checkpoints.list_steps(), *list_snapshot_steps(run)):
        raise InputError(
            f"{run.path}@{number} could be a step or an input size. For the size, write {run.path}@{number}px. "
            f"A run's encoders are {run.path}, {run.path}@last, {run.path}@init and {run.path}@step=N."
        )


def load_initial_encoder(encoder: EncoderLike) -> AnyEncoder | None:
    """The encoder that the run `encoder` started from, at the same size. None for any other encoder."""
    if isinstance(encoder, AnyEncoder):
        return None
    reference = parse_encoder_reference(encoder)
    run = RunDirectory(reference.path)
    config = run.read_config() if run.config_path.is_file() and reference.version != "init" else None
    if not (config and config.get("init")):
        return None
    if not run.initial_encoder_path.is_file():
        logger.warning(
            f"{run.path} has no copy of its starting encoder. Score both with: sslkit compare RUN {config['init']}"
        )
        return None
    return resolve_encoder(replace(reference, version="init", has_unit=True))


def check_encoder_type[Expected: AnyEncoder](
    encoder: AnyEncoder, expected_type: type[Expected], name: str, consequence: str | None = None
) -> Expected:
    if not isinstance(encoder, expected_type):
        problem = f"so {consequence}" if consequence else f"and one of {expected_type.modality} is needed here"
        raise InputError(f"{name} is an encoder of {encoder.modality}, {problem}.")
    return encoder


def load_image_encoder(encoder: EncoderLike) -> Encoder:
    return check_encoder_type(resolve_encoder(encoder), Encoder, _describe_encoder(encoder))


def load_molecule_encoder(encoder: EncoderLike) -> AnyMoleculeEncoder:
    loaded = resolve_encoder(encoder)
    return (
        loaded
        if isinstance(loaded, JoinedEncoder)
        else check_encoder_type(loaded, MoleculeEncoder, _describe_encoder(encoder))
    )


def load_molecule_network(encoder: EncoderLike) -> MoleculeEncoder:
    loaded = load_molecule_encoder(encoder)
    if isinstance(loaded, JoinedEncoder):
        raise InputError(
            f"{_describe_encoder(encoder)} is not one network, so it cannot be trained. Use `probe --save`."
        )
    return loaded


def _join_encoders(names: tuple[str, ...]) -> JoinedEncoder:
    return JoinedEncoder.join([load_molecule_encoder(name) for name in names])


def _describe_encoder(encoder: EncoderLike) -> str:
    return "One of those given" if isinstance(encoder, AnyEncoder) else os.fspath(encoder)


def _load_export(name: str) -> AnyEncoder:
    directory = Path(name).expanduser()
    if (directory / CONFIG).is_file():
        return read_export(directory)
    if (directory / MODEL).is_file():
        raise InputError(f"{name} is an ONNX export, which sslkit does not open. Give the run that it came from.")
    problem = "is not a run or an export" if directory.exists() else "does not exist"
    raise InputError(
        f"{name} {problem}. An encoder is a run, an export, a checkpoint file, timm:NAME or hf:REPO." + _MOLECULE_NAMES
    )


def _load_from_run(run: RunDirectory, version: str | int | None) -> AnyEncoder:
    config = run.read_config() or {}
    if version == "init":
        weights, selected_on = read_encoder_weights(run.initial_encoder_path)
    elif version == "steps":
        raise InputError(f"{run.path}@steps names several encoders, which only `sslkit compare` takes.")
    elif isinstance(version, int):
        weights, selected_on = read_snapshot(run, version)
    elif checkpoint := run.checkpoints.read_newest():
        weights, step, selected_on = get_stored_encoder(checkpoint, last=version == "last")
        total = checkpoint.state["plan"]["total_steps"]
        if checkpoint.state["step"] < total:
            logger.warning(f"{run.path} is unfinished: this is its encoder at step {step} of {total}.")
    else:
        raise InputError(f"{run.path} has no checkpoint yet.")
    try:
        encoder = _ENCODER_TYPES[get_modality_name(config)].from_run_config(config, weights)
    except (KeyError, ValidationError) as error:
        raise InputError(f"{run.config_path} is damaged: it does not describe an encoder.") from error
    encoder.selected_on = selected_on
    return encoder
