"""Compares sslkit with lightly on one machine, backbone and probe, and writes the table and the plot.

    python evaluation/benchmarks/time_to_accuracy.py DIRECTORY --out runs/comparison

DIRECTORY holds `train/` and `test/` class directories. Times are those of whole processes, start-up included.
Each result is kept in `--out`, so an interrupted comparison resumes. Needs the `benchmarks` extra.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
import yaml
from safetensors.torch import load_file
from torchvision.datasets import ImageFolder

import sslkit
from sslkit.encoders.encoder import Encoder

BENCHMARK_DIRECTORY = Path(__file__).parent
PROBES = {"simclr": "knn", "swav": "knn", "dino": "knn", "mae": "linear"}
PROBES |= dict.fromkeys(["byol", "lejepa", "mocov3", "vicreg"], "knn")
MIN_GAIN = {"knn": 8, "linear": 4}  # points over the untrained backbone, below which a comparison is not valid
MIN_LEAD = 1  # points over its own short run
LR_STEP = 4  # between the learning rates that lightly tries
SELECTION_IMAGES = 10_000
SPEED_SECONDS = 12


def run_timed(*command: Any) -> dict[str, float]:
    """A Python command's seconds, and the peak memory of all its processes, with shared pages counted once."""
    started = time.perf_counter()
    peak = 0
    process = psutil.Popen([sys.executable, *map(str, command)], stdout=sys.stderr)
    while True:
        with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
            if process.wait(2):
                sys.exit(f"{command} failed")
            return {"seconds": time.perf_counter() - started, "megabytes": peak / 1e6}
        with suppress(psutil.Error):
            peak = max(peak, sum(member.memory_full_info().pss for member in [process, *process.children(True)]))


class Comparison:
    """One method's runs."""

    def __init__(self, method: str, data: Path, out: Path, seed: int) -> None:
        self.method = method
        self.data = data
        self.out = out / f"{data.name}-{method}-seed{seed}"
        self.seed = seed
        self.start_up = self._load_or_measure("start", lambda run: self._pretrain(method, run, 1))["seconds"] - 1
        self.loading = self._load_or_measure("loading", self._run_lightly)

    def _load_or_measure(self, name: str, measure: Callable[[Path], dict[str, float]]) -> dict[str, float]:
        record = self.out / f"{name}.json"
        if not record.exists():
            shutil.rmtree(self.out / name, ignore_errors=True)
            record.write_text(json.dumps(measure(self.out / name)))
        return json.loads(record.read_text())

    def _pretrain(self, recipe: Any, run: Path, duration: float, *settings: str) -> dict[str, float]:
        options = ["--data", self.data / "train", "--out", run, "--duration", f"{duration:.1f}", "--seed", self.seed]
        cost = run_timed("-m", "sslkit", "pretrain", recipe, *options, *(f"--set={setting}" for setting in settings))
        first, *_, last = (json.loads(row) for row in (run / "metrics.jsonl").read_text().splitlines()[1:] * 2)
        steps = last["step"] - first["step"]
        seconds = last["seconds"] - first["seconds"]
        return cost | {"steps_per_second": steps / seconds if steps else 0}

    def _run_lightly(self, run: Path, *options: Any) -> dict[str, float]:
        cost = run_timed(
            BENCHMARK_DIRECTORY / "lightly_peer.py", self.out / "start", run, "--seed", self.seed, *options
        )
        return cost | json.loads((run / "speed.json").read_text())

    def _score(self, run: Path, train: Any, test: Path | None, baseline: bool = False) -> dict[str, float]:
        encoder: Any = run
        weights = run / "backbone.safetensors"
        if weights.exists():
            encoder = Encoder.create(sslkit.load_encoder(self.out / "start").spec, load_file(weights))
        with redirect_stdout(sys.stderr):
            scores = sslkit.probe(encoder, train, test, baseline=baseline, curve=False)
        named = {"accuracy": scores} | scores["baselines"]
        return {name: 100 * result[PROBES[self.method]]["top1"] for name, result in named.items()}

    def _score_on_test(self, name: str, baseline: bool = False) -> dict[str, float]:
        train = self.data / "train"
        test = self.data / "test"
        return self._load_or_measure(f"{name}-test", lambda _: self._score(self.out / name, train, test, baseline))

    def run_sslkit(self, seconds: float, baseline: bool = False) -> dict[str, float]:
        name = f"sslkit-{seconds:g}s"
        duration = seconds - self.start_up - 1  # a second for measuring features
        return self._load_or_measure(
            name, lambda run: self._pretrain(self.method, run, duration)
        ) | self._score_on_test(name, baseline)

    def run_same_recipe(self) -> dict[str, float]:
        recipe = BENCHMARK_DIRECTORY / "lightly_recipes" / f"{self.method}.yaml"
        size = yaml.safe_load((self.out / "start/config.yaml").read_text())["views"]["global"]["size"]
        return self._load_or_measure(
            "same-recipe", lambda run: self._pretrain(recipe, run, SPEED_SECONDS, f"views.global.size={size}")
        )

    def _train_peer(self, seconds: float, factor: float) -> tuple[str, dict[str, float]]:
        name = f"lightly-{seconds:g}s-lr{factor:g}"
        options = ["--seconds", seconds, "--lr-factor", factor]
        options += ["--workers", self.loading["workers"], "--threads", self.loading["threads"]]
        return name, self._load_or_measure(name, lambda run: self._run_lightly(run, *options))

    def run_peer(self, seconds: float, factor: float) -> dict[str, float]:
        name, cost = self._train_peer(seconds, factor)
        return cost | self._score_on_test(name)

    def find_best_lr_factor(self, seconds: float) -> float:
        """By a probe within the training images. The search widens until the best rate has a worse one each side."""

        def held_out_score(run: Path) -> dict[str, float]:
            images = ImageFolder(self.data / "train")
            drawn = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))[:SELECTION_IMAGES]
            try:
                return self._score(run, torch.utils.data.Subset(images, drawn.tolist()), None)
            except sslkit.InputError:  # it diverged
                return {"accuracy": 0}

        def accuracy(factor: float) -> float:
            name, _ = self._train_peer(seconds, factor)
            return self._load_or_measure(f"{name}-held-out", lambda _: held_out_score(self.out / name))["accuracy"]

        trials: list[float] = [1, LR_STEP]
        while (best := max(trials, key=accuracy)) in (min(trials), max(trials)):
            trials.append(best * LR_STEP if best == max(trials) else best / LR_STEP)
        return best


def collect_results(comparison: Comparison, seconds: float, factor: float | None) -> dict[str, Any]:
    sslkit_runs = [comparison.run_sslkit(seconds / 3, baseline=True), comparison.run_sslkit(seconds)]
    factor = factor or comparison.find_best_lr_factor(seconds)
    lightly_runs = [comparison.run_peer(seconds, factor), comparison.run_peer(4 * seconds, factor)]
    return {
        "sslkit": sslkit_runs,
        "lightly": lightly_runs,
        "factor": factor,
        "same recipe": comparison.run_same_recipe(),
    }


def format_tables(comparisons: dict[str, dict[str, Any]], seconds: float) -> str:
    accuracy = [
        f"| method (probe) | untrained | lightly, {seconds:g} s | lightly, {4 * seconds:g} s "
        f"| sslkit, {seconds / 3:g} s | sslkit, {seconds:g} s | lightly's lr | valid |",
        "|---|---|---|---|---|---|---|---|",
    ]
    speed = ["| same recipe | lightly, images/s | sslkit | ratio | lightly, MB | sslkit |", "|---|---|---|---|---|---|"]
    for method, comparison in comparisons.items():
        short, long = comparison["lightly"]
        untrained = comparison["sslkit"][0]["random_init"]
        needed = max(untrained + MIN_GAIN[PROBES[method]], short["accuracy"] + MIN_LEAD)
        cells = [f"{run['accuracy']:.1f} ({run['seconds']:.0f} s)" for run in (short, long, *comparison["sslkit"])]
        cells += [f"x{comparison['factor']:g}", "yes" if long["accuracy"] >= needed else "no"]
        accuracy.append(f"| {method} ({PROBES[method]}) | {untrained:.1f} | {' | '.join(cells)} |")
        lightly_speed = long["images_per_second"]
        sslkit_speed = 128 * comparison["same recipe"]["steps_per_second"]
        memory = f"{long['megabytes']:,.0f} | {comparison['same recipe']['megabytes']:,.0f}"
        ratio = sslkit_speed / lightly_speed
        speed.append(f"| {method} | {lightly_speed:,.0f} | {sslkit_speed:,.0f} | {ratio:.1f}x | {memory} |")
    return "\n".join([*accuracy, "", *speed, ""])


def plot_curves(comparisons: dict[str, dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2.6 * len(comparisons), 2.8), layout="constrained")
    for axes, (method, comparison) in zip(
        figure.subplots(1, len(comparisons), squeeze=False)[0], comparisons.items(), strict=True
    ):
        for name in ("sslkit", "lightly"):
            axes.plot(
                *zip(*((run["seconds"], run["accuracy"]) for run in comparison[name]), strict=True), "o-", label=name
            )
        axes.axhline(comparison["sslkit"][0]["random_init"], color="grey", linestyle=":", label="untrained")
        axes.set(title=method, xlabel="seconds, whole run", ylabel=f"{PROBES[method]} accuracy, %", xlim=(0, None))
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--methods", nargs="+", default=list(PROBES), choices=list(PROBES))
    parser.add_argument("--seconds", type=float, default=90, help="sslkit's time; lightly gets four times that")
    parser.add_argument("--lr-factors", type=float, nargs="+", help="lightly's, one per method, instead of a search")
    parser.add_argument("--speed-only", action="store_true", help="only the images/s of the same recipe")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    comparisons = {}
    directory = arguments.directory.resolve()
    if arguments.speed_only:
        print("| same recipe | lightly, images/s | sslkit | ratio |\n|---|---|---|---|")
        for method in arguments.methods:
            comparison = Comparison(method, directory, arguments.out, arguments.seed)
            lightly_speed = comparison.loading["images_per_second"]
            speed = 128 * comparison.run_same_recipe()["steps_per_second"]
            print(f"| {method} | {lightly_speed:,.0f} | {speed:,.0f} | {speed / lightly_speed:.1f}x |", flush=True)
        return
    for method, factor in zip(arguments.methods, arguments.lr_factors or [None] * len(arguments.methods), strict=True):
        comparisons[method] = collect_results(
            Comparison(method, directory, arguments.out, arguments.seed), arguments.seconds, factor
        )
        (arguments.out / f"{directory.name}.md").write_text(format_tables(comparisons, arguments.seconds))
        plot_curves(comparisons, arguments.out / f"{directory.name}.png")
    print(format_tables(comparisons, arguments.seconds))


if __name__ == "__main__":
    main()
