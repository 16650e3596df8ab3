"""Times training steps on this machine's GPU or CPU, against its matrix-multiply ceiling.

    python evaluation/benchmarks/step_benchmark.py --small DIRECTORY [--methods NAME...]
    python evaluation/benchmarks/step_benchmark.py --photos DIRECTORY --compile --workloads NAME... [--set NAME=VALUE]

`--small` holds 32 px images, and `--photos` full-size JPEGs. Without `--workloads`, it times bare method names at full
resolution. The workload `lightly-dino` needs the `benchmarks` extra.
"""

import argparse
import gc
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from sslkit.config.loader import load_user_config
from sslkit.distributed.context import get_distributed_context
from sslkit.distributed.cores import count_usable_cores
from sslkit.encoders.architectures import Architecture, create_model
from sslkit.methods.registry import BUILT_IN
from sslkit.pipeline.builders import build_gradients, build_trainer
from sslkit.pipeline.preparation import prepare_run
from sslkit.training.callbacks import SampleTargets
from sslkit.training.hardware import choose_precision, configure_allocator, get_compute_dtype
from sslkit.training.run_directory import RunDirectory
from sslkit.training.trainer import Trainer
from sslkit.training.utilization import count_flops_per_sample, measure_peak_flops

VIT_SMALL = "vit_small_patch16_224"
PAPER_SETTINGS = [f"backbone={VIT_SMALL}", "fit_to_data=false", "batch_size=256"]
# The title, the recipe, the option that gives the data, and settings. Frozen prototypes would skip their gradient.
WORKLOADS = {
    "simclr": ("SimCLR, ViT-S/16, 2x224", "simclr", "photos", PAPER_SETTINGS),
    "dino": ("DINO, ViT-S/16, 2x224 + 8x96", "dino", "photos", [*PAPER_SETTINGS, "method.freeze_prototypes=0"]),
    "dinov2": (
        "DINOv2, ViT-L/16, 2x224 + 8x96",
        "dinov2-imagenet",
        "photos",
        ["batch_size=64", "runtime.micro_batch=null", "method.freeze_prototypes=0"],
    ),
    "cifar": ("SimCLR, CIFAR-stem ResNet-18, batch 512", "simclr-cifar10", "small", []),
}
MIN_PHOTO_COUNT = 20_000  # a small directory is repeated, so that epochs do not restart lightly's workers
DEVICE = get_distributed_context().device


def get_synchronized_time() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_calls_per_second(function: Callable[[], Any], seconds: float) -> float:
    started_at = get_synchronized_time()
    call_count = 0
    while time.perf_counter() - started_at < seconds:
        function()
        call_count += 1
    return call_count / (get_synchronized_time() - started_at)


@contextmanager
def open_training(recipe_name: str, data: Path, settings: list[str]) -> Iterator[tuple[Trainer, Callable[[], Any]]]:
    """Yield the trainer that `pretrain` would run, and a function that fetches a batch and takes one step."""
    context = get_distributed_context()
    with TemporaryDirectory() as unused:
        setup = prepare_run(
            load_user_config(recipe_name, {}, settings),
            data,
            None,
            RunDirectory(Path(unused)),
            context,
            context.hardware,
        )
    method = setup.build_method()
    trainer = build_trainer(setup, build_gradients(setup, method, SampleTargets(), context))
    with closing(setup.build_batch_loader(method, context)(0, range(setup.recipe.batch_size))) as batches:

        def take_step() -> Any:
            with trainer.timer.measure_data_wait():
                samples = next(batches)
            trainer.train_step(samples)
            return samples

        yield trainer, take_step


def measure_steps(trainer: Trainer, take_step: Callable[[], Any], seconds: float, profile: bool) -> dict[str, Any]:
    started_at = get_synchronized_time()
    take_step()
    result: dict[str, Any] = {"first_step_seconds": get_synchronized_time() - started_at}
    for _ in range(3):
        take_step()
    measure_calls_per_second(take_step, seconds / 3)  # drains what the workers prefetched during compilation
    trainer.timer.record_interval(trainer.step)
    trainer.timer.start()
    steps_per_second = measure_calls_per_second(take_step, seconds)
    trainer.timer.record_interval(trainer.step)
    result["images_per_second"] = steps_per_second * trainer.length.batch_size
    result["data_wait"] = trainer.timer.data_wait_fraction
    if profile:
        with torch.profiler.profile() as profiler:
            take_step()
            get_synchronized_time()
        order = "self_device_time_total" if DEVICE.type == "cuda" else "self_cpu_time_total"
        print(profiler.key_averages().table(sort_by=order, row_limit=40, max_name_column_width=110))
    return result | {"flops": result["images_per_second"] * count_flops_per_sample(trainer.gradients, take_step(), 1.0)}


def measure_lightly_dino(photos: Path, seconds: float) -> float:
    from lightly.data import LightlyDataset
    from lightly_peer import MultiCropDINO, train

    task = MultiCropDINO(create_model(Architecture(name=VIT_SMALL), 224, 3)).to(DEVICE)
    dataset = LightlyDataset(str(photos), transform=task.transform)
    bf16 = choose_precision(DEVICE) == "bf16"
    return train(task, dataset, count_usable_cores(), 1, time.time() + seconds, bf16, batch_size=256)


def link_repeatedly(photos: Path, directory: Path) -> Path:
    photo_count = sum(path.is_file() for path in photos.rglob("*"))
    for copy in range(math.ceil(MIN_PHOTO_COUNT / photo_count)):
        (directory / str(copy)).symlink_to(photos.resolve())
    return directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", type=Path)
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--methods", nargs="+", default=[name for name in BUILT_IN if name != "distill"])
    parser.add_argument("--workloads", nargs="+", choices=[*WORKLOADS, "lightly-dino"])
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--lightly-seconds", type=float, default=45, help="long enough to drain its prefetched batches")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()

    configure_allocator()
    peak_flops = measure_peak_flops(DEVICE, get_compute_dtype(choose_precision(DEVICE)))
    hardware = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    print(f"{hardware}, {count_usable_cores()} cores: {peak_flops / 1e9:,.0f} GFLOP/s in {choose_precision(DEVICE)}\n")
    print("| step | images/s | GFLOP/s | of the ceiling | waiting for data | first step, s |\n" + "|---" * 6 + "|")

    def print_row(title: str, recipe_name: str, data: Path, settings: list[str]) -> None:
        settings = [*settings, "resolution_ramp=1", f"runtime.compile={arguments.compile}", *arguments.set]
        with redirect_stdout(sys.stderr), open_training(recipe_name, data, settings) as training:
            result = measure_steps(*training, arguments.seconds, arguments.profile)
        print(
            f"| {title} | {result['images_per_second']:,.0f} | {result['flops'] / 1e9:,.0f} "
            f"| {result['flops'] / peak_flops:.0%} | {result['data_wait']:.1%} | {result['first_step_seconds']:.0f} |",
            flush=True,
        )

    with TemporaryDirectory() as scratch:
        photos = arguments.photos and link_repeatedly(arguments.photos, Path(scratch))
        for name in arguments.workloads or arguments.methods:
            if not arguments.workloads:
                print_row(name, name, arguments.small, ["duration=90s"])
            elif name == "lightly-dino":
                speed = measure_lightly_dino(photos, arguments.lightly_seconds)
                print(f"| {WORKLOADS['dino'][0]}, with lightly | {speed:,.0f} | | | | |", flush=True)
            else:
                title, recipe_name, data_option, settings = WORKLOADS[name]
                print_row(title, recipe_name, photos if data_option == "photos" else arguments.small, settings)
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
