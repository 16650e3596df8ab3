"""Measures start-up time and memory on directories of very many files.

    python evaluation/benchmarks/scale_benchmark.py DIRECTORY --files 100000 1000000

It makes those directories from hard links to DIRECTORY's images, in a temporary directory beside it.
"""

import argparse
import os
import subprocess
import sys
import time
import tracemalloc
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch

from sslkit.data.images.input_spec import InputSpec
from sslkit.data.images.training_images import TrainingImages
from sslkit.data.opening import open_source
from sslkit.data.sampler import SampleOrder
from sslkit.methods import View
from sslkit.training.hardware import configure_allocator
from sslkit.views.crop_loaders import ViewGroup, WorkerCropLoader

BATCH_SIZE = 1000
WORKERS = 2
FILES_PER_CLASS = 1000


def link_files(originals: list[Path], directory: Path, count: int) -> None:
    for number, original in enumerate(islice(cycle(originals), count)):
        name = f"n{number // FILES_PER_CLASS:08d}"
        if not number % FILES_PER_CLASS:
            (directory / name).mkdir(parents=True)
        os.link(original, f"{directory}/{name}/{name}_{number:07d}{original.suffix}")


def measure_startup_seconds(directory: Path, run: Path) -> float:
    """Of the whole command, which also saves that step."""
    started = time.perf_counter()
    line = [sys.executable, "-m", "sslkit", "pretrain", "simclr", "--data", directory, "--out", run, "--steps", "1"]
    subprocess.run(line, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def measure_memory(directory: Path, epochs: int) -> list[str]:
    tracemalloc.start()
    source = open_source(directory)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    images = TrainingImages(source, InputSpec(mean=(0.5,) * 3, std=(0.25,) * 3))
    order = SampleOrder(len(images), BATCH_SIZE, seed=0)
    crop_loader = WorkerCropLoader(images, [ViewGroup("global", View(), 16)], order, torch.device("cpu"), WORKERS)
    process = psutil.Process()
    totals = []
    with closing(crop_loader.iterate_batches(0, range(BATCH_SIZE))) as crop_batches:
        for steps in (20, *[order.steps_per_epoch] * epochs):
            for _ in islice(crop_batches, steps):
                pass
            totals.append(sum(member.memory_full_info().pss for member in [process, *process.children()]) / 1e6)
        own = max(worker.memory_full_info().uss for worker in process.children()) / 1e6
    per_file = f"{held / len(source):.0f} ({peak / len(source):.0f})"
    return [per_file, f"{own:.0f}", ", ".join(f"{total:,.0f}" for total in totals)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--files", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()

    configure_allocator()  # as in training
    source = open_source(arguments.directory)
    originals = [Path(source.get_name(index)) for index in range(len(source))]
    columns = ["files", "first step, s", "index, bytes a file (peak)", "a worker's own MB", "MB at first and by epoch"]
    print(f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")
    for count in arguments.files:
        with TemporaryDirectory(dir=arguments.directory.resolve().parent) as scratch:
            directory = Path(scratch, "images")
            link_files(originals, directory, count)
            seconds = measure_startup_seconds(directory, Path(scratch, "run"))
            print(
                f"| {count:,} | {seconds:.0f} | {' | '.join(measure_memory(directory, arguments.epochs))} |", flush=True
            )


if __name__ == "__main__":
    main()
