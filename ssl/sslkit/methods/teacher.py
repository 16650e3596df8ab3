"""A teacher whose weights are a moving average of its student's."""

import math
from copy import deepcopy
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from sslkit.encoders.backbone import BaseBackbone
from sslkit.methods.contract import Progress
from sslkit.settings import Fraction, Settings


class TeacherSettings(Settings):
    teacher_momentum: Fraction = 0.996  # rises to 1 along a cosine
    teacher_horizon: Fraction = 1.0  # lowers that momentum until the teacher averages at most this fraction of the run

    def compute_momentum(self, progress: Progress) -> float:
        horizon = max(1, self.teacher_horizon * progress.total_steps)
        initial = min(self.teacher_momentum, 1 - 1 / horizon)
        return 1 - (1 - initial) * (1 + math.cos(math.pi * progress.fraction)) / 2


class Teacher(nn.ModuleDict):
    """Frozen copies of the student's modules, without dropout, and with their own BatchNorm statistics."""

    def __init__(self, **student: nn.Module) -> None:
        super().__init__(deepcopy(student))
        self._student = student  # a plain dict, so that the student is not registered a second time
        self.requires_grad_(False).train()

    def train(self, mode: bool = True) -> Self:
        super().train(False)
        # Reversed, so that a backbone's frozen_batchnorm takes precedence.
        for module in reversed(list(self.modules())):
            if isinstance(module, _BatchNorm):
                module.training = mode
            elif isinstance(module, BaseBackbone):
                module.train_batchnorm(mode)
        return self

    @torch.no_grad()
    def follow(self, momentum: float) -> None:
        student: list[Tensor] = [parameter for part in self._student.values() for parameter in part.parameters()]
        torch._foreach_lerp_(list(self.parameters()), student, 1 - momentum)
