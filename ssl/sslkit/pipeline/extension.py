"""Starts a longer run from another run's whole state: weights, heads, teacher, optimizer, step count and history."""

import math
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from uuid import uuid4

from sslkit.config.automatic import estimate_step_count
from sslkit.config.schema import LENGTH_SETTINGS, ConfigTree, merge_configs
from sslkit.data.sources import Data
from sslkit.distributed.context import DistributedContext
from sslkit.errors import InputError
from sslkit.files import PathLike, atomic_write
from sslkit.pipeline.modality import Modality, RunSetup
from sslkit.training.checkpoints import Checkpoint
from sslkit.training.run_directory import RunDirectory, get_modality_name
from sslkit.training.step_schedule import StepSchedule


def read_parent_config(path: PathLike) -> ConfigTree:
    parent = RunDirectory(Path(path).expanduser())
    config = parent.read_config() if parent.config_path.is_file() else None
    if not (config and parent.checkpoints.list_paths()):
        raise InputError(f"--extend takes a run directory with a checkpoint, and {parent.path} is not one.")
    return config


def prepare_extension(
    modality: Modality, path: PathLike, user_config: ConfigTree, data: Data, context: DistributedContext
) -> RunSetup:
    """The settings of the run at `path`, with the length and any `optimizer.lr` of `user_config`."""
    parent = RunDirectory(Path(path).expanduser())
    config = context.run_and_broadcast(lambda: read_parent_config(path))
    if get_modality_name(config) != modality.name:
        raise InputError(f"{parent.path} holds a run on {get_modality_name(config)}, not on {modality.name}.")
    changes = {name: user_config[name] for name in LENGTH_SETTINGS if user_config.get(name) is not None}
    if not changes:
        raise InputError("--extend needs the new total length: --epochs, --steps or --duration.")
    if "lr" in user_config.get("optimizer", {}):
        changes["optimizer"] = {"lr": user_config["optimizer"]["lr"]}
    try:
        setup = modality.reopen_run(merge_configs(config, changes), user_config, data, parent, context)
    except InputError as error:
        problem = str(error).replace("Choose another --out.", "--extend changes only the length and optimizer.lr.")
        raise InputError(problem) from error
    metadata = setup.metadata.copy()
    metadata["id"] = context.run_and_broadcast(lambda: uuid4().hex[:12])
    metadata["extends"] = {"path": str(parent.path.absolute()), "id": config["run"]["id"]}
    setup = replace(setup, metadata=metadata)
    context.run_and_broadcast(lambda: _read_extended_checkpoint(setup, context).state)
    return setup


def _read_extended_checkpoint(setup: RunSetup, context: DistributedContext) -> Checkpoint:
    """The parent's newest checkpoint, at the point of a schedule that was planned for the new length."""
    parent = RunDirectory(Path(setup.metadata["extends"]["path"]))
    if read_parent_config(parent.path)["run"]["id"] != setup.metadata["extends"]["id"]:
        raise InputError(f"{parent.path} no longer holds the run that this one extends.")
    checkpoint = parent.checkpoints.read_newest()
    assert checkpoint is not None
    step = checkpoint.state["step"]
    seconds = checkpoint.state["seconds"]
    duration = setup.recipe.duration
    if duration:
        total_steps = math.floor(step * duration / seconds)
    else:
        total_steps = estimate_step_count(setup.recipe, len(setup.samples), context.hardware)
    if total_steps <= step:
        raise InputError(
            f"{parent.path} has trained {step:,} steps in {seconds:,.0f} s already. "
            "The length that --extend takes is the new total, so give a larger one."
        )
    checkpoint.state.update(plan=asdict(StepSchedule(total_steps)), evaluated_at=step / total_steps)
    return checkpoint


def copy_parent_state(setup: RunSetup, run: RunDirectory, context: DistributedContext) -> None:
    """On the first process. The checkpoint comes last, so that an interrupted copy is repeated."""
    if "extends" not in setup.metadata or run.checkpoints.list_paths():
        return
    parent = RunDirectory(Path(setup.metadata["extends"]["path"]))
    checkpoint = _read_extended_checkpoint(setup, context)
    step = checkpoint.state["step"]
    for path in (parent.initial_encoder_path, *parent.snapshot_directory.glob("step-*.safetensors")):
        if path.is_file():
            with atomic_write(run.path / path.relative_to(parent.path)) as partial:
                shutil.copyfile(path, partial)
    length = {"total_steps": checkpoint.state["plan"]["total_steps"]}
    run.write_metrics([record | length for record in parent.read_metrics_until(step)])
    run.checkpoints.write_pending(step, checkpoint)
    run.checkpoints.commit(step)
