"""Scores molecule encoders and predictors on MoleculeNet, in five scaffold folds.

    python evaluation/benchmarks/molecule_benchmark.py frozen moleculenet RUN
    python evaluation/benchmarks/molecule_benchmark.py finetune moleculenet RUN scratch --out runs/molecules

`moleculenet` holds bbbp.csv, bace.csv, esol.csv and tox21.csv. With `--tuning`, only the molecules of each set's first
training fold are used.
"""

import argparse
import logging
import shutil
import sys
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
import yaml

import sslkit
from sslkit.config.evaluation import build_evaluation_config
from sslkit.data.opening import open_molecules
from sslkit.data.sources import Source
from sslkit.encoders.joined_encoder import build_untrained_copy, list_count_blocks
from sslkit.evaluation.data_split import EvaluationSplits
from sslkit.evaluation.results import EncoderResult, EvaluationResult
from sslkit.pipeline.molecules.labelled_data import LabelledMolecules
from sslkit.pipeline.probe_fitting import fit_probes

SUITE = yaml.safe_load((Path(__file__).parents[1] / "suites/moleculenet.yaml").read_text())["datasets"]


def split_by_scaffold(source: Source, target: str) -> tuple[LabelledMolecules, EvaluationSplits]:
    labelled = LabelledMolecules([source], build_evaluation_config({"target": target, "split": "scaffold-folds"}))
    (molecules,) = labelled.sources
    return labelled, labelled.split([np.arange(len(molecules))], [molecules.compute_identities()], frozenset())


def list_folds(source: Source, target: str) -> list[tuple[Source, Source]]:
    labelled, splits = split_by_scaffold(source, target)
    (molecules,) = labelled.sources
    return [
        (molecules.select_subset(train.numpy()), molecules.select_subset(test.numpy())) for train, test in splits.pairs
    ]


def get_score(scores: dict) -> float:
    return scores.get("auroc") or scores["rmse"]


def score_frozen(source: Source, target: str, arguments: argparse.Namespace) -> dict[str, str]:
    """Each score, and its paired differences from the first two rows."""
    labelled, splits = split_by_scaffold(source, target)
    encoders = {name: sslkit.load_encoder(name) for name in arguments.encoders}
    rows = [(f"{name}, linear", encoder, "linear") for name, encoder in encoders.items()]
    if arguments.baseline:
        first = arguments.encoders[0]
        rows.insert(0, ("random forest", sslkit.load_encoder("morgan+rdkit-descriptors"), "forest"))
        rows.insert(1, ("untrained, linear", build_untrained_copy(encoders[first]), "linear"))
        rows.append((f"{first}, auto", encoders[first], "auto"))
        rows.append((f"{first}+morgan, auto", sslkit.load_encoder(f"{first}+morgan"), "auto"))
    entries = []
    for title, encoder, probe in rows:
        print(f"{source.location}: {title}", file=sys.stderr, flush=True)
        features = torch.from_numpy(sslkit.embed(encoder, labelled.sources[0]).features)
        datasets = labelled.build_datasets([features], splits, list_count_blocks(encoder))
        predictions = fit_probes(splits.apply(datasets), [probe], curve=False).predictions[probe]
        entries.append(EncoderResult({"probe": predictions}, {"probe": {}}))
    result = EvaluationResult(entries, splits.test_groups, [], splits.metadata)
    cells = {}
    for index, (title, _, _) in enumerate(rows):
        gaps = [result.estimate_differences(index, other)["probe"]["interval"] for other in range(min(2, index))]
        intervals = "".join(" ({:+.3f} to {:+.3f})".format(*gap) for gap in gaps)
        cells[title] = f"{get_score(result.summarise_scores(index)['probe']):.3f}{intervals}"
    return cells


def score_finetuned(source: Source, target: str, arguments: argparse.Namespace) -> dict[str, str]:
    """The mean over the folds."""
    cells = {}
    for encoder in arguments.encoders:
        scores = []
        for train, test in list_folds(source, target)[: arguments.folds]:
            shutil.rmtree(arguments.out / "fold", ignore_errors=True)
            settings = ["runtime.report=false", "runtime.evaluations=1", *arguments.set]
            options = {"target": target, "ensemble": arguments.ensemble, "baseline": False, "set": settings}
            scores.append(
                get_score(sslkit.finetune(encoder, train, test, out=arguments.out / "fold", **options)["finetuned"])
            )
        cells[encoder] = f"{fmean(scores):.3f} ({' '.join(f'{score:.3f}' for score in scores)})"
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurement", choices=["frozen", "finetune"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("encoders", nargs="+")
    parser.add_argument("--datasets", nargs="+", default=list(SUITE))
    parser.add_argument("--baseline", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--folds", type=int, default=5, help="how many of them to fine-tune on")
    parser.add_argument("--ensemble", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("runs/molecules"))
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="as for finetune")
    arguments = parser.parse_args()
    logging.getLogger("sslkit").setLevel(logging.ERROR)
    columns = {}
    for name in arguments.datasets:
        source = open_molecules(arguments.directory / SUITE[name]["train"])
        target = SUITE[name]["target"]
        source = list_folds(source, target)[0][0] if arguments.tuning else source
        columns[name] = (score_frozen if arguments.measurement == "frozen" else score_finetuned)(
            source, target, arguments
        )
    print(f"| | {' | '.join(columns)} |")
    for row in columns[arguments.datasets[0]]:
        print(f"| {row} | {' | '.join(cells[row] for cells in columns.values())} |")


if __name__ == "__main__":
    main()
