"""Times sslkit's views beside lightly's, on one core each, in one run.

    python evaluation/benchmarks/views_benchmark.py --photos DIRECTORY --small DIRECTORY

`--photos` holds full-size photographs and `--small` 32 px images. Needs the `benchmarks` extra.
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch

import sslkit
from sslkit.data.images.input_spec import InputSpec
from sslkit.data.images.training_images import TrainingImages
from sslkit.data.opening import open_source
from sslkit.data.sampler import SampleOrder
from sslkit.methods import View
from sslkit.methods.dino import DINO
from sslkit.methods.simclr import SimCLR
from sslkit.training.hardware import configure_allocator
from sslkit.views.batch_loader import ImageBatchLoader
from sslkit.views.crop_loaders import DeviceCropLoader, ViewGroup, WorkerCropLoader

CPU = torch.device("cpu")
MEAN = torch.tensor([0.485, 0.456, 0.406])
STD = torch.tensor([0.229, 0.224, 0.225])
ROUNDS = 5


def iterate_lightly_batches(directory: Path, transform: Callable[..., Any], batch_size: int) -> Iterator[Any]:
    """What one of lightly's loader workers does."""
    from lightly.data import LightlyDataset

    dataset = LightlyDataset(str(directory), transform=transform)
    while True:
        yield from torch.utils.data.DataLoader(dataset, batch_size, shuffle=True, drop_last=True)


def open_training_images(directory: Path) -> TrainingImages:
    return TrainingImages(open_source(directory), InputSpec(mean=MEAN.tolist(), std=STD.tolist()))


def iterate_augmented_views(crop_loader: WorkerCropLoader | DeviceCropLoader) -> Iterator[Any]:
    for samples in ImageBatchLoader(crop_loader, MEAN, STD)(0, range(crop_loader.order.batch_size)):
        yield samples.build_views(slice(None))


def measure_rates(candidates: dict[str, Iterator[Any]], batch_size: int, seconds: float) -> dict[str, float]:
    """Median images per second. The candidates alternate, so that a change in the machine's speed affects all."""
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    for batches in candidates.values():
        next(batches)
    for _ in range(ROUNDS):
        for name, batches in candidates.items():
            started = perf_counter()
            count = 0
            while (elapsed := perf_counter() - started) < seconds / ROUNDS:
                next(batches)
                count += batch_size
            samples[name].append(count / elapsed)
    return {name: statistics.median(values) for name, values in samples.items()}


def format_row(title: str, peer: float, speed: float) -> str:
    return f"| {title} | {peer:,.0f} | {speed:,.0f} | {speed / peer:.1f}x |"


def benchmark_dino(directory: Path, seconds: float, batch_size: int = 32) -> list[str]:
    from lightly.transforms import DINOTransform

    source = open_training_images(directory)
    six_local = DINO.views["local"].model_copy(update={"count": 6})  # lightly's default
    groups = [ViewGroup("global", DINO.views["global"], 224), ViewGroup("local", six_local, 96)]
    order = SampleOrder(len(source), batch_size, seed=0)
    crop_loader = WorkerCropLoader(source, groups, order, CPU, workers=0)
    with TemporaryDirectory() as packed, redirect_stdout(sys.stderr):
        from_pack = WorkerCropLoader(
            open_training_images(sslkit.pack(directory, packed)), groups, order, CPU, workers=0
        )
        candidates = {
            "lightly": iterate_lightly_batches(directory, DINOTransform(), batch_size),
            "complete": iterate_augmented_views(crop_loader),
            "workers": crop_loader.iterate_batches(0, range(batch_size)),
            "packed": from_pack.iterate_batches(0, range(batch_size)),
        }
        speed = measure_rates(candidates, batch_size, seconds)
    return [
        format_row("DINO, 2x224 + 6x96, from photos: complete views", speed["lightly"], speed["complete"]),
        format_row("the loader workers' part of that", speed["lightly"], speed["workers"]),
        format_row("the workers' part, from a pack at full size", speed["lightly"], speed["packed"]),
    ]


def benchmark_simclr(directory: Path, seconds: float, batch_size: int = 256) -> list[str]:
    from lightly.transforms import SimCLRTransform

    source = open_training_images(directory)
    groups = [ViewGroup("global", View(**SimCLR.views["global"].model_dump() | {"blur": 0}), 32)]
    order = SampleOrder(len(source), batch_size, seed=0)
    started = perf_counter()
    crop_loader = DeviceCropLoader(source, groups, order, CPU, workers=0, canvas=32, dtype=torch.float32)
    loading = perf_counter() - started
    candidates = {
        "lightly": iterate_lightly_batches(directory, SimCLRTransform(input_size=32, gaussian_blur=0.0), batch_size),
        "sslkit": iterate_augmented_views(crop_loader),
    }
    speed = measure_rates(candidates, batch_size, seconds)
    title = f"SimCLR, 2x32 (after {loading:.1f} s to load {len(source):,} images, once)"
    return [format_row(title, speed["lightly"], speed["sslkit"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--small", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=10, help="per candidate")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    configure_allocator()  # for both
    rows = benchmark_dino(arguments.photos, arguments.seconds) + benchmark_simclr(arguments.small, arguments.seconds)
    print("| images/s per core | lightly | sslkit | ratio |", "|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
