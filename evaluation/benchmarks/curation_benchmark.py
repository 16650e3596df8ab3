"""Measures `curate` and `select`.

    python evaluation/benchmarks/curation_benchmark.py duplicates ENCODER IMAGES --out runs/curation
    python evaluation/benchmarks/curation_benchmark.py balance cifar10 --out runs/curation
    python evaluation/benchmarks/curation_benchmark.py select ENCODER eurosat
    python evaluation/benchmarks/curation_benchmark.py scale 1000000

`cifar10` and `eurosat` hold `train/` and `test/` class directories.
"""

import argparse
import logging
import resource
import shutil
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

import sslkit
from sslkit.curation.balancing import ClusterTree
from sslkit.curation.duplicates import DEFAULT_THRESHOLD, find_originals
from sslkit.curation.neighbours import normalise_features
from sslkit.curation.thumbnails import Thumbnails
from sslkit.data.labels.targets import Targets
from sslkit.evaluation.metrics import compute_metric
from sslkit.evaluation.probes.feature_dataset import FeatureDataset
from sslkit.evaluation.probes.fitting import PROBES, fit_probe

EDITS = ("resized", "recompressed", "cropped", "all three")


def write_copy(original: Path, path: Path, edit: str, generator: np.random.Generator) -> None:
    """Resized to 50-90%, saved at JPEG quality 60-90, or cropped by up to 5% on each side."""
    image = Image.open(original).convert("RGB")
    if edit in ("cropped", "all three"):
        left, top, right, bottom = (generator.uniform(0, 0.05, 4) * (image.size * 2)).round().astype(int).tolist()
        image = image.crop((left, top, image.width - right, image.height - bottom))
    if edit in ("resized", "all three"):
        image = image.resize((np.array(image.size) * generator.uniform(0.5, 0.9)).round().astype(int).tolist())
    if edit in ("recompressed", "all three"):
        image.save(path.with_suffix(".jpg"), quality=int(generator.integers(60, 91)))
    else:
        image.save(path.with_suffix(".png"))


def measure_duplicates(encoder: str, images: Path, out: Path, seed: int) -> None:
    """A planted copy counts as removed if it or its original is dropped. Any other dropped image counts as lost."""
    directory = out / f"{images.name}-with-copies-{seed}"
    files = sorted(images.glob("*/*.jpg"))
    generator = np.random.default_rng(seed)
    planted = {
        index: EDITS[number % 4] for number, index in enumerate(generator.permutation(len(files))[:1000].tolist())
    }
    if not directory.exists():
        directory.mkdir(parents=True)
        for index, file in enumerate(files):
            shutil.copy(file, directory / f"{index}-original.jpg")
            if index in planted:
                write_copy(file, directory / f"{index}-copy", planted[index], generator)
    started = time.perf_counter()
    kept, dropped = sslkit.curate(encoder, directory, directory.with_suffix(".csv"))
    seconds = time.perf_counter() - started
    counts = Counter(int(Path(path).name.partition("-")[0]) for path in kept["path"])
    missed = [index for index in planted if counts[index] > 1]
    lost = [index for index in range(len(files)) if not counts[index]]
    print(f"{len(files):,} images, {len(planted):,} copies, {len(dropped['path']):,} dropped in {seconds:.0f} s")
    print(f"removed {1 - len(missed) / len(planted):.1%}, lost {len(lost) / len(files):.2%}")
    print(
        "missed:",
        dict(Counter(planted[index] for index in missed)),
        dict(Counter(files[index].parent.name for index in missed)),
    )
    print("lost:", dict(Counter(files[index].parent.name for index in lost)))


def measure_balance(data: Path, out: Path, seed: int, duration: str, fraction: float, curator: str | None) -> None:
    """Class sizes fall geometrically, 100 to 1. Without `curator`, the raw set's encoder curates it."""
    generator = np.random.default_rng(seed)
    classes = generator.permutation(sorted((data / "train").iterdir()))
    rows = []
    for rank, directory in enumerate(classes):
        files = sorted(directory.iterdir())
        count = round(len(files) * 100 ** (-rank / (len(classes) - 1)))
        rows += [f"{file.absolute()},{directory.name}" for file in generator.permutation(files)[:count]]
    out = out / f"seed-{seed}"
    out.mkdir(parents=True, exist_ok=True)
    (out / "raw.csv").write_text("\n".join(["path,label", *rows]))
    for name in ("raw", "curated" if curator else "self-curated"):
        if name != "raw":
            kept, _ = sslkit.curate(
                curator or out / "raw",
                out / "raw.csv",
                out / f"{name}.csv",
                size=round(fraction * len(rows)),
                seed=seed,
            )
            print("kept per class:", [kept["label"].count(directory.name) for directory in classes])
        sslkit.pretrain(
            "auto", out / f"{name}.csv", out / name, duration=duration, seed=seed, set={"runtime.report": False}
        )
        scores = sslkit.probe(out / name, data / "test", probes="linear", baseline=False, curve=False)
        print(f"seed {seed}, {name}: balanced accuracy {scores['linear']['balanced']:.1%}", flush=True)


def measure_selection(encoder: str, data: Path, count: int = 50, draws: int = 10) -> None:
    names = sorted(path.name for path in (data / "train").iterdir())
    datasets = []
    for split in ("test", "train"):
        features, paths = sslkit.embed(encoder, (data / split).absolute())
        labels = torch.tensor([names.index(Path(path).parent.name) for path in paths])
        datasets.append(
            FeatureDataset.from_matrix(torch.from_numpy(features), Targets("classification", names, labels))
        )
    test, train = datasets
    rows = {path: row for row, path in enumerate(paths)}
    for title in ("random", "selected"):
        accuracies = []
        for seed in range(draws):
            chosen = np.random.default_rng(seed).permutation(len(train))[:count].tolist()
            if title == "selected":
                chosen = [rows[path] for path in sslkit.select(encoder, data / "train", count=count, seed=seed)["path"]]
            fit = fit_probe(PROBES["linear"], train[torch.tensor(chosen)], tuned=False)
            accuracies.append(100 * (compute_metric("top1", fit.evaluate(test)) or 0))
        print(f"{title}: {np.mean(accuracies):.1f}% (sd {np.std(accuracies, ddof=1):.1f})")


def measure_scale(count: int) -> None:
    """Generated features in long-tailed clusters, and generated thumbnails. The last twentieth are copies."""
    torch.manual_seed(0)
    copy_count = count // 20
    centres = torch.randn(1000, 384)
    features = torch.randn(count, 384)
    parts = []
    for block in features.split(10_000):
        block += centres[(1000 * torch.rand(len(block)) ** 3).long()]
        images = F.interpolate(torch.rand(len(block), 1, 6, 6), 32, mode="bilinear") + 0.2 * torch.rand(
            len(block), 1, 32, 32
        )
        parts.append(Thumbnails.from_images((images + torch.rand(len(block), 3, 1, 1)) / 2.2))
    thumbnails = Thumbnails.concatenate(parts)
    del parts
    features[-copy_count:] = features[:copy_count] + 0.2 * torch.randn(copy_count, 384)
    for values in vars(thumbnails).values():
        values[-copy_count:] = values[:copy_count]
    thumbnails.patterns[-copy_count:] //= 2
    started = time.perf_counter()
    points = normalise_features(features)
    originals, _ = find_originals(thumbnails, points, lambda indices: [0] * len(indices), DEFAULT_THRESHOLD)
    is_copy = originals != np.arange(count)
    deduplicated = time.perf_counter()
    ClusterTree.fit(points[torch.from_numpy(~is_copy)]).sample(count // 4)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    seconds = f"duplicates {deduplicated - started:.0f} s, balance {time.perf_counter() - deduplicated:.0f} s"
    print(f"{count:,}: {seconds}, {gigabytes:.1f} GB")
    print(f"found {is_copy[-copy_count:].mean():.1%} of the copies, and dropped {is_copy[:-copy_count].sum()} others")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurement", choices=["duplicates", "balance", "select", "scale"])
    parser.add_argument("inputs", nargs="+")
    parser.add_argument("--out", type=Path, default=Path("runs/curation"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--duration", default="60s", help="of each run in `balance`")
    parser.add_argument("--curator", metavar="ENCODER", help="for `balance`")
    parser.add_argument("--fraction", type=float, default=0.5, help="of the long-tailed set that `balance` keeps")
    arguments = parser.parse_args()
    logging.getLogger("sslkit").setLevel(logging.ERROR)
    first, last = arguments.inputs[0], Path(arguments.inputs[-1])
    for seed in arguments.seeds:
        match arguments.measurement:
            case "duplicates":
                measure_duplicates(first, last, arguments.out, seed)
            case "balance":
                measure_balance(last, arguments.out, seed, arguments.duration, arguments.fraction, arguments.curator)
            case "select":
                measure_selection(first, last)
            case "scale":
                measure_scale(int(first))


if __name__ == "__main__":
    main()
