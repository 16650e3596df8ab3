"""Derives the settings that the user left unset from the data, the device and the run's length."""

import math
from dataclasses import replace

import numpy as np

from sslkit.config.presets import apply_preset, choose_preset
from sslkit.config.schema import LENGTH_SETTINGS, BaseRecipe, ConfigTree, Recipe, merge_configs, validate_image_recipe
from sslkit.data.images.statistics import DatasetStatistics
from sslkit.data.sampler import clamp_batch_size
from sslkit.distributed.context import Hardware
from sslkit.encoders.architectures import get_model_family
from sslkit.methods import Workload
from sslkit.training.hardware import choose_precision

DEFAULT_EPOCHS = 100
SMALL_IMAGE_SIZE = 64
_SHORT_RUN_SECONDS = 20 * 60
_SHORT_RUN_VIEW_SIZE = 32
PLAIN_VIT_FAMILIES = ("vision_transformer", "deit", "eva")
_SHORT_RUN_GPU_IMAGE_SIZE = 128
_MAX_RESIDENT_SIZE = {"cpu": 128, "cuda": 256}
_MAX_RESIDENT_HOST_BYTES = 2**31
_MAX_RESIDENT_GPU_FRACTION = 0.25
_SMALL_GPU_BYTES = 20 * 2**30
_MAX_GLOBAL_BATCH = 4096  # the papers' largest
CONTINUATION_OPTIMIZER = {"backbone_lr": 0.1, "layer_decay": 0.9, "heads_first": 0.1}
# By timm's module, for a --backbone that trains from scratch on a CPU for a few minutes. It keeps timm's strides.
_BRIEF_CPU_DEFAULTS: ConfigTree = {
    "resnet": {"batch_size": 128, "optimizer": {"name": "muon", "lr": 8e-3}},
    "convnext": {"batch_size": 128, "optimizer": {"name": "muon", "lr": 8e-3}},
}
# An initial estimate: the trainer measures the speed and refits the schedule.
_NOMINAL_SAMPLES_PER_SECOND = {"cpu": 1000, "cuda": 5000}


def apply_default_length(user_config: ConfigTree) -> ConfigTree:
    return (
        user_config
        if any(user_config.get(name) is not None for name in LENGTH_SETTINGS)
        else merge_configs(user_config, {"epochs": DEFAULT_EPOCHS})
    )


def has_small_budget(requested: BaseRecipe, hardware: Hardware) -> bool:
    """Whether the run is on CPUs, or has under 20 minutes of GPU time in all."""
    return (
        hardware.device.type == "cpu" or (requested.duration or math.inf) * hardware.process_count < _SHORT_RUN_SECONDS
    )


def choose_batch_size(per_process: int, samples: int, hardware: Hardware) -> int:
    """On GPUs, the global batch grows with their number, within the dataset's size and the papers' range."""
    count = hardware.process_count
    if hardware.device.type != "cuda" or count == 1:
        return per_process
    return count * max(1, min(per_process, max(16, _MAX_GLOBAL_BATCH // count), samples // count))


def resolve_image_recipe(
    user_config: ConfigTree, samples: int, statistics: DatasetStatistics, hardware: Hardware
) -> Recipe:
    """Resolve every setting of a new run."""
    user_config = apply_default_length(user_config)
    recipe = validate_image_recipe(user_config)
    tile = recipe.data.tile
    if tile:
        statistics = replace(statistics, sizes=np.array([[tile, tile]]))
        user_config = merge_configs({"image_size": tile}, user_config)
        recipe = validate_image_recipe(user_config)
    fitted = _fit_settings(recipe, user_config, samples, statistics, hardware) if recipe.fit_to_data else {}
    if recipe.gentle:
        fitted = merge_configs(fitted, {"frozen_batchnorm": True, "optimizer": CONTINUATION_OPTIMIZER})
    preset = choose_preset(statistics)[0] if recipe.preset == "auto" else recipe.preset
    views = {
        name: apply_preset(preset, view)
        for name, view in validate_image_recipe(merge_configs(fitted, user_config)).views
    }
    return resolve_automatic_settings(
        validate_image_recipe(merge_configs(fitted, {"views": views}, user_config, {"preset": preset})),
        samples,
        statistics,
        hardware,
    )


def resolve_automatic_settings(
    recipe: Recipe, samples: int, statistics: DatasetStatistics, hardware: Hardware
) -> Recipe:
    """Resolve the settings that depend on the hardware and the data: batch size, precision and residency."""
    samples = recipe.count_used_samples(samples)
    pixel_bytes = statistics.input_spec.channels * (4 if statistics.input_spec.levels else 1)
    device = hardware.device
    size = statistics.max_size
    budget = _MAX_RESIDENT_GPU_FRACTION * hardware.memory_bytes if device.type == "cuda" else _MAX_RESIDENT_HOST_BYTES
    fits = size <= _MAX_RESIDENT_SIZE[device.type] and samples * pixel_bytes * size**2 <= budget
    choices = {
        "batch_size": clamp_batch_size(recipe.batch_size, samples),
        "precision": choose_precision(device) if recipe.precision == "auto" else recipe.precision,
        "resident": fits and not recipe.has_transforms if recipe.resident is None else recipe.resident,
    }
    return recipe.model_copy(update=choices)


def estimate_step_count(recipe: BaseRecipe, samples: int, hardware: Hardware) -> int:
    if recipe.duration is not None:
        gpu_count = hardware.process_count if hardware.device.type == "cuda" else 1
        samples_per_second = _NOMINAL_SAMPLES_PER_SECOND[hardware.device.type] * gpu_count
        return max(2, math.ceil(recipe.duration * samples_per_second / recipe.batch_size))
    return recipe.steps or (recipe.epochs or DEFAULT_EPOCHS) * (samples // recipe.batch_size)


def _fit_settings(
    requested: Recipe, user_config: ConfigTree, samples: int, statistics: DatasetStatistics, hardware: Hardware
) -> ConfigTree:
    method = requested.method_type
    backbone_name = user_config.get("backbone", {}).get("name")
    samples = requested.count_used_samples(samples)
    is_small_budget = has_small_budget(requested, hardware)
    is_cpu = hardware.device.type == "cpu"
    size = requested.image_size
    if "image_size" not in user_config:
        max_size = (
            224 if backbone_name or not is_small_budget else SMALL_IMAGE_SIZE if is_cpu else _SHORT_RUN_GPU_IMAGE_SIZE
        )
        size = max(16, min(statistics.median_size, max_size))
        size -= size % (4 if size <= 32 else 8 if size <= SMALL_IMAGE_SIZE else 16)
    # On a CPU, a named CNN's few steps matter more than its resolution.
    is_brief = is_cpu and not requested.init and (requested.duration or math.inf) <= _SHORT_RUN_SECONDS
    brief_defaults = _BRIEF_CPU_DEFAULTS.get(get_model_family(backbone_name), {}) if is_brief and backbone_name else {}
    if is_cpu:  # a published model is large for a CPU, and needs steps more than it needs a large batch
        per_process = 32 if requested.gentle else 64 if requested.small_views else brief_defaults.get("batch_size", 128)
    else:
        per_process = 128 if size > SMALL_IMAGE_SIZE and hardware.memory_bytes < _SMALL_GPU_BYTES else 256
    batch_size = (
        requested.batch_size if "batch_size" in user_config else choose_batch_size(per_process, samples, hardware)
    )
    batch_size = clamp_batch_size(batch_size, samples)
    steps = estimate_step_count(requested.model_copy(update={"batch_size": batch_size}), samples, hardware)
    can_shrink = is_cpu and size <= SMALL_IMAGE_SIZE and (not backbone_name or bool(brief_defaults))
    shrink = min(1, _SHORT_RUN_VIEW_SIZE / size) if can_shrink else 1
    optimizer = _choose_optimizer(requested, user_config, brief_defaults, batch_size, steps, hardware)
    optimizer_name = user_config.get("optimizer", {}).get("name", optimizer["name"])
    workload = Workload(samples, batch_size, steps, shrink, requested.epochs is not None, optimizer_name)

    if not backbone_name:
        backbone = _choose_backbone(method.needs_tokens, size, is_small_budget, is_cpu)
    elif requested.init or (brief_defaults and size >= _SHORT_RUN_VIEW_SIZE):  # as the weights or timm have it
        backbone = {"name": backbone_name}
    else:
        backbone = _get_small_image_args(backbone_name, size)
    family = get_model_family(backbone["name"])
    if method.pools_patches and family == "vision_transformer" and not requested.init:
        backbone = merge_configs(backbone, {"args": {"global_pool": "avg", "fc_norm": False}})
    # The papers' blur is in pixels of a 224 px image, and would erase a small image's content.
    views = {
        name: {"blur": 0}
        if size <= SMALL_IMAGE_SIZE
        else {"blur_sigma": [sigma * size / 224 for sigma in view.blur_sigma]}
        for name, view in method.views.items()
    }
    is_vit = family in PLAIN_VIT_FAMILIES
    has_ramp = is_vit and size >= _SHORT_RUN_VIEW_SIZE and workload.is_short and not requested.init
    defaults = {
        "backbone": backbone | {"live_residuals": workload.is_short and family != "custom"},
        "image_size": size,
        "batch_size": batch_size,
        "resolution_ramp": 0.5 if has_ramp else 1,
        "views": views,
        "optimizer": optimizer,
    }
    return merge_configs(defaults, method.fit(workload), _fit_small_views(workload) if requested.small_views else {})


def _choose_optimizer(
    requested: Recipe,
    user_config: ConfigTree,
    brief_defaults: ConfigTree,
    batch_size: int,
    steps: int,
    hardware: Hardware,
) -> ConfigTree:
    adamw = {"name": "adamw", "lr": 1e-3}
    if not has_small_budget(requested, hardware):
        return adamw
    # On GPUs this cancels the square-root scaling: the rates were tuned on batches of up to 256.
    scale = min(1, math.sqrt(256 / batch_size)) if hardware.device.type == "cuda" else 1
    weight_decay = round(min(0.2, max(0.02, 400 / steps)), 3)  # it acts on every step, so a longer run needs less
    if "name" not in user_config.get("backbone", {}):
        return {"name": "muon", "lr": round(2e-2 * scale, 5), "weight_decay": weight_decay}
    if "name" in user_config.get("optimizer", {}):
        return adamw
    if requested.init and not requested.gentle and get_model_family(requested.backbone.name) == "resnet":
        return {"name": "muon", "lr": round(1e-2 * scale, 5)}  # measured by fine-tuning
    optimizer = brief_defaults.get("optimizer", adamw)
    return optimizer | ({"weight_decay": weight_decay} if optimizer["name"] == "muon" else {})


def _fit_small_views(workload: Workload) -> ConfigTree:
    """Four views of half the size give six positive pairs for half the work of two whole ones."""
    area = workload.shrink**2
    view = {"count": 4, "size": workload.shrink / 2, "scale": [0.15 * area, 0.5 * area]}
    return {"method": {"temperature": 0.15}, "views": {"global": view}}


def _choose_backbone(needs_tokens: bool, size: int, is_small_budget: bool, is_cpu: bool) -> ConfigTree:
    if not is_cpu or size > SMALL_IMAGE_SIZE:
        cnn, vit = ("resnet18", "tiny") if is_small_budget or size <= SMALL_IMAGE_SIZE else ("resnet50", "small")
        return _get_small_image_args(f"vit_{vit}_patch16_224" if needs_tokens else cnn, size)
    if needs_tokens:
        backbone = _get_small_image_args("vit_tiny_patch16_224", size)
        shape = {"embed_dim": 128, "depth": 4, "num_heads": 2, "global_pool": "avg", "fc_norm": False}
        return merge_configs(backbone, {"args": shape})
    # The last two stages are empty: in a few minutes, a shallow network with a finer final map learns more.
    shape = {"layers": [1, 1, 0, 0], "channels": [64, 256, 256, 256], "stem_type": "deep", "stem_width": 16}
    return {"name": "resnet10t", "args": shape | {"avg_down": False}}


def _get_small_image_args(name: str, size: int) -> ConfigTree:
    """timm arguments that give a small image a grid of 8 x 8 tokens or a final map of 4 x 4."""
    args = {}
    family = get_model_family(name)
    if size < 128 and family in PLAIN_VIT_FAMILIES:
        args["patch_size"] = next(patch for patch in range(math.ceil(size / 8), size + 1) if size % patch == 0)
    elif size < 64 and family == "convnext":
        args["patch_size"] = 1
    elif size < 128 and family in ("convnext", "resnet"):
        args["output_stride"] = 8 if size < 64 else 16
    return {"name": name, "args": args}
