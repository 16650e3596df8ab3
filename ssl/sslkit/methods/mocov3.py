"""MoCo v3 (Chen et al., 2021): BYOL's networks, with the other samples' teacher embeddings as negatives."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor

from sslkit.methods.byol import BYOL, BYOLSettings
from sslkit.methods.losses import project
from sslkit.settings import Fraction


class MoCoV3Settings(BYOLSettings):
    temperature: PositiveFloat = 0.2
    teacher_momentum: Fraction = 0.99
    last_batch_norm: bool = True


class MoCoV3(BYOL):
    settings_type = MoCoV3Settings
    settings: MoCoV3Settings
    views: ClassVar = BYOL.views
    is_static = True

    def compute_pair_loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        temperature = self.settings.temperature
        logits = project(predictions, targets) / temperature  # (N, views, N)
        own_samples = torch.arange(len(logits), device=logits.device).repeat_interleave(logits.shape[1])
        return 2 * temperature * F.cross_entropy(logits.flatten(0, 1), own_samples)
