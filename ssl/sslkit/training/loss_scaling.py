"""Dynamic loss scaling, without which fp16 gradients underflow (Micikevicius et al., 2018)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sslkit.training.optimizers import ScheduledOptimizer

_GROWTH_INTERVAL = 1000  # steps without an overflow


@dataclass
class LossScaler:
    """torch's GradScaler cannot skip the weight decay and Muon of `ScheduledOptimizer`."""

    scale: float = 2.0**14
    steps_since_change: int = 0

    def update(self, optimizer: ScheduledOptimizer) -> Tensor:
        """Update from the scaled gradients, or skip the step on overflow. Returns their norm, or 0 for a skip."""
        torch._foreach_div_(optimizer.get_gradients(), self.scale)
        norm = optimizer.compute_gradient_norms().norm()
        if norm.isfinite():  # waits for the device
            self.steps_since_change += 1
            if self.steps_since_change == _GROWTH_INTERVAL:
                self.scale *= 2
                self.steps_since_change = 0
            return optimizer.update()
        optimizer.clear_gradients()
        self.scale /= 2
        self.steps_since_change = 0
        return norm if self.scale < 1 else torch.zeros_like(norm)  # below 1, the scale is not the cause
