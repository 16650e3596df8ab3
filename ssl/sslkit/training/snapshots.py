"""Copies of a run's encoder at earlier steps: the one that it started from, and those of `runtime.keep_every`."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from sslkit.errors import InputError, TrainingError
from sslkit.files import atomic_write
from sslkit.training.best_checkpoint import INHERITED_HASHES_KEY, get_stored_encoder
from sslkit.training.run_directory import RunDirectory


def write_encoder_weights(path: Path, model: nn.Module, selected_on: frozenset[int]) -> None:
    """`selected_on` holds the hashes of the samples whose labels chose or trained these weights."""
    tensors = {
        name: value.cpu().clone(memory_format=torch.contiguous_format) for name, value in model.state_dict().items()
    }
    try:
        with atomic_write(path) as partial:
            save_file(tensors | {INHERITED_HASHES_KEY: torch.tensor(sorted(selected_on), dtype=torch.int64)}, partial)
    except (SafetensorError, OSError) as error:
        raise TrainingError(f"Cannot save {path}: {error}. The checkpoints are intact.") from error


def read_encoder_weights(path: Path) -> tuple[dict[str, Tensor], frozenset[int]]:
    """The weights and the `selected_on` that `write_encoder_weights` stored."""
    try:
        weights = load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"The run has no readable copy of that encoder, {path}: {error}") from error
    return weights, frozenset(weights.pop(INHERITED_HASHES_KEY).tolist())


def get_snapshot_path(run: RunDirectory, step: int) -> Path:
    return run.snapshot_directory / f"step-{step:09d}.safetensors"


def list_snapshot_steps(run: RunDirectory) -> list[int]:
    paths = run.snapshot_directory.glob(f"step-{'[0-9]' * 9}.safetensors")
    return sorted(int(path.stem.removeprefix("step-")) for path in paths)


def read_snapshot(run: RunDirectory, step: int) -> tuple[dict[str, Tensor], frozenset[int]]:
    """The encoder after `step`, from its snapshot or from a checkpoint of that step."""
    if get_snapshot_path(run, step).is_file():
        return read_encoder_weights(get_snapshot_path(run, step))
    if step not in run.checkpoints.list_steps():
        steps = sorted({*list_snapshot_steps(run), *run.checkpoints.list_steps()})
        nearest = sorted(sorted(steps, key=lambda other: abs(other - step))[:8])
        raise InputError(
            f"{run.path} has no encoder of step {step}. The nearest steps are {nearest}. "
            "A run keeps more with --set runtime.keep_every=STEPS."
        )
    try:
        weights, _, selected_on = get_stored_encoder(run.checkpoints.read(step), last=True)
    except (SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"The checkpoint of step {step} in {run.path} is damaged: {error}") from error
    return weights, selected_on
