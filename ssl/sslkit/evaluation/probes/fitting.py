"""Fits a probe, with its regularization strength chosen on held-out folds of the training labels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sslkit.data.labels.targets import Targets, Task, respect_bounds
from sslkit.evaluation.metrics import PRIMARY_METRICS, Predictions, compute_metric
from sslkit.evaluation.probes.feature_dataset import FeatureDataset, ScoreFunction, Solver
from sslkit.evaluation.probes.forest import ExtraTrees, RandomForest
from sslkit.evaluation.probes.kernel_ridge import CHOLESKY_ROWS, KernelRidge
from sslkit.evaluation.probes.knn import NearestNeighbours
from sslkit.evaluation.probes.least_squares import ElasticNet, Lasso, Ridge
from sslkit.evaluation.probes.linear import SVM, Logistic
from sslkit.evaluation.splits import assign_folds, compute_strata, list_folds, order_by_stratum

_SOFTPLUS_BETA = 50
_MAX_IMPUTATIONS = 50
_IMPUTATION_TOLERANCE = 5e-3  # in standard deviations of the target
_MIN_HELD_OUT_ROWS = 1000
_MAX_HELD_OUT_ROWS = 20_000
_EARLY_STOP_ERROR_RATIO = 1.02  # times the lowest squared error so far


def _build_descending_grid(highest: float, lowest: float, per_decade: int = 1) -> tuple[float, ...]:
    return tuple(
        10 ** (power / per_decade) for power in range(round(highest * per_decade), round(lowest * per_decade) - 1, -1)
    )


@dataclass(frozen=True)
class Probe:
    solver: type[Solver]
    strengths: tuple[float, ...]  # strongest first
    has_probabilities: bool = False
    # Rows. The strength found on a part is scaled to the whole, as a prior's would be. That misleads a logistic
    # regression, because a part may be separable where the whole is not.
    max_tuning_rows: int | None = None


PROBES = {
    "linear": Probe(Logistic, _build_descending_grid(0, -6), has_probabilities=True),
    "knn": Probe(NearestNeighbours, (0,), has_probabilities=True),
    "ridge": Probe(Ridge, _build_descending_grid(2, -5, 2)),
    "lasso": Probe(Lasso, _build_descending_grid(-0.5, -4, 2)),
    "elastic-net": Probe(ElasticNet, _build_descending_grid(-0.5, -4, 2)),
    "svm": Probe(SVM, _build_descending_grid(1, -5)),
    "forest": Probe(RandomForest, (0,), has_probabilities=True),
    "extra-trees": Probe(ExtraTrees, (0,), has_probabilities=True),
    "kernel-ridge": Probe(KernelRidge, _build_descending_grid(-1, -6), max_tuning_rows=CHOLESKY_ROWS),
}


@dataclass(frozen=True)
class MeanModel:
    members: list[ScoreFunction]

    def __call__(self, features: Tensor) -> Tensor:
        return torch.stack([member(features).double() for member in self.members]).mean(0)


@dataclass(frozen=True)
class ColumnSubsetModel:
    model: ScoreFunction
    columns: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return self.model(features.index_select(1, self.columns))


@dataclass(frozen=True)
class ProbabilityModel:
    """Limits scores to between 0 and 1, smoothly, so that they keep their order."""

    model: ScoreFunction
    is_exclusive: bool  # whether a row's probabilities sum to 1

    def __call__(self, features: Tensor) -> Tensor:
        scores = self.model(features)
        bounded = F.softplus(scores, _SOFTPLUS_BETA) - F.softplus(scores - 1, _SOFTPLUS_BETA)
        return F.normalize(bounded, p=1) if self.is_exclusive else bounded.clamp(0, 1)


class Blend:
    """The mean of two models that make different errors. Beside other features, fingerprints go only to the second."""

    def __init__(self, dataset: FeatureDataset) -> None:
        self.dataset = dataset

    def fit(self, strength: float = 0, start: ScoreFunction | None = None, roughly: bool = False) -> ScoreFunction:
        dataset = self.dataset
        task = dataset.targets.task
        if task == "regression":  # ridge extrapolates, and kernel ridge does not
            linear = _fit_without_counts(partial(_fit_tuned, PROBES["ridge"]), dataset)
            return MeanModel([linear, _fit_tuned(PROBES["kernel-ridge"], dataset)])
        # On 0/1 labels, this strength scored as well as a tuned one.
        kernel = _fit_without_counts(lambda dense: KernelRidge(dense).fit(1 / len(dense)), dataset)
        return ProbabilityModel(MeanModel([kernel, ExtraTrees(dataset).fit()]), task == "classification")


def _fit_tuned(probe: Probe, dataset: FeatureDataset) -> ScoreFunction:
    return _fit_with_bounds(probe, dataset, *choose_strength(probe, dataset))


def _fit_without_counts(fit: Callable[[FeatureDataset], ScoreFunction], dataset: FeatureDataset) -> ScoreFunction:
    """On all features if there are only counts."""
    is_dense = torch.ones(dataset.matrix.shape[1], dtype=torch.bool, device=dataset.matrix.device)
    for start, stop in dataset.count_blocks:
        is_dense[start:stop] = False
    if is_dense.all() or not is_dense.any():
        return fit(dataset)
    dense = replace(dataset, matrix=dataset.matrix[:, is_dense], count_blocks=())
    return ColumnSubsetModel(fit(dense), is_dense.nonzero()[:, 0])


def get_probe(name: str, task: Task) -> Probe:
    if name == "auto":  # what measured best on molecules
        return Probe(Blend, (0,), has_probabilities=task != "regression")
    return PROBES["ridge" if (name, task) == ("linear", "regression") else name]


@dataclass(frozen=True)
class ProbePart:
    """The model of the target `columns` that are known in the same rows."""

    model: ScoreFunction
    columns: Tensor
    shift: Tensor
    scale: Tensor
    strength: float


@dataclass(frozen=True)
class FittedProbe:
    parts: list[ProbePart]
    target_count: int
    has_probabilities: bool
    absent_score: float = 0.0  # of a class without a training sample

    @property
    def strengths(self) -> list[float]:
        return [part.strength for part in self.parts]

    def predict(self, features: Tensor) -> Tensor:
        outputs = features.new_full((len(features), self.target_count), self.absent_score, dtype=torch.float64)
        for part in self.parts:
            outputs[:, part.columns] = part.model(features).double() * part.scale + part.shift
        return outputs

    def evaluate(self, dataset: FeatureDataset) -> Predictions:
        return Predictions.from_scores(
            dataset.targets, map(self.predict, dataset.iterate_chunks()), self.has_probabilities
        )


def fit_probe(probe: Probe, dataset: FeatureDataset, *, tuned: bool = True) -> FittedProbe:
    """Fit `probe`. Its solver sees no missing values, no absent classes and only standardised quantities.

    Unless `tuned`, the strength is 1 / rows.
    """
    targets = dataset.targets
    parts = []
    for rows, columns in _group_by_known_targets(targets):
        values = targets.values[rows]
        names = [targets.names[column] for column in columns]
        shift = torch.zeros(1)
        scale = torch.ones(1)
        if targets.task == "classification":
            values = torch.searchsorted(columns, values)
        elif (values := values[:, columns]).numel() and targets.task == "regression":
            shift = values.mean(0)
            scale = values.std(0, correction=0).clamp_min(1e-300)
            values = (values - shift) / scale
        if len(values):
            censoring = None if targets.censoring is None else targets.censoring[rows][:, columns]
            part = replace(dataset[rows], targets=Targets(targets.task, names, values, censoring))
            strength, start = choose_strength(probe, part) if tuned else (1 / len(part), None)
            columns, shift, scale = (tensor.to(dataset.matrix.device) for tensor in (columns, shift, scale))
            parts.append(ProbePart(_fit_with_bounds(probe, part, strength, start), columns, shift, scale, strength))
    is_ranking = targets.task == "classification" and not probe.has_probabilities
    return FittedProbe(parts, len(targets.names), probe.has_probabilities, -torch.inf if is_ranking else 0.0)


def _fit_with_bounds(
    probe: Probe, dataset: FeatureDataset, strength: float, start: ScoreFunction | None
) -> ScoreFunction:
    """A censored value is replaced by its prediction where that respects the bound, until the fit settles.

    That minimises a squared error which counts only the wrong side. Trees and neighbours take the bound as it is.
    """
    model = probe.solver(dataset).fit(strength, start)
    targets = dataset.targets
    imputed = targets.values
    for _ in range(_MAX_IMPUTATIONS if targets.censoring is not None and any(probe.strengths) else 0):
        predicted = torch.cat([model(block).cpu() for block in dataset.iterate_chunks()]).double()
        previous = imputed
        imputed = targets.values + predicted - respect_bounds(predicted, targets.values, targets.censoring)
        if (imputed - previous).abs().max() < _IMPUTATION_TOLERANCE:
            break
        model = probe.solver(replace(dataset, targets=replace(targets, values=imputed))).fit(strength, model)
    return model


def _group_by_known_targets(targets: Targets) -> list[tuple[Tensor, Tensor]]:
    """Masks of rows, each with the columns that are known in just those rows."""
    if targets.task == "classification":
        return [(torch.ones(len(targets), dtype=torch.bool), targets.values.unique())]
    known = ~targets.values.isnan().T
    alike = dict[bytes, list[int]]()
    for column, rows in enumerate(known):
        alike.setdefault(rows.numpy().tobytes(), []).append(column)
    return [(known[columns[0]], torch.tensor(columns)) for columns in alike.values()]


class _StrengthTrial(NamedTuple):
    score: float
    error: float
    strength: float
    fit: ScoreFunction | None


def choose_strength(probe: Probe, dataset: FeatureDataset) -> tuple[float, ScoreFunction | None]:
    """Return the strength and its fit: the least squared error, among those within noise of the best score.

    Accuracy alone would jump between near ties. Only small sets use every fold.
    """
    if len(probe.strengths) == 1:
        return probe.strengths[0], None
    row_count = len(dataset)
    if probe.max_tuning_rows and row_count > probe.max_tuning_rows:
        dataset = dataset[_sample_stratified(dataset.targets, probe.max_tuning_rows)]
    folds = assign_folds(dataset.targets, dataset.groups)
    splits = list[tuple[Solver, FeatureDataset]]()
    if not list_folds(folds):
        folds = assign_folds(dataset.targets)
    for fold in list_folds(folds):
        if sum(len(held) for _, held in splits) < _MIN_HELD_OUT_ROWS:
            splits.append((probe.solver(dataset[folds != fold]), dataset[folds == fold]))
    if not splits:
        return probe.strengths[len(probe.strengths) // 3], None

    fits: list[ScoreFunction | None] = [None] * len(splits)
    held_out = sum(len(held) for _, held in splits)
    trials = list[_StrengthTrial]()
    noise = 0.25 / held_out**0.5
    stop_after = 1 if held_out >= _MAX_HELD_OUT_ROWS else 2
    for strength in probe.strengths:
        fits = [solver.fit(strength, start, roughly=True) for (solver, _), start in zip(splits, fits, strict=True)]
        pairs = [(fit, held) for fit, (_, held) in zip(fits, splits, strict=True) if fit]
        trials.append(_StrengthTrial(*_score_held_out(pairs), strength, fits[0]))
        min_score = max(trial.score for trial in trials) - noise
        best = min((trial for trial in trials if trial.score >= min_score), key=lambda trial: trial.error)
        if len(trials) > stop_after and all(
            trial.error > _EARLY_STOP_ERROR_RATIO * best.error for trial in trials[-stop_after:]
        ):
            break  # it overfits from here on, and the weakest strengths take the longest
    return best.strength * len(dataset) / row_count, best.fit


def _sample_stratified(targets: Targets, count: int) -> Tensor:
    """Rows at even steps through the strata, and one of each class, however rare."""
    order = order_by_stratum(compute_strata(targets))
    chosen = torch.zeros(len(order), dtype=torch.bool)
    chosen[torch.arange(count) * len(order) // count] = True
    if targets.task == "classification":
        chosen[1:] |= targets.values[order].diff() != 0
    return order[chosen]


def _score_held_out(fits: list[tuple[ScoreFunction, FeatureDataset]]) -> tuple[float, float]:
    squares = []
    parts = []
    task = fits[0][1].targets.task

    def record_error(outputs: Tensor, expected: Tensor) -> Tensor:
        squares.append(((outputs if task == "regression" else outputs.clamp(0, 1)) - expected).square().sum())
        return outputs

    for predict, held in fits:
        parts.append(
            Predictions.from_scores(
                held.targets,
                (record_error(predict(block), expected) for block, expected in held.iterate_with_targets()),
            )
        )
    error = float(sum(squares))
    if fits[0][1].targets.censoring is not None:
        error = sum(float((part.predicted - part.truth.values).square().sum()) for part in parts)
    score = 0 if task == "regression" else compute_metric(PRIMARY_METRICS[task], Predictions.concatenate(parts))
    return score or 0, error
