"""Builds the method and the trainer of a run."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from sslkit.config.automatic import estimate_step_count
from sslkit.config.schema import BaseRecipe
from sslkit.distributed.context import DistributedContext
from sslkit.distributed.parallelism import Parallelism, Replicated, Sharded, choose_mode
from sslkit.distributed.sync_batchnorm import synchronise_batchnorm
from sslkit.encoders.backbone import BaseBackbone
from sslkit.encoders.custom_networks import CustomNetwork
from sslkit.encoders.small_convolutions import use_small_map_convolutions
from sslkit.errors import InputError
from sslkit.methods.contract import Method
from sslkit.pipeline.modality import AnyEncoder, RunSetup
from sslkit.training.callbacks import SampleTargets
from sslkit.training.compilation import compile_function, compile_networks, find_transformer_blocks, has_heavy_loss
from sslkit.training.gradients import GradientComputer
from sslkit.training.hardware import choose_attention, get_weight_dtype
from sslkit.training.replay import CudaGraphRecorder, Recorder
from sslkit.training.trainer import Callback, RunLength, Trainer


def create_method(
    recipe: BaseRecipe, backbone: Callable[[], Any], samples: int, initial_encoder: AnyEncoder | None
) -> Method:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.seed)
        method = recipe.method_type(recipe.method, backbone(), samples)
    if initial_encoder:  # after the method's own initialisation, and into a teacher too
        for network in method.modules():
            if isinstance(network, BaseBackbone) and network.name == method.backbone.name:
                network.model.load_state_dict(initial_encoder.model.state_dict())
    return method


def check_batch_divides(batch_size: int, processes: int) -> None:
    if batch_size % processes:
        raise InputError(
            f"A global batch of {batch_size} does not divide among {processes} processes. Use a process count that "
            f"divides it, or for a new run, --batch-size {max(1, batch_size // processes) * processes}."
        )


def build_method_for_training(setup: RunSetup, context: DistributedContext) -> Method:
    """Under FSDP only rank 0 holds the values, which saves the other ranks' host memory and start-up time."""
    if setup.recipe.runtime.parallelism == "fsdp" and not context.is_main:
        with suppress(InputError, NotImplementedError, RuntimeError), torch.device("meta"):  # some read their values
            return replace(setup, initial_encoder=None).build_method()
    return setup.build_method()


def _apply_parallelism(recipe: BaseRecipe, method: Method, context: DistributedContext) -> Parallelism:
    """Move `method` to its device, replicated or sharded among the processes."""
    method.to(get_weight_dtype(recipe.precision))
    backbones = [module for module in method.modules() if isinstance(module, BaseBackbone)]
    if context.size > 1:
        for backbone in backbones:  # a head with BatchNorm couples samples, so it already sees the global batch
            synchronise_batchnorm(backbone)
        if choose_mode(recipe.runtime.parallelism, method, context) == "fsdp":
            return Sharded(method, find_transformer_blocks(method), method.evaluated, context)
    method.to(context.device)
    for backbone in backbones:
        backbone.to(memory_format=torch.channels_last)
    return Replicated(method, context) if context.size > 1 else Parallelism()


def build_gradients(
    setup: RunSetup, method: Method, targets: SampleTargets, context: DistributedContext
) -> GradientComputer:
    """Also places `method` on its devices, and compiles it if the run does."""
    recipe = setup.recipe
    runtime = recipe.runtime
    check_batch_divides(recipe.batch_size, context.size)
    if runtime.pin_memory and (context.device.type != "cuda" or runtime.micro_batch):
        raise InputError("runtime.pin_memory=true needs a CUDA device, and no runtime.micro_batch.")
    choose_attention(method, context.device, recipe.precision)
    should_compile = setup.should_compile(method, context)
    if context.device.type == "cpu" and recipe.precision == "fp32" and not should_compile:
        for module in method.modules():  # their outputs are channels-last, which a user's own code may not take
            if isinstance(module, BaseBackbone) and not isinstance(module.model, CustomNetwork):
                use_small_map_convolutions(module.model)
    parallelism = _apply_parallelism(recipe, method, context)
    loss = None
    if should_compile:
        compile_networks(method, allow_fallback=runtime.compile is None)
        if has_heavy_loss(method) and not (context.size > 1 and method.couples_samples):
            loss = compile_function(method.loss, allow_fallback=runtime.compile is None)
    return GradientComputer(
        method,
        context,
        parallelism,
        recipe.precision,
        micro_batch=runtime.micro_batch,
        seed=recipe.seed,
        recomputes=runtime.activation_checkpointing,
        loss=loss,
        targets=targets,
    )


def build_trainer(setup: RunSetup, gradients: GradientComputer, callbacks: Sequence[Callback] = ()) -> Trainer:
    recipe = setup.recipe
    sample_count = len(setup.samples)
    steps = estimate_step_count(recipe, sample_count, gradients.context.hardware)
    length = RunLength(recipe.batch_size, sample_count // recipe.batch_size, steps, recipe.duration)
    return Trainer(gradients, recipe.optimizer, length, recipe.runtime, callbacks, _build_recorder(setup, gradients))


def _build_recorder(setup: RunSetup, gradients: GradientComputer) -> Recorder | None:
    """None where steps run eagerly. Raises if `runtime.cuda_graphs` is true and they cannot be recorded."""
    recipe = setup.recipe
    context = gradients.context
    if not recipe.runtime.cuda_graphs:
        return None
    requirements = {
        "a CUDA device": context.device.type == "cuda",
        "a single process": context.size == 1,
        "images, whose batches have fixed shapes": setup.has_fixed_shapes,
        "a method that sets is_static": gradients.method.is_static,
        "another precision than fp16": recipe.precision != "fp16",
        "no runtime.micro_batch": len(gradients.split_micro_batches(recipe.batch_size // context.size)) == 1,
        "no runtime.activation_checkpointing": not recipe.runtime.activation_checkpointing,
    }
    missing = [name for name, is_met in requirements.items() if not is_met]
    if missing:
        raise InputError(f"runtime.cuda_graphs=true needs {missing[0]}.")
    return CudaGraphRecorder(context.device)
