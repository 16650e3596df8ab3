"""Measures `auto` against `simclr` in twice the time, and named backbones against lightly in four times the time.

    python evaluation/benchmarks/defaults_benchmark.py auto cifar10 eurosat --out runs/defaults
    python evaluation/benchmarks/defaults_benchmark.py backbones cifar10 --out runs/defaults

Each directory holds `train/` and `test/` class directories. `backbones` needs the `benchmarks` extra.
"""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from time_to_accuracy import BENCHMARK_DIRECTORY, run_timed

import sslkit
from sslkit.encoders.encoder import Encoder


def time_pretraining(recipe: str, data: Path, run: Path, duration: float, *options: str) -> float:
    """The whole command's seconds."""
    arguments = ["--data", data / "train", "--out", run, "--duration", duration, *options]
    return run_timed("-m", "sslkit", "pretrain", recipe, *arguments)["seconds"]


def format_accuracy(encoder: Any, data: Path) -> str:
    with redirect_stdout(sys.stderr):
        scores = sslkit.probe(encoder, data / "train", data / "test", baseline=False, curve=False)
    return f"{100 * scores['linear']['top1']:.1f} | {100 * scores['knn']['top1']:.1f}"


def compare_auto(data: Path, out: Path) -> None:
    for recipe, duration in (("simclr", 300), ("auto", 150)):
        run = out / f"{data.name}-{recipe}"
        seconds = time_pretraining(recipe, data, run, duration)
        print(f"| {data.name} | {recipe}, {duration} s | {seconds:.0f} | {format_accuracy(run, data)} |", flush=True)


def compare_backbone(backbone: str, data: Path, out: Path, has_peer: bool) -> None:
    run = out / f"{data.name}-{backbone}"
    if not run.exists():
        seconds = time_pretraining("simclr", data, run, 90, "--backbone", backbone)
        print(f"| {data.name} | {backbone} | {seconds:.0f} | {format_accuracy(run, data)} |", flush=True)
    if has_peer:
        peer = run.with_name(f"{run.name}-lightly")
        script = BENCHMARK_DIRECTORY / "lightly_peer.py"
        run_timed(script, run, peer)
        loading = json.loads((peer / "speed.json").read_text())
        options = ["--seconds", 360, "--workers", loading["workers"], "--threads", loading["threads"]]
        seconds = run_timed(script, run, peer, *options)["seconds"]
        encoder = Encoder.create(sslkit.load_encoder(run).spec, load_file(peer / "backbone.safetensors"))
        print(f"| {data.name} | {backbone}, lightly | {seconds:.0f} | {format_accuracy(encoder, data)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comparison", choices=["auto", "backbones"])
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--backbones", nargs="+", default=["resnet10t", "resnet18", "convnext_atto"])
    parser.add_argument("--lightly", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()

    print("| data | run | whole command, s | linear | kNN |\n|---|---|---|---|---|")
    for data in map(Path.resolve, arguments.directories):
        if arguments.comparison == "auto":
            compare_auto(data, arguments.out)
        for backbone in arguments.backbones if arguments.comparison == "backbones" else ():
            compare_backbone(backbone, data, arguments.out, arguments.lightly)


if __name__ == "__main__":
    main()
