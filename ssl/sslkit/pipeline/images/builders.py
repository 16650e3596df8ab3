"""Builds a method and a batch loader for images."""

from dataclasses import replace
from functools import partial

import torch

from sslkit.config.automatic import estimate_step_count
from sslkit.config.schema import Recipe
from sslkit.data.images.statistics import DatasetStatistics
from sslkit.data.images.training_images import TrainingImages
from sslkit.data.sampler import SampleOrder
from sslkit.data.workers import choose_worker_count
from sslkit.distributed.context import DistributedContext
from sslkit.encoders.backbone import Backbone
from sslkit.encoders.encoder import Encoder
from sslkit.errors import InputError
from sslkit.methods.contract import Method
from sslkit.pipeline.builders import create_method
from sslkit.randomness import Keys
from sslkit.training.compilation import compile_function, is_compilation_worthwhile
from sslkit.training.hardware import get_weight_dtype
from sslkit.views.augment import augment_fixed_shape
from sslkit.views.batch_loader import ImageBatchLoader
from sslkit.views.crop_loaders import DeviceCropLoader, ViewGroup, WorkerCropLoader
from sslkit.views.custom import check_custom_code
from sslkit.views.view import ViewBatch

_MAX_CANVAS_SIZE = 256  # the cropping tables grow with its cube


def build_view_groups(recipe: Recipe, backbone: Backbone) -> list[ViewGroup]:
    return [
        ViewGroup(name, view, backbone.round_image_size(view.size * recipe.image_size))
        for name, view in recipe.groups.items()
    ]


def compute_ramp_sizes(recipe: Recipe, backbone: Backbone) -> list[int]:
    """The largest view size in each third of the run."""
    full = max(group.size for group in build_view_groups(recipe, backbone))
    fractions = (recipe.resolution_ramp, (recipe.resolution_ramp + 1) / 2, 1)
    return [
        min(full, backbone.round_image_size(max(fraction * full, 2 * backbone.patch_size))) for fraction in fractions
    ]


def build_method(recipe: Recipe, channels: int, samples: int, start: Encoder | None = None) -> Method:
    create = partial(Backbone, recipe.backbone, recipe.image_size, channels, recipe.frozen_batchnorm)
    method = create_method(recipe, create, samples, start)
    backbone = method.backbone
    if recipe.runtime.activation_checkpointing:
        backbone.recompute_activations()
    if recipe.runtime.join_crops:
        backbone.join_crops()
    groups = build_view_groups(recipe, backbone)
    for group in groups:
        check_custom_code(group.view, channels, group.size)
    for size in set(compute_ramp_sizes(recipe, backbone)):
        _run_dry_step(method, [replace(group, size=min(size, group.size)) for group in groups])
    if recipe.runtime.join_crops and not backbone.has_joined_crops:
        raise InputError(f"runtime.join_crops=true needs several groups of views, and {recipe.method.name} joins none.")
    return method


@torch.no_grad()
def _run_dry_step(method: Method, groups: list[ViewGroup]) -> None:
    """Encode one blank sample, so that a backbone that cannot take the views fails before anything is written."""
    views = {}
    for group in groups:
        inputs = torch.zeros(group.view.count, method.backbone.channels, group.size, group.size)
        views[group.name] = ViewBatch(inputs, group.view.count, group.derive_keys(Keys.at(0, 0, range(1))))
    try:
        method.eval().encode(views)
    except (AssertionError, RuntimeError) as error:
        sizes = " and ".join(f"{group.size} px ({group.name})" for group in groups)
        raise InputError(f"{method.backbone.name} cannot encode views of {sizes}: {error}") from error
    method.train()


def decide_compilation(recipe: Recipe, method: Method, samples: int, context: DistributedContext) -> bool:
    if recipe.runtime.compile is not None:
        return recipe.runtime.compile
    local_batch_size = recipe.batch_size // context.size
    samples_per_pass = min(recipe.runtime.micro_batch or local_batch_size, local_batch_size)
    pixels = samples_per_pass * sum(
        group.view.count * group.size**2 for group in build_view_groups(recipe, method.backbone)
    )
    steps_per_size = estimate_step_count(recipe, samples, context.hardware) // len(
        set(compute_ramp_sizes(recipe, method.backbone))
    )
    return is_compilation_worthwhile(method, steps_per_size, pixels, context)


def build_batch_loader(
    recipe: Recipe,
    source: TrainingImages,
    statistics: DatasetStatistics,
    backbone: Backbone,
    device: torch.device,
    compile: bool = False,
) -> ImageBatchLoader:
    preprocessing = source.input_spec
    groups = build_view_groups(recipe, backbone)
    dtype = get_weight_dtype(recipe.precision)
    order = SampleOrder(len(source), recipe.batch_size, recipe.seed)
    workers = recipe.runtime.workers
    if workers is None:
        workers = choose_worker_count(has_shared_cores=device.type == "cpu" and not recipe.resident)
        workers += bool(workers and recipe.resident)  # this process only waits while the images load
    crop_loader: WorkerCropLoader | DeviceCropLoader
    if recipe.resident:
        crop_loader = DeviceCropLoader(
            source,
            groups,
            order,
            device,
            workers,
            min(preprocessing.tile or statistics.max_size, _MAX_CANVAS_SIZE),
            dtype,
        )
    else:
        crop_loader = WorkerCropLoader(
            source,
            groups,
            order,
            device,
            workers,
            stay_on_host=bool(recipe.runtime.micro_batch),
            pin_memory=recipe.runtime.pin_memory,
        )
    mean, std = torch.tensor([preprocessing.mean, preprocessing.std], device=device, dtype=dtype)
    augment = compile_function(augment_fixed_shape, allow_fallback=False) if compile else None
    return ImageBatchLoader(crop_loader, mean, std, compute_ramp_sizes(recipe, backbone), augment)
