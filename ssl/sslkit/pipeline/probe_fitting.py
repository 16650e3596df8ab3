"""Fits the probes on one encoder's features."""

from sslkit.console import show_progress
from sslkit.errors import InputError
from sslkit.evaluation.label_curve import compute_label_curve
from sslkit.evaluation.metrics import Predictions
from sslkit.evaluation.probes.feature_dataset import FeatureDataset
from sslkit.evaluation.probes.fitting import fit_probe, get_probe
from sslkit.evaluation.probes.forest import MAX_FOREST_VALUES
from sslkit.evaluation.probes.kernel_ridge import MAX_ROWS
from sslkit.evaluation.probes.knn import NEIGHBOUR_COUNT
from sslkit.evaluation.results import EncoderResult
from sslkit.pipeline.labelled_data import LabelledData

Splits = list[tuple[FeatureDataset, FeatureDataset]]


def check_probe_limits(probes: list[str], labelled: LabelledData) -> None:
    if {"kernel-ridge", "auto"} & set(probes) and (count := len(labelled.targets[0])) > MAX_ROWS:
        raise InputError(f"kernel-ridge takes at most {MAX_ROWS:,} training labels, not {count:,}.")
    values = len(labelled.targets[0]) * len(labelled.targets[0].names)
    if {"forest", "extra-trees", "auto"} & set(probes) and values > MAX_FOREST_VALUES:
        raise InputError(f"Trees take at most {MAX_FOREST_VALUES:,} training rows times targets, not {values:,}.")


def fit_forest_baseline(splits: Splits, probes: list[str]) -> EncoderResult:
    """It stands under each probe's name, so that each is compared with it."""
    predictions = fit_probes(splits, ["forest"], curve=False).predictions["forest"]
    return EncoderResult(dict.fromkeys(probes, predictions), {name: {} for name in probes})


def fit_probes(splits: Splits, probes: list[str], curve: bool) -> EncoderResult:
    entry = EncoderResult()
    names = [name for name in probes if name != "sgd"]
    with show_progress("probing") as show:
        for done, name in enumerate(names):
            parts = list[Predictions]()
            strengths = []
            for train, test in splits:
                show((done + len(parts) / len(splits)) / (len(names) + 1), name)
                fit = fit_probe(get_probe(name, train.targets.task), train)
                parts.append(fit.evaluate(test))
                strengths += fit.strengths
            entry.predictions[name] = Predictions.concatenate(parts)
            median = sorted(strengths)[len(strengths) // 2]
            entry.choices[name] = (
                {"k": min(NEIGHBOUR_COUNT, len(splits[0][0]))} if name == "knn" else {"strength": median}
            )
        if curve:
            show(len(names) / (len(names) + 1), "label curve")
            entry.label_curve = compute_label_curve(splits)
    return entry
