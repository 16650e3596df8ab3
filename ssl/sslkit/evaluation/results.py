"""Several encoders' predictions of the same images, and the scores and differences that follow from them."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from sslkit.errors import InputError
from sslkit.evaluation.intervals import Estimate, estimate_difference, estimate_metric
from sslkit.evaluation.metrics import PRIMARY_METRICS, Predictions
from sslkit.evaluation.scores import Json, summarise_predictions
from sslkit.prediction.head import Head


@dataclass
class EncoderResult:
    """One encoder's results."""

    predictions: dict[str, Predictions] = field(default_factory=dict)  # by probe
    choices: dict[str, Json] = field(default_factory=dict)  # each probe's selected hyperparameters
    label_curve: list[Json] = field(default_factory=list)
    head: Head | None = None  # of the first probe, on all training labels, if it is to be saved


@dataclass(frozen=True)
class EvaluationResult:
    entries: list[EncoderResult]
    groups: Tensor | None  # of the predicted samples. An index past the names is a sample without a group
    group_names: list[str]
    metadata: dict[str, Any]  # about the data
    references: dict[str, int] = field(default_factory=dict)  # the entries of fixed features, by name

    @cached_property
    def _estimates(self) -> list[dict[str, Estimate]]:
        def estimate_primary(predictions: Predictions) -> Estimate:
            estimate = estimate_metric(PRIMARY_METRICS[predictions.truth.task], predictions, self.groups)
            if not estimate:
                raise InputError("The tested labels are too few or too alike to give a score. Add more of each kind.")
            return estimate

        return [
            {probe: estimate_primary(prediction) for probe, prediction in entry.predictions.items()}
            for entry in self.entries
        ]

    def summarise_scores(self, index: int) -> Json:
        entry = self.entries[index]
        return {
            probe: summarise_predictions(prediction, self._estimates[index][probe], self.groups, self.group_names)
            | entry.choices[probe]
            for probe, prediction in entry.predictions.items()
        } | {"label_curve": entry.label_curve}

    def estimate_differences(self, index: int, other_index: int) -> Json:
        """By probe, the first one's main score minus the other's, and the number of independent test units."""
        differences = {
            probe: estimate_difference(estimate, self._estimates[other_index][probe])
            for probe, estimate in self._estimates[index].items()
        }
        units = self.metadata["test_groups"] or self.metadata["test_images"]
        return {
            probe: {"difference": difference.value, "interval": difference.interval, "units": units}
            for probe, difference in differences.items()
        }
