"""Pretrains each method from its bare name, and prints its gain over the untrained backbone.

    python evaluation/benchmarks/learning_benchmark.py DIRECTORY... --out runs/learning

Each DIRECTORY holds `train/` and `test/` class directories. Finished runs in `--out` are only scored again.
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

import sslkit
from sslkit.methods.registry import BUILT_IN
from sslkit.settings import parse_seconds


def score_with_baseline(method: str, data: Path, run: Path, duration: str, overrides: list[str]) -> tuple[dict, dict]:
    with redirect_stdout(sys.stderr):
        sslkit.pretrain(method, data / "train", run, duration=duration, set=overrides)
        scores = sslkit.probe(run, data / "train", data / "test", curve=False)
    return scores, scores["baselines"]["random_init"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--methods", nargs="+", default=list(BUILT_IN))
    parser.add_argument("--teacher", default="hf:facebook/dinov2-small", help="for distill")
    parser.add_argument("--duration", default="150s")
    parser.add_argument("--control-duration", default="5s", help="of the run at learning rate 0; 0 skips it")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="as for pretrain")
    arguments = parser.parse_args()

    print("| data | method | untrained | pretrained | gain | gain at lr 0 | kNN: untrained, pretrained |")
    print("|---|---|---|---|---|---|---|")
    for data in arguments.directories:
        for method in arguments.methods:
            run = arguments.out / f"{data.name}-{method}"
            teacher_settings = [f"teacher={arguments.teacher}"] * (method == "distill")
            scores, baseline = score_with_baseline(
                method, data, run, arguments.duration, teacher_settings + arguments.set
            )
            before, after = (100 * result["linear"]["top1"] for result in (baseline, scores))
            control_gain = "not run"
            if parse_seconds(arguments.control_duration):
                control_run = run.with_name(f"{run.name}-lr0")
                settings = [*teacher_settings, "optimizer.lr=0"]
                control, _ = score_with_baseline(method, data, control_run, arguments.control_duration, settings)
                control_gain = f"{100 * control['linear']['top1'] - before:+.1f}"
            knn = ", ".join(f"{100 * result['knn']['top1']:.1f}" for result in (baseline, scores))
            cells = [
                data.name,
                method,
                f"{before:.1f}",
                f"{after:.1f}",
                f"{after - before:+.1f}",
                control_gain,
            ]
            print(f"| {' | '.join(cells)} | {knn} |", flush=True)


if __name__ == "__main__":
    main()
