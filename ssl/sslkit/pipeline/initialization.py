"""The encoders that a run builds on: the one that it continues, and the one that teaches it."""

from pathlib import Path

import torch

from sslkit.config.encoder_references import parse_encoder_reference
from sslkit.config.schema import BaseRecipe, ConfigTree, merge_configs
from sslkit.errors import InputError
from sslkit.settings import flatten_config
from sslkit.training.run_directory import RunDirectory


def apply_fixed_settings(user_config: ConfigTree, fixed: ConfigTree) -> ConfigTree:
    """Add the settings that `init` fixes, which `user_config` must not contradict."""
    values = flatten_config(fixed)
    for name, value in flatten_config({key: user_config[key] for key in fixed if key in user_config}).items():
        if values.get(name) != value:
            raise InputError(f"--init {user_config['init']} has {name} = {values.get(name)}, so it cannot be {value}.")
    run = RunDirectory(Path(parse_encoder_reference(user_config["init"]).source).expanduser())
    config = run.read_config() if run.config_path.is_file() else None
    # A from-scratch recipe suits a run's own encoder, but would erase published or distilled features.
    gentle = not config or bool(config.get("gentle") or (config.get("teacher") and not user_config.get("teacher")))
    return merge_configs({"gentle": gentle}, user_config, fixed)


def compute_weight_sum(encoder: torch.nn.Module) -> float:
    """Identifies an encoder. Unlike a hash, it tolerates another processor's rounding of a resized one."""
    return sum(float(parameter.abs().sum(dtype=torch.float64)) for parameter in encoder.parameters())


def check_teacher_matches_method(recipe: BaseRecipe) -> None:
    if recipe.lesson and not recipe.teacher:
        raise InputError(f"{recipe.method.name} needs --teacher ENCODER, such as hf:facebook/dinov2-small.")
    if recipe.teacher and not recipe.lesson:
        raise InputError(f"{recipe.method.name} takes no teacher. Use distill, or --init to continue that encoder.")
