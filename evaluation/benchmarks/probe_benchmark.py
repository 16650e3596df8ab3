"""Times the logistic probe against scikit-learn's, or measures the probes' memory on many synthetic features.

    python evaluation/benchmarks/probe_benchmark.py speed ENCODER DIRECTORY
    python evaluation/benchmarks/probe_benchmark.py memory [--rows 1000000 --width 768 --classes 1000]

DIRECTORY holds `train/` and `test/` class directories.
"""

import argparse
import resource
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import sslkit
from sslkit.data.labels.targets import Targets, read_targets
from sslkit.data.opening import open_source
from sslkit.distributed.context import get_distributed_context
from sslkit.evaluation.metrics import compute_metric
from sslkit.evaluation.probes.feature_dataset import FeatureDataset
from sslkit.evaluation.probes.fitting import PROBES, fit_probe
from sslkit.evaluation.splits import assign_folds
from sslkit.training.hardware import configure_allocator

DEVICE = get_distributed_context().device
TEST_ROWS = 5_000


def fit_with_sslkit(name: str, train: FeatureDataset, test: FeatureDataset) -> tuple[float, float]:
    fit = fit_probe(PROBES[name], train)
    return compute_metric("top1", fit.evaluate(test)), fit.strengths[0]


def fit_with_sklearn(train: FeatureDataset, test: FeatureDataset) -> tuple[float, float]:
    """The same strengths and held-out fifth. Each fit starts from the one before, and runs to its default tolerance."""
    features = train.matrix.cpu().numpy()
    labels = train.targets.values.numpy()
    scaler = StandardScaler().fit(features)
    held = (assign_folds(train.targets) == 0).numpy()
    features = scaler.transform(features)
    model = LogisticRegression(max_iter=5000, warm_start=True)
    trials = []
    kept = features[~held], labels[~held]
    for strength in PROBES["linear"].strengths:
        model.set_params(alpha=strength * len(kept[1])).fit(*kept)
        trials.append(
            (model.score(features[held], labels[held]), strength, model.coef_.copy(), model.intercept_.copy())
        )
    _, strength, model.coef_, model.intercept_ = max(trials, key=lambda trial: trial[:2])
    model.set_params(alpha=strength * len(labels)).fit(features, labels)
    return model.score(scaler.transform(test.matrix.cpu().numpy()), test.targets.values.numpy()), strength


def measure_speed(encoder: str, directory: Path) -> None:
    splits = [directory / "train", directory / "test"]
    with redirect_stdout(sys.stderr):
        features = [torch.from_numpy(sslkit.embed(encoder, split).features).to(DEVICE) for split in splits]
    train, test = map(FeatureDataset.from_matrix, features, read_targets(list(map(open_source, splits)), (), None))
    print("| {:,} x {} | seconds | test accuracy | strength |\n|---|---|---|---|".format(*train.matrix.shape))
    for title, sweep in (
        ("scikit-learn", fit_with_sklearn),
        ("sslkit", lambda *both: fit_with_sslkit("linear", *both)),
    ):
        started = time.perf_counter()
        accuracy, strength = sweep(train, test)
        print(f"| {title} | {time.perf_counter() - started:.1f} | {accuracy:.2%} | {strength:g} |", flush=True)


def measure_memory(rows: int, width: int, classes: int) -> None:
    """Noisy class centres, with axes of unequal variance that are then rotated."""
    torch.manual_seed(0)
    centres = 0.11 * torch.randn(classes, width)
    labels = torch.randint(classes, (rows + TEST_ROWS,))
    mixing = torch.linalg.qr(torch.randn(width, width)).Q * torch.logspace(0, -0.5, width)[:, None]
    matrix = torch.empty(len(labels), width)
    for part, own in zip(matrix.split(10_000), labels.split(10_000), strict=True):
        torch.mm(centres[own] + torch.randn_like(part), mixing, out=part)
    dataset = FeatureDataset.from_matrix(
        matrix.to(DEVICE), Targets("classification", list(map(str, range(classes))), labels)
    )
    train, test = (dataset[part] for part in torch.arange(len(labels)).split([rows, TEST_ROWS]))
    print(f"| {rows:,} x {width}, {classes:,} classes | seconds | accuracy | peak GB so far |\n|---|---|---|---|")
    for name in ("knn", "linear"):
        started = time.perf_counter()
        accuracy, _ = fit_with_sslkit(name, train, test)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peak = torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else peak
        print(f"| {name} | {time.perf_counter() - started:.0f} | {accuracy:.1%} | {peak / 1e9:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    speed_parser = commands.add_parser("speed")
    speed_parser.set_defaults(run=measure_speed)
    speed_parser.add_argument("encoder")
    speed_parser.add_argument("directory", type=Path)
    memory_parser = commands.add_parser("memory")
    memory_parser.set_defaults(run=measure_memory)
    for name, default in (("--rows", 1_000_000), ("--width", 768), ("--classes", 1000)):
        memory_parser.add_argument(name, type=int, default=default)
    arguments = vars(parser.parse_args())
    configure_allocator()
    arguments.pop("run")(**arguments)


if __name__ == "__main__":
    main()
