"""Gives a run its teacher's features as targets."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

import torch
from torch import Tensor

from sslkit.config.schema import Recipe
from sslkit.distributed.context import DistributedContext
from sslkit.encoders.encoder import Encoder
from sslkit.errors import Stopped
from sslkit.training.callbacks import SampleTargets
from sslkit.training.teacher_cache import TeacherInference, TeacherTargets
from sslkit.training.trainer import BatchLoader, Trainer

_MAX_CHARGED_FRACTION = 0.5  # of a --duration, so that a slow disk cannot leave the student without steps


class TeacherFeatureTargets(SampleTargets):
    """The teacher runs only for the features that the run directory lacks. Its time counts as training."""

    def __init__(
        self, cache: TeacherTargets, recipe: Recipe, load_teacher: Callable[[DistributedContext], Encoder]
    ) -> None:
        super().__init__()
        self._cache = cache
        self._recipe = recipe
        self._load_teacher = load_teacher

    def __call__(self, indices: Tensor) -> dict[str, Tensor]:
        return self._read(indices)

    @contextmanager
    def activate(self, trainer: Trainer, loader: BatchLoader) -> Iterator[None]:
        recipe = self._recipe
        context = trainer.context
        started_at = perf_counter()
        missing = context.run_and_broadcast(self._cache.find_missing_shards)
        if missing:
            assert recipe.lesson is not None
            teacher = self._load_teacher(context)
            teacher_inference = TeacherInference(teacher, recipe.lesson, recipe.precision, context.device)
            context.run_and_all_gather(
                lambda: self._cache.write(missing, teacher_inference, context, trainer.should_stop)
            )
            teacher.to("cpu", torch.float32)
            if context.any(trainer.should_stop())[0]:
                raise Stopped("Stopped, with the teacher's work so far saved. Run the same command again to resume.")
        context.run_and_all_gather(self._open_cache)
        if not trainer.step:
            seconds = context.run_and_broadcast(lambda: perf_counter() - started_at)
            trainer.timer.seconds += min(seconds, _MAX_CHARGED_FRACTION * (recipe.duration or math.inf))
        yield

    def _open_cache(self) -> None:
        self._read = self._cache.open()
