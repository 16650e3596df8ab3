"""Continues a published encoder, and scores it, the kept encoder and the last one. Writes the table and the curve.

    python evaluation/benchmarks/continuing_benchmark.py hf:facebook/dinov2-small@56 DIRECTORY --out runs/continued

DIRECTORY holds `train/` and `test/` class directories. `--val` is drawn from `train/`. Needs the `benchmarks` extra.
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from matplotlib.figure import Figure
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

import sslkit
from sslkit.data.sampler import sample_indices
from sslkit.report.score_tables import format_estimate
from sslkit.training.run_directory import RunDirectory, find_best_record


def plot_curves(run: RunDirectory, path: Path) -> None:
    rows = [row for row in run.read_metrics() if "val_knn" in row]
    figure = Figure((5.5, 2.8), layout="constrained")
    axes = figure.subplots()
    kept = find_best_record(rows)
    assert kept is not None
    axes.plot([row["seconds"] / 60 for row in rows], [100 * row["val_knn"] for row in rows], "o-")
    axes.plot(kept["seconds"] / 60, 100 * kept["val_knn"], "*", markersize=14, label="kept")
    axes.axhline(100 * rows[0]["val_knn"], color="grey", linestyle=":", label="the source")
    axes.set(xlabel="minutes of training", ylabel="kNN accuracy on --val, %")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--method", default="dinov2")
    parser.add_argument("--duration", default="10m")
    parser.add_argument("--val-images", type=int, default=2000)
    arguments = parser.parse_args()

    train = arguments.directory / "train"
    test = arguments.directory / "test"
    run = arguments.out / "run"
    images = ImageFolder(train)
    val = Subset(images, sample_indices(len(images), arguments.val_images))
    encoders = {"source": arguments.source, "kept": run, "last": f"{run}@last"}
    with redirect_stdout(sys.stderr):
        sslkit.pretrain(arguments.method, train, run, val=val, init=arguments.source, duration=arguments.duration)
        scores = {
            name: sslkit.probe(encoder, train, test, baseline=False, curve=False) for name, encoder in encoders.items()
        }
    plot_curves(RunDirectory(run), arguments.out / "curve.png")
    print("| encoder | linear | kNN |\n|---|---|---|")
    for name, score in scores.items():
        cells = [format_estimate("top1", score[probe]["top1"], score[probe]["interval"]) for probe in ("linear", "knn")]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
