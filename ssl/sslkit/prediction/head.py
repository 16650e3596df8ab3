"""All of a predictor but its encoder."""

from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import torch
from torch import Tensor

from sslkit.data.labels.targets import Task, respect_bounds
from sslkit.encoders.readout import Readout
from sslkit.evaluation.probes.feature_dataset import FeatureDataset
from sslkit.evaluation.probes.fitting import FittedProbe, Probe, fit_probe
from sslkit.evaluation.splits import assign_folds, build_permutation, list_folds
from sslkit.prediction.calibration import Calibration, to_values
from sslkit.prediction.models import Ensemble, LayerStack, convert_probe
from sslkit.prediction.novelty import NoveltyDetector

_MIN_CALIBRATION_ROWS = 5_000  # further folds are not fitted
_MAX_CALIBRATION_ROWS = 20_000
_MAX_NOVELTY_ROWS = 10_000


@dataclass(frozen=True)
class Head:
    task: Task
    names: list[str]  # of the classes, labels or quantities
    model: Any  # a `FeatureModel`, or for segmentation a `MaskDecoder`
    features: str = "pooled"
    blocks: int = 1
    calibration: Calibration | None = None
    novelty: NoveltyDetector | None = None
    is_log: bool = False  # whether `model` gives log10 of the quantities
    raster_channels: int | None = None  # if it was fitted on other images than its 8-bit encoder was made for

    @property
    def readout(self) -> Readout:
        return Readout.model_validate({"features": self.features, "blocks": self.blocks})

    def compute_logits(self, features: Tensor) -> Tensor:
        logits = self.model.compute_logits(features)
        return self.calibration.apply(logits) if self.calibration else logits

    def predict(self, features: Tensor) -> Tensor:
        """(N, targets) probabilities, or quantities on the scale that they were fitted on."""
        return to_values(self.task, self.compute_logits(features))

    def compute_spread(self, features: Tensor) -> Tensor | None:
        """(N, targets): the standard deviation of an ensemble's predictions."""
        if not isinstance(self.model, Ensemble):
            return None
        return torch.stack([to_values(self.task, logits) for logits in self.model.compute_member_logits(features)]).std(
            0
        )

    def to_layers(self) -> LayerStack | None:
        """From the encoder's own output to the calibrated logits. None if the head is of another kind."""
        if not isinstance(self.model, LayerStack) or self.readout != Readout() or self.is_log:
            return None
        calibration = self.calibration
        layers = self.model
        if calibration:
            like = layers.weights[0]
            layers = layers.scale_outputs(calibration.slope.to(like), calibration.offset.to(like))
        return layers.to_float32()


def fit_head(probe: Probe, dataset: FeatureDataset, readout: Readout) -> Head:
    """Fit `probe` on all of `dataset`, and calibrate it on out-of-fold predictions at the same strength."""
    fit = fit_probe(probe, dataset)
    probe = replace(probe, strengths=(median(fit.strengths),))
    folds = assign_folds(dataset.targets, dataset.groups)
    held_out = list[tuple[FittedProbe, FeatureDataset]]()
    for fold in list_folds(folds):
        if sum(len(rows) for _, rows in held_out) < _MIN_CALIBRATION_ROWS:
            held_out.append((fit_probe(probe, dataset[folds != fold]), dataset[folds == fold]))
    return build_head(fit, dataset, held_out, readout)


def build_head(
    fit: FittedProbe, dataset: FeatureDataset, held_out: list[tuple[FittedProbe, FeatureDataset]], readout: Readout
) -> Head:
    """`held_out` pairs fits with rows that they were not trained on."""
    task = dataset.targets.task
    logits: list[Tensor] = []
    truth = []
    for fold_fit, rows in held_out:
        sample = rows[build_permutation(len(rows))[:_MAX_CALIBRATION_ROWS]]
        predicted = torch.cat(list(map(convert_probe(fold_fit, task).compute_logits, sample.iterate_chunks()))).cpu()
        logits.append(respect_bounds(predicted, sample.targets.values, sample.targets.censoring))
        truth.append(sample.targets.values)
    calibration = Calibration.fit(task, torch.cat(logits), torch.cat(truth)) if held_out else None
    model = convert_probe(fit, task)
    reference = dataset[build_permutation(len(dataset))[:_MAX_NOVELTY_ROWS]]
    novelty = NoveltyDetector.fit(torch.cat(list(reference.iterate_chunks())), dataset.count_blocks)
    return Head(
        task,
        dataset.targets.names,
        model,
        readout.features,
        readout.blocks,
        calibration,
        novelty,
        dataset.targets.is_log,
    )
