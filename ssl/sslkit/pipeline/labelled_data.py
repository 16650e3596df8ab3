"""The labelled samples of `--train` and `--test`, and how they are to be split."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sslkit.config.evaluation import EvaluationConfig
from sslkit.console import logger
from sslkit.curation.duplicates import number_copies
from sslkit.data.labels.targets import Targets, advise_on_log_transform, check_learnable, read_targets
from sslkit.data.sources import Source
from sslkit.distributed.context import get_distributed_context
from sslkit.errors import InputError
from sslkit.evaluation.data_split import DatasetSplit, EvaluationSplits, SplitStrategy
from sslkit.evaluation.results import EncoderResult
from sslkit.training.run_directory import RUN_FORMAT_VERSION


class LabelledData:
    split_strategy: SplitStrategy = "folds"

    def __init__(
        self, sources: Sequence[Source], evaluation_config: EvaluationConfig, format_version: int = RUN_FORMAT_VERSION
    ) -> None:
        """`format_version` is that of a fine-tuning run, which must keep its split when it resumes."""
        self.noun = sources[0].noun
        self.format_version = format_version
        targets = self._read_targets(sources, evaluation_config)
        targets = [split.to_log10() for split in targets] if evaluation_config.log else targets
        advise_on_log_transform(targets[0])
        self.rows = [split.is_labelled.nonzero()[:, 0] for split in targets]
        self.targets = [split[rows] for split, rows in zip(targets, self.rows, strict=True)]
        self.sources = self.get_sources_for(sources)
        self.groups = [source.read_groups(evaluation_config.group) for source in self.sources]
        self._apply_split_setting(evaluation_config)
        for source, rows in zip(sources, self.rows, strict=True):
            if len(rows) < len(source):
                logger.info(
                    f"Leaving out {len(source) - len(rows):,} {self.noun} in {source.location} that have no label."
                )

    def _read_targets(self, sources: Sequence[Source], evaluation_config: EvaluationConfig) -> list[Targets]:
        return read_targets(sources, evaluation_config.target, evaluation_config.task)

    def _apply_split_setting(self, evaluation_config: EvaluationConfig) -> None:
        if evaluation_config.split:
            raise InputError("--split is for molecules, where neither --test nor --group says how to split them.")

    def get_sources_for(self, sources: Sequence[Source]) -> list[Any]:
        """The labelled part of each, which may be read in another encoder's way."""
        return [source.select_subset(rows.numpy()) for source, rows in zip(sources, self.rows, strict=True)]

    def score_baselines(self, splits: EvaluationSplits, probes: list[str]) -> dict[str, EncoderResult]:
        """What users of this kind of sample would otherwise fit, on the same splits."""
        return {}

    def number_copies(self) -> Sequence[Tensor | None]:
        return number_copies(self.sources, get_distributed_context().device)

    def get_classes(self) -> list[str]:
        """Of the tested samples, if they have any."""
        targets = self.targets[-1]
        if targets.task == "multi-label" and len(targets.names) == 1:
            return [f"{'not ' * (not value)}{targets.names[0]}" for value in targets.values[:, 0].tolist()]
        return [targets.names[index] for index in targets.values.tolist()] if targets.task == "classification" else []

    def split(
        self,
        usable: Sequence[np.ndarray],
        hashes: Sequence[Any],
        selected_on: frozenset[int],
        *,
        allow_selected: bool = False,
        single_pass: bool = False,
    ) -> EvaluationSplits:
        """Split each source's `usable` samples, which have those `hashes`. `single_pass` takes one fold of five."""
        # Format version 1 kept only identical samples together.
        all_copies = self.number_copies() if self.format_version > 1 else [None] * len(self.sources)
        splits = [
            DatasetSplit(
                source.location,
                targets[torch.from_numpy(rows)],
                torch.as_tensor(row_hashes),
                groups and [groups[row] for row in rows.tolist()],
                self.noun,
                None if copies is None else copies[rows],
            )
            for source, targets, groups, rows, row_hashes, copies in zip(
                self.sources, self.targets, self.groups, usable, hashes, all_copies, strict=True
            )
        ]
        check_learnable(splits[0].targets, splits[-1].targets, f"the readable {self.noun} of {splits[0].location}")
        return EvaluationSplits(
            splits,
            selected_on,
            allow_selected,
            "one fold" if single_pass and self.split_strategy.endswith("folds") else self.split_strategy,
        )
