"""Reads and checks everything before a run writes its first file."""

from dataclasses import replace
from math import isclose
from pathlib import Path

from sslkit.config.schema import ConfigTree, check_settings_apply, merge_configs
from sslkit.data.sources import Data
from sslkit.distributed.context import DistributedContext, Hardware
from sslkit.errors import InputError
from sslkit.pipeline.extension import prepare_extension, read_parent_config
from sslkit.pipeline.initialization import check_teacher_matches_method, compute_weight_sum
from sslkit.pipeline.method_choice import choose_method
from sslkit.pipeline.modalities import detect_modality, get_run_modality
from sslkit.pipeline.modality import AnyEncoder, Modality, RunSetup
from sslkit.training.logs import check_loggers_are_installed
from sslkit.training.run_directory import RunDirectory, get_modality_name


def prepare_run(
    user_config: ConfigTree,
    data: Data,
    val: Data | None,
    run: RunDirectory,
    context: DistributedContext,
    hardware: Hardware,
    start: AnyEncoder | None = None,
) -> RunSetup:
    """Set up a new run, or the one that `run` holds. `start` is the loaded `init` encoder, if the caller has it."""
    parent = user_config.get("extend")
    user_config = {key: value for key, value in user_config.items() if key != "extend"}
    config = context.run_and_broadcast(run.read_config)
    saved = config or (context.run_and_broadcast(lambda: read_parent_config(parent)) if parent else None)
    user_config, method_reason, loaded = choose_method(user_config, data, saved, hardware)
    start = start or loaded
    modality = detect_modality(user_config, data)
    # First, so that a typo does not wait for a million files to be listed.
    requested = modality.validate_config(user_config)
    check_loggers_are_installed(requested.runtime.wandb, requested.runtime.tensorboard)
    if config:
        if get_run_modality(config) is not modality:
            raise InputError(f"{run.path} holds a run on {get_modality_name(config)}. Choose another --out.")
        if parent:
            context.run_and_broadcast(lambda: _check_same_parent(run, config, parent))
        setup = modality.reopen_run(config, _drop_moved_init(user_config, config, modality), data, run, context)
        if not ("extends" in setup.metadata or context.run_and_broadcast(run.checkpoints.list_paths)):
            has_copy = context.run_and_broadcast(run.initial_encoder_path.is_file)
            setup = setup.with_initial_encoders(f"{run.path}@init" if has_copy else setup.recipe.init, context)
    elif parent:
        setup = prepare_extension(modality, parent, user_config, data, context)
    else:
        check_teacher_matches_method(requested)
        if requested.keep == "auto":
            user_config = merge_configs(user_config, {"keep": "best" if requested.init and val is not None else "last"})
        if requested.init and not start:
            start = modality.load_initial_encoder(user_config)
        setup = modality.create_run(user_config, data, start, context, hardware)
        check_settings_apply(requested, setup.recipe)
    if setup.recipe.keep == "best" and val is None:
        val = setup.metadata.get("val")
    setup = attach_validation(replace(setup, method_reason=method_reason), val, context)
    check_loggers_are_installed(setup.recipe.runtime.wandb, setup.recipe.runtime.tensorboard)
    if setup.recipe.keep == "best":
        _check_same_validation(setup, run, context)
    return setup


def _check_same_parent(run: RunDirectory, config: ConfigTree, parent: str) -> None:
    """The parent may have been deleted since."""
    saved = config["run"].get("extends")
    if not saved or (Path(parent).expanduser().exists() and read_parent_config(parent)["run"]["id"] != saved["id"]):
        raise InputError(f"{run.path} holds a run that does not extend {parent}. Choose another --out.")


def _check_same_validation(setup: RunSetup, run: RunDirectory, context: DistributedContext) -> None:
    if not setup.validation:
        raise InputError("keep=best needs --val, whose labels say which encoder is best.")
    fingerprint = setup.validation.source.fingerprint
    digest = context.run_and_broadcast(setup.validation.compute_digest)
    saved = (
        setup.metadata.setdefault("val_fingerprint", fingerprint),
        setup.metadata.setdefault("val_content", digest),
    )
    if saved != (fingerprint, digest):
        raise InputError(f"{run.path} keeps its best encoder by another --val. Give that one, or none.")


def _drop_moved_init(user_config: ConfigTree, config: ConfigTree, modality: Modality) -> ConfigTree:
    """`user_config` without its `init`, if that is the saved starting encoder under another name."""
    saved_sum = config["run"].get("init_weight_sum")
    if not saved_sum or user_config.get("init") in (None, config["init"]):
        return user_config
    saved_size = {name: config[name] for name in ["image_size"] if name in config}
    is_same = isclose(
        compute_weight_sum(modality.load_initial_encoder(user_config | saved_size)), saved_sum, rel_tol=1e-9
    )
    return {key: value for key, value in user_config.items() if key != "init" or not is_same}


def attach_validation(setup: RunSetup, val: Data | None, context: DistributedContext) -> RunSetup:
    return setup if val is None else replace(setup, validation=setup.open_validation(val, context))
