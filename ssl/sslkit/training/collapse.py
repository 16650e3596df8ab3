"""Detects the collapse of an encoder from its features and its use of prototypes."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from sslkit.encoders.backbone import BaseBackbone
from sslkit.errors import TrainingError
from sslkit.training.run_directory import MetricsRecord

# A metric has collapsed when it is under its floor and has lost this factor from the run's best.
_THRESHOLDS = {"feature_spread": (1e-3, 100), "feature_rank": (1.5, 4)}


_MIN_PROTOTYPES = 1.02


_PROTOTYPE_GRACE_STEPS = 200


def compute_feature_health(features: Tensor) -> MetricsRecord:
    """Spread: the RMS distance of the unit features from their mean. Rank: the perplexity of their singular values."""
    directions = F.normalize(features.double(), dim=1)
    centred = directions - directions.mean(0)
    strengths = torch.linalg.svdvals(centred)
    return {
        "feature_spread": float(centred.square().sum(1).mean().sqrt()),
        "feature_rank": float(torch.special.entr(strengths / strengths.sum().clamp_min(1e-300)).sum().exp()),
    }


class CollapseDetector:
    def __init__(self, history: list[MetricsRecord], backbone: BaseBackbone, warmup: float) -> None:
        self.warmup = warmup
        # Until BatchNorm's running statistics have caught up, a healthy backbone can give constant features.
        momenta = [layer.momentum or 1 for layer in backbone.modules() if isinstance(layer, _BatchNorm)]
        self.settled_at = 10 / min(momenta) if momenta else 0
        self.best = {name: max((row.get(name, 0) for row in history), default=0) for name in _THRESHOLDS}

    def check(self, record: MetricsRecord, step: int, fraction: float) -> None:
        symptoms = []
        for name, (floor, factor) in _THRESHOLDS.items():
            self.best[name] = max(self.best[name], record[name])
            if step >= self.settled_at and record[name] < min(floor, self.best[name] / factor):
                symptoms.append(f"{name} fell from {self.best[name]:.3g} to {record[name]:.3g}")
        # An untrained head also assigns all samples alike.
        is_past_warmup = step >= _PROTOTYPE_GRACE_STEPS and fraction >= self.warmup
        if is_past_warmup and record.get("prototypes_used", _MIN_PROTOTYPES) < _MIN_PROTOTYPES:
            symptoms.append(f"all images get the same prototypes (prototypes_used is {record['prototypes_used']:.3f})")
        if symptoms:
            raise TrainingError(
                f"The encoder has collapsed by step {step}: {'; '.join(symptoms)}. That step was not saved. "
                f"Start a new run with a lower optimizer.lr or a longer optimizer.warmup, or continue with "
                f"runtime.stop_on_collapse=false."
            )
