"""torch.compile for the parts of a method where the time goes."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from sslkit.data.cache import get_cache_directory
from sslkit.distributed.context import DistributedContext
from sslkit.encoders.backbone import Backbone
from sslkit.methods import Method

# Compiling and stepping both take longer on a larger model, so the break-even point is a number of steps.
# CPUs have none: compiling made their steps at most 5% faster.
MIN_STEPS = {"cuda": 5_000}
MIN_PIXELS = 500_000  # per pass
_MAX_GRAPHS = 64  # per function: resolutions x view groups x micro-batch sizes, with and without gradients
_MIN_HEAD_PARAMETERS = 16_000_000  # a smaller head's loss takes too little of a step to repay its compilation


def is_compilation_worthwhile(method: Method, steps_per_size: int, pixels: int, context: DistributedContext) -> bool:
    """Decided from the recipe alone: a choice by timing would make a resumed run differ from an uninterrupted one."""
    breaks_at_each_layer = context.size > 1 and method.backbone.uses_batch_statistics
    is_long = steps_per_size >= MIN_STEPS.get(context.device.type, math.inf)
    return is_long and pixels >= MIN_PIXELS and not breaks_at_each_layer


def compile_function[Function: Callable[..., Any]](function: Function, *, allow_fallback: bool) -> Function:
    """With `allow_fallback`, a machine that has no compiler runs `function` eagerly."""
    _use_persistent_cache()
    # With torch's own generator, a micro-batch's second pass gets the same dropout from another graph.
    compiled = torch.compile(function, dynamic=False, options={"fallback_random": True})
    return torch._dynamo.config.patch(recompile_limit=_MAX_GRAPHS, suppress_errors=allow_fallback)(compiled)


def _use_persistent_cache() -> None:
    """torch caches in a node's /tmp, which a requeued job does not see again. A directory that the user chose stays."""
    from torch._inductor.runtime.runtime_utils import default_cache_dir

    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()) == default_cache_dir():
        with suppress(OSError):  # a read-only home directory
            get_cache_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
            directory = get_cache_directory() / "compiled"
            directory.mkdir(exist_ok=True)
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(directory)


def find_transformer_blocks(model: nn.Module) -> list[nn.Module]:
    return [
        block
        for container in model.modules()
        if isinstance(container, nn.Sequential | nn.ModuleList)
        for block in container
        if hasattr(block, "attn") and hasattr(block, "mlp")
    ]


def compile_networks(method: Method, *, allow_fallback: bool) -> None:
    """Compile in place. Equal transformer blocks share one graph, so the time does not grow with the depth."""
    for block in find_transformer_blocks(method):
        block.forward = compile_function(block.forward, allow_fallback=allow_fallback)
    for module in method.modules():
        if isinstance(module, Backbone) and not find_transformer_blocks(module):
            model = module.model
            model.forward_features = compile_function(model.forward_features, allow_fallback=allow_fallback)


def has_heavy_loss(method: Method) -> bool:
    """Whether compiling `loss` is worthwhile. One that is not static would be compiled again at every step."""
    backbone_parameters = set(method.backbone.parameters())
    trained = [value for value in method.parameters() if value.requires_grad and value not in backbone_parameters]
    in_blocks = {value for block in find_transformer_blocks(method) for value in block.parameters()}
    return (
        method.is_static and sum(value.numel() for value in trained if value not in in_blocks) >= _MIN_HEAD_PARAMETERS
    )
