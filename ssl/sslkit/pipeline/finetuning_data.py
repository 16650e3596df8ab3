"""What `finetune` is asked for, and the split data that results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from sslkit.config.evaluation import EvaluationConfig
from sslkit.config.schema import ConfigTree
from sslkit.data.sources import Data, Source
from sslkit.distributed.context import DistributedContext
from sslkit.evaluation.data_split import EvaluationSplits
from sslkit.evaluation.metrics import Predictions
from sslkit.evaluation.results import EncoderResult
from sslkit.prediction.calibration import Calibration
from sslkit.prediction.head import Head
from sslkit.report.gallery import Grid
from sslkit.training.callbacks import TargetTable


class Labels(NamedTuple):
    values: TargetTable  # a row for each sample
    hashes: list[int]  # of the samples, on which the encoder can then never be tested


@dataclass(frozen=True)
class FinetuningRequest:
    user_config: ConfigTree
    data: list[Data]  # for training, and any for testing
    evaluation_config: EvaluationConfig
    all_labels: bool  # whether none is held out
    initial_encoder: Any
    saved_config: ConfigTree | None  # of a run that has begun

    @property
    def selected_on(self) -> frozenset[int]:
        return self.initial_encoder.selected_on if self.initial_encoder else frozenset()


@dataclass(frozen=True)
class HeldOutData:
    splits: EvaluationSplits
    # Given the trained encoder and its head. Every process calls it, and the first gets the result.
    score: Callable[[Any, Head, DistributedContext], tuple[Predictions, Calibration | None] | None]
    draw: Callable[[Any, Head, torch.device], list[Grid]] = lambda encoder, head, device: []
    score_baselines: Callable[[], dict[str, EncoderResult]] = dict


@dataclass(frozen=True)
class FinetuningData:
    user_config: ConfigTree  # with the head's settings, which come from the labels
    train: Source
    labels: Labels
    initial_encoder: Any
    held_out: HeldOutData | None
