"""Evaluates image encoders on image-level labels."""

from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch

from sslkit.config.evaluation import EvaluationConfig
from sslkit.data.images.statistics import check_source_matches_spec
from sslkit.data.labels.targets import Targets
from sslkit.data.sources import Source, Subset
from sslkit.distributed.context import DistributedContext
from sslkit.encoders.encoder import Encoder
from sslkit.errors import InputError
from sslkit.evaluation.data_split import EvaluationSplits, collect_selection_hashes
from sslkit.evaluation.feature_cache import Candidate, load_or_extract_features
from sslkit.evaluation.features import Features
from sslkit.evaluation.probes.feature_dataset import FeatureDataset
from sslkit.evaluation.probes.fitting import get_probe
from sslkit.evaluation.results import EncoderResult, EvaluationResult
from sslkit.evaluation.sgd_probe import fit_sgd_probe
from sslkit.pipeline.labelled_data import LabelledData
from sslkit.pipeline.modality import Evaluator
from sslkit.pipeline.probe_fitting import check_probe_limits, fit_probes
from sslkit.prediction.head import build_head, fit_head

EncoderInputs = tuple[Encoder, list[Source]]


def check_inputs_fit(opened: list[EncoderInputs]) -> None:
    for encoder, sources in opened:
        for source in sources:
            check_source_matches_spec(source, encoder.spec.preprocessing, strict=False)


@dataclass(frozen=True)
class _EncoderFeatures:
    candidate: Candidate
    train: Source
    stamp: str | None
    features: list[Features]  # per split, on the first process


class ImageEvaluator(Evaluator):
    def __init__(
        self, opened: list[EncoderInputs], evaluation_config: EvaluationConfig, allow_selected: bool = False
    ) -> None:
        """With `allow_selected`, images that selected an encoder are tested too, and counted in the metadata."""
        self.allow_selected = allow_selected
        self.inputs = opened
        self.config = evaluation_config
        sources = opened[0][1]
        self.sources = sources
        self.labelled = LabelledData(sources, evaluation_config)
        self.probes = evaluation_config.get_probes(self.labelled.targets[0].task)
        for encoder, _ in opened:
            evaluation_config.readout.check(encoder)
            if "sgd" in self.probes and (len(sources) == 1 or encoder.spec.preprocessing.tile):
                raise InputError("The SGD probe needs --test, and an encoder of whole images, not of tiles.")
        check_probe_limits(self.probes, self.labelled)

    def get_encoder(self, index: int) -> Encoder:
        return self.inputs[index][0]

    def check_readable(self) -> None:
        check_inputs_fit(self.inputs)

    def get_test_samples(self, encoder: int) -> tuple[Source, list[str]]:
        """The tested images as that encoder reads them, and their classes if they have any."""
        return self.labelled.get_sources_for(self.inputs[encoder][1])[-1], self.labelled.get_classes()

    def run(self, baseline_count: int, context: DistributedContext) -> EvaluationResult | None:
        # The base class documents the order of the entries.
        embedded = [self._embed(*inputs, index < baseline_count, context) for index, inputs in enumerate(self.inputs)]
        candidates = [pair[0] for pair in embedded] + [pair[1] for pair in embedded[:baseline_count]]
        usable = [
            reduce(np.intersect1d, [features.origins[:, 0] for features in split_features])
            for split_features in zip(*(candidate.features for candidate in candidates), strict=True)
        ]
        splits = context.run_on_main(lambda: self._split(candidates[0].features, usable))
        entries = [
            self._evaluate_encoder(candidate, usable, splits, self.keeps_head and not index, context)
            for index, candidate in enumerate(candidates)
        ]
        return EvaluationResult(entries, splits.test_groups, splits.group_names, splits.metadata) if splits else None

    def _embed(
        self, encoder: Encoder, sources: list[Source], baseline: bool, context: DistributedContext
    ) -> list[_EncoderFeatures]:
        splits = self.labelled.get_sources_for(sources)
        stamps = context.run_and_broadcast(lambda: [split.compute_stamp() for split in splits])
        candidates = [Candidate.from_encoder(encoder)]
        if baseline:
            candidates.append(Candidate.from_random_init(encoder.spec, splits[0], stamps[0], context.device))
        found = [
            load_or_extract_features(candidates, self.config.readout, *pair, context)
            for pair in zip(splits, stamps, strict=True)
        ]
        return [
            _EncoderFeatures(candidate, splits[0], stamps[0], [split[index] for split in found if split])
            for index, candidate in enumerate(candidates)
        ]

    def _split(self, features: list[Features], usable: list[np.ndarray]) -> EvaluationSplits:
        hashes = [
            found.origins[np.searchsorted(found.origins[:, 0], rows), 3]
            for found, rows in zip(features, usable, strict=True)
        ]
        selected = collect_selection_hashes(encoder for encoder, _ in self.inputs)
        return self.labelled.split(usable, hashes, selected, allow_selected=self.allow_selected)

    def _evaluate_encoder(
        self,
        candidate: _EncoderFeatures,
        usable: list[np.ndarray],
        evaluation_splits: EvaluationSplits | None,
        keeps_head: bool,
        context: DistributedContext,
    ) -> EncoderResult:
        def build_dataset(index: int, found: Features) -> FeatureDataset:
            assert evaluation_splits is not None
            rows = torch.from_numpy(np.searchsorted(found.origins[:, 0], usable[index]))
            targets: Targets = self.labelled.targets[index][torch.from_numpy(usable[index])]
            return FeatureDataset(found.values[0].to(context.device), rows, targets, evaluation_splits.groups[index])

        datasets = [build_dataset(index, found) for index, found in enumerate(candidate.features)]
        splits = evaluation_splits.apply(datasets) if evaluation_splits else []
        entry = context.run_on_main(lambda: fit_probes(splits, self.probes, self.config.curve)) or EncoderResult()
        if "sgd" in self.probes:
            images = Subset(candidate.train, context.run_and_broadcast(lambda: candidate.features[0].origins[:, 0]))
            evaluation_config = self.config
            split = splits[0] if splits else None
            found = fit_sgd_probe(
                candidate.candidate,
                evaluation_config.readout,
                images,
                candidate.stamp,
                split,
                evaluation_config.sgd,
                context,
            )
            if found and split:
                entry.predictions["sgd"] = found.fit.evaluate(split[1])
                entry.choices["sgd"] = {"lr": found.lr}
                if keeps_head and self.probes[0] == "sgd":
                    entry.head = build_head(found.fit, split[0], [(found.fit, found.held_out)], self.config.readout)
        if keeps_head and self.probes[0] != "sgd":
            entry.head = context.run_on_main(
                lambda: fit_head(get_probe(self.probes[0], datasets[0].targets.task), datasets[0], self.config.readout)
            )
        return entry
