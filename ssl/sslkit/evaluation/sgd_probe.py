"""The papers' linear probe: SGD on random crops and flips, with a head for each learning rate on one backbone pass."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt, field_validator
from torch import Tensor, nn

from sslkit.data.cache import get_cache_directory
from sslkit.data.images.statistics import compute_dataset_statistics
from sslkit.data.images.training_images import ConvertedImages, TrainingImages
from sslkit.data.sampler import SampleOrder, clamp_batch_size
from sslkit.data.sources import Source, Subset
from sslkit.data.workers import choose_worker_count
from sslkit.distributed.context import DistributedContext
from sslkit.encoders.readout import Readout
from sslkit.errors import InputError
from sslkit.evaluation.feature_cache import Candidate, compute_cache_key
from sslkit.evaluation.metrics import compute_metric
from sslkit.evaluation.probes.feature_dataset import FeatureDataset, FeatureScaler, LinearModel
from sslkit.evaluation.probes.fitting import FittedProbe, ProbePart
from sslkit.evaluation.splits import assign_folds, build_permutation, list_folds
from sslkit.methods import Batch, Outputs, Task, View, Views
from sslkit.methods.losses import precise, project
from sslkit.settings import Settings
from sslkit.training.hardware import choose_precision
from sslkit.training.head_training import train_head
from sslkit.training.optimizers import OptimizerSettings
from sslkit.training.trainer import RunLength
from sslkit.views.batch_loader import ImageBatchLoader
from sslkit.views.crop_loaders import ViewGroup, WorkerCropLoader

_MAX_HELD_OUT = 10_000
_LEARNING_RATES = (1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 1e-2, 2e-2, 5e-2, 0.1, 0.2, 0.5, 1.0)


class SGDSettings(Settings):
    epochs: PositiveInt = 10
    batch_size: int = Field(256, ge=2)  # over all processes
    rates: tuple[PositiveFloat, ...] = Field(_LEARNING_RATES, min_length=1)  # at a batch of 256
    view: View = View()
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    micro_batch: PositiveInt | None = None
    checkpoints: Path | None = None  # by default, in the cache

    @field_validator("view")
    @classmethod
    def _check_single_view(cls, view: View) -> View:
        if (view.count, view.size) != (1, 1):
            raise ValueError("the probe takes one view at the encoder's size, so count and size must be 1")
        return view


class LinearHeads(Task):
    """The backbone is a plain function here, so that it is neither trained nor saved."""

    couples_samples = False

    def __init__(self, read: Callable[[Tensor], Tensor], scaling: FeatureScaler, labels: Tensor, rates: Tensor) -> None:
        super().__init__()
        self.read = read
        self.scaling = scaling
        self.labels = labels
        self.rates = rates
        shape = len(rates), int(labels.max()) + 1
        self.weight = nn.Parameter(torch.zeros(*shape, len(scaling.mean)))
        self.bias = nn.Parameter(torch.zeros(shape))

    def encode(self, views: Views) -> Outputs:
        inputs = views["global"].inputs.contiguous(memory_format=torch.channels_last)
        with torch.no_grad():
            return {"features": self.scaling(precise(self.read(inputs)))}

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        """Under SGD, to scale a head's loss is to scale its learning rate."""
        logits = project(outputs["features"], self.weight.flatten(0, 1)).unflatten(1, self.bias.shape) + self.bias
        labels = self.labels[batch.indices, None].expand(-1, len(self.rates))
        return (F.cross_entropy(logits.mT, labels, reduction="none").mean(0) * self.rates).sum()

    def to_fitted_probes(self) -> list[FittedProbe]:
        columns = torch.arange(self.bias.shape[1], device=self.bias.device)
        shift, scale = self.bias.new_tensor([0, 1])
        models = [
            LinearModel(self.scaling, weight.T, bias, "softmax")
            for weight, bias in zip(self.weight, self.bias, strict=True)
        ]
        return [FittedProbe([ProbePart(model, columns, shift, scale, 0)], len(columns), True) for model in models]


class SGDResult(NamedTuple):
    fit: FittedProbe
    lr: float
    held_out: FeatureDataset  # the training rows that chose `lr`, and that `fit` was not trained on


def fit_sgd_probe(
    candidate: Candidate,
    readout: Readout,
    images: Source,
    stamp: str | None,
    split: tuple[FeatureDataset, FeatureDataset] | None,
    settings: SGDSettings,
    context: DistributedContext,
) -> SGDResult | None:
    """Only the first process has `split`, and gets the result.

    Row n of the training features is that of `images[n]`. Held-out training images choose the rate, uncropped.
    """
    fitted, held_out = context.run_on_main(lambda: _select_held_out(split[0]) if split else None) or (None, None)

    def get_shared_state() -> tuple[Tensor, Tensor, FeatureScaler]:
        assert fitted is not None
        return fitted.rows, fitted.targets.values, FeatureScaler.fit(fitted).to("cpu")

    rows, labels, scaling = context.run_and_broadcast(get_shared_state)
    batch_size = clamp_batch_size(settings.batch_size, len(rows))
    if batch_size % context.size:
        raise InputError(f"An sgd.batch_size of {batch_size} does not divide among {context.size} processes.")
    device = context.device
    preprocessing = candidate.spec.preprocessing
    encoder = candidate.build().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    heads = LinearHeads(
        partial(readout.read, encoder),
        scaling.to(device),
        labels.to(device),
        torch.tensor(settings.rates, device=device),
    )

    is_8_bit = context.run_and_broadcast(lambda: compute_dataset_statistics(images, maximum=16).is_8_bit)
    source = (TrainingImages if is_8_bit else ConvertedImages)(Subset(images, rows.numpy()), preprocessing)
    order = SampleOrder(len(rows), batch_size, 0)
    workers = choose_worker_count(device.type == "cpu") if len(rows) > 4 * batch_size else 0
    crop_loader = WorkerCropLoader(
        source, [ViewGroup("global", settings.view, preprocessing.size)], order, device, workers
    )
    recipe = settings.model_dump_json(exclude={"micro_batch", "checkpoints"})
    key = compute_cache_key(candidate.key, readout.model_dump_json(), stamp, recipe, rows.tolist(), labels.tolist())
    train_head(
        heads,
        ImageBatchLoader(crop_loader, *torch.tensor([preprocessing.mean, preprocessing.std], device=device)),
        RunLength(batch_size, order.steps_per_epoch, settings.epochs * order.steps_per_epoch, None),
        OptimizerSettings(name="sgd", lr=1, lr_scaling="linear", warmup=0, weight_decay=0),
        choose_precision(device) if settings.precision == "auto" else settings.precision,
        context,
        title="SGD probe",
        micro_batch=settings.micro_batch,
        directory=(settings.checkpoints or get_cache_directory() / "probes").expanduser() / key if key else None,
    )
    if not (split and held_out):
        return None
    scores = [compute_metric("top1", fit.evaluate(held_out)) or 0 for fit in heads.to_fitted_probes()]
    best = scores.index(max(scores))
    return SGDResult(heads.to_fitted_probes()[best], settings.rates[best], held_out)


def _select_held_out(train: FeatureDataset) -> tuple[FeatureDataset, FeatureDataset]:
    """A fifth of the groups, or else of the images, up to a limit."""
    folds = assign_folds(train.targets, train.groups)
    if not list_folds(folds):
        raise InputError("The SGD probe chooses its learning rate on held-out labels, and these are too few.")
    held = folds == list_folds(folds)[0]
    if train.groups is None:
        held &= build_permutation(len(train), seed=1) < len(train) * _MAX_HELD_OUT // int(held.sum())
    return train[~held], train[held]
