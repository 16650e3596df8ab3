"""Labelled molecules, which are split by scaffold."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from sslkit.config.evaluation import EvaluationConfig
from sslkit.data.labels.targets import Targets
from sslkit.data.sources import Source
from sslkit.encoders.joined_encoder import FINGERPRINT_WIDTH
from sslkit.evaluation.data_split import EvaluationSplits, SplitStrategy
from sslkit.evaluation.molecule_features import compute_baseline_features
from sslkit.evaluation.probes.feature_dataset import FeatureDataset
from sslkit.evaluation.results import EncoderResult
from sslkit.pipeline.labelled_data import LabelledData
from sslkit.pipeline.probe_fitting import fit_forest_baseline, fit_probes

_STRATEGIES: dict[str | None, SplitStrategy] = {"scaffold-folds": "folds", "scaffold-repeats": "repeated folds"}


class LabelledMolecules(LabelledData):
    is_split_by_scaffold = False

    def _read_targets(self, sources: Sequence[Source], evaluation_config: EvaluationConfig) -> list[Targets]:
        targets = super()._read_targets(sources, evaluation_config)
        if evaluation_config.task or len(targets[0].names) != 2:
            return targets
        column = str(next(iter(sources[0].read_annotations(evaluation_config.target))))
        return [_to_single_label(split, column) for split in targets]

    def _apply_split_setting(self, evaluation_config: EvaluationConfig) -> None:
        if len(self.sources) > 1 or evaluation_config.group:
            super()._apply_split_setting(evaluation_config)
        elif evaluation_config.split == "random":
            self.groups = [None]
        elif evaluation_config.split or self.groups[0] is None:
            self.is_split_by_scaffold = True
            # Format version 1 left counter-ions in the scaffolds.
            self.groups = [self.sources[0].compute_scaffolds(strip_salts=self.format_version > 1)]
            self.split_strategy = _STRATEGIES.get(evaluation_config.split, "largest first")

    def build_datasets(
        self, matrices: list[Tensor], splits: EvaluationSplits, count_blocks: Sequence[Sequence[int]]
    ) -> list[FeatureDataset]:
        return [
            FeatureDataset(matrix, torch.arange(len(matrix)), targets, groups, count_blocks)
            for matrix, targets, groups in zip(matrices, self.targets, splits.groups, strict=True)
        ]

    def score_baselines(
        self, splits: EvaluationSplits, probes: list[str], curve: bool = False, names: Collection[str] = ("forest",)
    ) -> dict[str, EncoderResult]:
        features = [compute_baseline_features(source, names) for source in self.sources]
        entries = {}
        for name in names:
            folds = splits.apply(
                self.build_datasets([part[name] for part in features], splits, [(0, FINGERPRINT_WIDTH)])
            )
            entries[name] = fit_forest_baseline(folds, probes) if name == "forest" else fit_probes(folds, probes, curve)
        return entries

    def number_copies(self) -> list[Tensor]:
        return [torch.from_numpy(source.compute_parent_identities()) for source in self.sources]

    def split(self, *arguments: Any, **options: Any) -> EvaluationSplits:
        splits = super().split(*arguments, **options)
        if self.is_split_by_scaffold:
            splits.group_names = []  # a table of thousands of scaffolds is of no use
            splits.metadata["split"] = "scaffold"
        return splits


def _to_single_label(targets: Targets, column: str) -> Targets:
    """Assays are imbalanced, so two classes are treated as one label and scored by AUROC."""
    if targets.task != "classification":
        return targets
    name = column if targets.names == ["0", "1"] else f"{column} = {targets.names[1]}"
    return Targets("multi-label", [name], targets.values.double().where(targets.values >= 0, torch.nan)[:, None])
