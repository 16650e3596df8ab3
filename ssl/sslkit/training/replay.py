"""Records a static training step as a CUDA graph, and replays it with one launch instead of thousands."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from sslkit.methods import Batch, ViewBatch, Views
from sslkit.randomness import Keys

Reports = dict[str, Tensor]
Step = Callable[[Views, Batch], Reports]
# Eager steps before a recording: they compile, choose kernels and create the optimizer's state.
WARMUP_STEPS = 2


class Recorder(Protocol):
    def warm_up(self, step: Callable[[], Reports]) -> Reports:
        """Run `step` eagerly."""

    def record(self, step: Callable[[], Reports]) -> tuple[Reports, Callable[[], None]]:
        """Run `step` once. Returns its outputs and a function that runs it again on the same memory."""


class CudaGraphRecorder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # the default stream cannot be captured

    def warm_up(self, step: Callable[[], Reports]) -> Reports:
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            reports = step()
        current.wait_stream(self._stream)
        return reports

    def record(self, step: Callable[[], Reports]) -> tuple[Reports, Callable[[], None]]:
        torch.cuda.empty_cache()  # the warm-up's blocks belong to its stream, so nothing else could reuse them
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            reports = step()
        graph.replay()
        return reports, graph.replay


class ReplayedStep:
    """Behaves like `step`. It records again whenever a shape or a boolean in `batch.schedule` changes."""

    def __init__(self, step: Step, recorder: Recorder) -> None:
        self._step = step
        self._recorder = recorder
        self._signature: Any = None
        self._eager_step_count = 0
        self._inputs: list[Tensor] = []
        self._recording: tuple[Reports, Callable[[], None]] | None = None

    @property
    def is_recorded(self) -> bool:
        return self._recording is not None

    def __call__(self, views: Views, batch: Batch) -> Reports:
        leaves, structure = tree_flatten(_get_inputs(views, batch))
        signature = structure, [(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        if signature != self._signature:
            self._signature = signature
            self._eager_step_count = 0
            self._inputs = []
            self._recording = None
        if self._recording:
            torch._foreach_copy_(self._inputs, [leaf for leaf in leaves if isinstance(leaf, Tensor)])
            reports, replay = self._recording
            replay()
            return dict(reports)

        self._eager_step_count += 1
        if self._eager_step_count <= WARMUP_STEPS:
            return self._recorder.warm_up(lambda: self._step(views, batch))
        leaves = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        inputs = _rebuild_inputs(tree_unflatten(leaves, structure), batch)
        self._inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self._recording = self._recorder.record(lambda: self._step(*inputs))
        return dict(self._recording[0])


def _get_inputs(views: Views, batch: Batch) -> dict[str, Any]:
    groups = {name: (group.inputs, group.count, group.keys.values) for name, group in views.items()}
    return {"views": groups} | {name: getattr(batch, name) for name in ("indices", "geometry", "targets", "schedule")}


def _rebuild_inputs(inputs: dict[str, Any], batch: Batch) -> tuple[Views, Batch]:
    views = {name: ViewBatch(images, count, Keys(keys)) for name, (images, count, keys) in inputs.pop("views").items()}
    return views, replace(batch, **inputs)
