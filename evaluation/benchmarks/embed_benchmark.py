"""Times `sslkit.embed` beside a tuned plain timm loop on the same export, in one run.

    python evaluation/benchmarks/embed_benchmark.py EXPORT DIRECTORY...

Each DIRECTORY holds class directories. Both sides load the model, list the files and run in float32.
"""

import argparse
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from time import perf_counter

import timm
import torch
from torchvision.datasets import ImageFolder

import sslkit
from sslkit.distributed.cores import count_usable_cores

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@torch.inference_mode()
def run_plain_loop(export: Path, directory: Path, workers: int, batch_size: int) -> torch.Tensor:
    model = timm.create_model(f"local-dir:{export}", pretrained=True).eval()
    model.to(DEVICE, memory_format=torch.channels_last)
    images = ImageFolder(directory, timm.data.create_transform(**timm.data.resolve_model_data_config(model)))
    loader = torch.utils.data.DataLoader(images, batch_size, num_workers=workers, pin_memory=DEVICE == "cuda")
    return torch.cat([model(batch.to(DEVICE, memory_format=torch.channels_last)).cpu() for batch, _ in loader])


def measure_seconds(work: Callable[[], object]) -> float:
    """The best of as many repeats as fit in two seconds."""
    times: list[float] = []
    while sum(times) < 2:
        started = perf_counter()
        with redirect_stdout(sys.stderr):
            work()
        times.append(perf_counter() - started)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("export", type=Path)
    parser.add_argument("directories", type=Path, nargs="+")
    arguments = parser.parse_args()

    tunings = [
        (workers, batch) for workers in {0, count_usable_cores() - 1, count_usable_cores()} for batch in (32, 256)
    ]
    rows = ["| images | size | plain loop, best tuning, s | sslkit, s |", "|---|---|---|---|"]
    for directory in arguments.directories:
        sslkit_seconds = measure_seconds(partial(sslkit.embed, arguments.export, directory))
        plain_seconds = min(
            measure_seconds(partial(run_plain_loop, arguments.export, directory, *tuning)) for tuning in tunings
        )
        images = ImageFolder(directory)
        rows.append(f"| {len(images):,} | {min(images[0][0].size)} px | {plain_seconds:.3f} | {sslkit_seconds:.3f} |")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
