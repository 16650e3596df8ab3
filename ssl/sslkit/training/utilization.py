"""Model FLOP utilization: a step's matrix products and convolutions, over what the device can do."""

import time
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from sslkit.methods import Progress
from sslkit.training.gradients import GradientComputer, map_rows
from sslkit.views.view import Samples

_COUNTED_SAMPLES = 2  # BatchNorm needs more than one


class _FlopCounter(TorchDispatchMode):
    """torch's own counter also tracks modules, which fails on a teacher's inputs."""

    total = 0

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        result = operation(*arguments, **options)
        formula = flop_registry.get(getattr(operation, "overloadpacket", None))
        if formula:
            self.total += formula(*arguments, **options, out_val=result)
        return result


def count_flops_per_sample(gradients: GradientComputer, samples: Samples, fraction: float) -> float:
    """At that `fraction` of the schedule, from an eager pass over a few samples. Every process must call it."""
    rows = slice(0, _COUNTED_SAMPLES)
    batch = map_rows(gradients.build_batch(samples, Progress(0, 1, fraction)), itemgetter(rows))
    with torch.compiler.set_stance("force_eager"), gradients.keep_buffers():
        views = samples.build_views(rows, fraction)
        micro_batch = gradients.micro_batch
        gradients.micro_batch = None  # a second pass is not the model's work
        with _FlopCounter() as counter:
            gradients.compute(lambda _: views, batch)
        gradients.micro_batch = micro_batch
    gradients.method.zero_grad()
    return counter.total / len(batch.indices)


def measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The FLOP/s of a large product of random matrices."""
    synchronize: Callable[[], None] = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    size = 8192 if device.type == "cuda" else 1024
    generator = torch.Generator(device).manual_seed(0)
    left, right = torch.randn(2, size, size, device=device, dtype=dtype, generator=generator)
    durations = []
    for _ in range(6):
        synchronize()
        started_at = time.perf_counter()
        for _ in range(3):
            left @ right
        synchronize()
        durations.append((time.perf_counter() - started_at) / 3)
    return 2 * size**3 / min(durations)
