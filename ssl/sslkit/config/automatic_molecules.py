"""Derives the settings that the user left unset from a molecule dataset and the run's length."""

from sslkit.config.automatic import (
    CONTINUATION_OPTIMIZER,
    apply_default_length,
    choose_batch_size,
    estimate_step_count,
    has_small_budget,
)
from sslkit.config.schema import ConfigTree, MoleculeRecipe, merge_configs, validate_recipe
from sslkit.data.sampler import clamp_batch_size
from sslkit.distributed.context import Hardware
from sslkit.methods import Workload
from sslkit.training.hardware import choose_precision


def resolve_molecule_recipe(user_config: ConfigTree, samples: int, hardware: Hardware) -> MoleculeRecipe:
    """Resolve every setting of a new run."""
    user_config = apply_default_length(user_config)
    requested = validate_recipe(MoleculeRecipe, user_config)
    samples = requested.count_used_samples(samples)
    fitted = _fit_settings(requested, user_config, samples, hardware) if requested.fit_to_data else {}
    recipe = validate_recipe(
        MoleculeRecipe,
        merge_configs(fitted, {"optimizer": CONTINUATION_OPTIMIZER} if requested.gentle else {}, user_config),
    )
    precision = choose_precision(hardware.device) if recipe.precision == "auto" else recipe.precision
    return recipe.model_copy(
        update={"batch_size": clamp_batch_size(recipe.batch_size, samples), "precision": precision}
    )


def _fit_settings(requested: MoleculeRecipe, user_config: ConfigTree, samples: int, hardware: Hardware) -> ConfigTree:
    is_small_budget = has_small_budget(requested, hardware)
    optimizer = user_config.get("optimizer", {}).get("name", "muon")
    automatic_batch_size = choose_batch_size(128 if is_small_budget else 256, samples, hardware)
    batch_size = clamp_batch_size(
        requested.batch_size if "batch_size" in user_config else automatic_batch_size, samples
    )
    steps = estimate_step_count(requested.model_copy(update={"batch_size": batch_size}), samples, hardware)
    shape: ConfigTree = {"width": 256, "depth": 3} if is_small_budget else {}
    if requested.backbone.name == "graph-transformer":
        shape = {"width": 64 if is_small_budget else 256}
    defaults = {
        "backbone": {"name": requested.backbone.name} | shape,
        "batch_size": batch_size,
        "optimizer": {"name": optimizer, "lr": 1e-2 if optimizer == "muon" else 1e-3},
    }
    fitted = requested.method_type.fit(Workload(samples, batch_size, steps, 1, requested.epochs is not None, optimizer))
    if requested.method_type.views:  # of what the method fits to images, only the number of views carries over
        fitted["views"] = {
            name: {"count": view["count"]} for name, view in fitted.get("views", {}).items() if "count" in view
        }
    return merge_configs(defaults, fitted)
