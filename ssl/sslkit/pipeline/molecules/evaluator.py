"""Probes on molecules, beside the untrained encoder, two kinds of fingerprint and a random forest."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from sslkit.config.evaluation import EvaluationConfig
from sslkit.distributed.context import DistributedContext
from sslkit.encoders.joined_encoder import AnyMoleculeEncoder, build_untrained_copy, list_count_blocks
from sslkit.errors import InputError
from sslkit.evaluation.data_split import collect_selection_hashes
from sslkit.evaluation.molecule_features import extract_molecule_features
from sslkit.evaluation.probes.fitting import get_probe
from sslkit.evaluation.results import EvaluationResult
from sslkit.pipeline.modality import Evaluator
from sslkit.pipeline.molecules.labelled_data import LabelledMolecules
from sslkit.pipeline.probe_fitting import check_probe_limits, fit_probes
from sslkit.prediction.head import fit_head
from sslkit.report.score_tables import FINGERPRINTS

if TYPE_CHECKING:
    from sslkit.data.molecules.source import MoleculeSource


class MoleculeEvaluator(Evaluator):
    reference_names = tuple(FINGERPRINTS.values())

    def __init__(
        self,
        encoders: Sequence[AnyMoleculeEncoder],
        sources: Sequence["MoleculeSource"],
        evaluation_config: EvaluationConfig,
        allow_selected: bool = False,
    ) -> None:
        evaluation_config.readout.check_is_pooled()
        if (
            "sgd" in evaluation_config.probes
            or evaluation_config.task == "segmentation"
            or evaluation_config.ignore is not None
        ):
            raise InputError("The SGD probe and segmentation are for images. To train on molecules, use finetune.")
        self.encoders = list(encoders)
        self.config = evaluation_config
        self.allow_selected = allow_selected
        self.sources = sources
        self.labelled = LabelledMolecules(sources, evaluation_config)
        self.probes = evaluation_config.get_probes(self.labelled.targets[0].task)
        check_probe_limits(self.probes, self.labelled)

    def request_head(self) -> None:
        super().request_head()
        if not self.config.probes:
            self.probes = ["auto"]
            check_probe_limits(self.probes, self.labelled)

    def get_encoder(self, index: int) -> AnyMoleculeEncoder:
        return self.encoders[index]

    def get_test_samples(self, encoder: int) -> tuple["MoleculeSource", list[str]]:
        return self.labelled.sources[-1], self.labelled.get_classes()

    def run(self, baseline_count: int, context: DistributedContext) -> EvaluationResult | None:
        # After the encoders and their untrained baselines come the fixed features.
        sources = self.labelled.sources
        encoders = [*self.encoders, *map(build_untrained_copy, self.encoders[:baseline_count])]
        features = [[extract_molecule_features(encoder, source, context) for source in sources] for encoder in encoders]

        def evaluate() -> EvaluationResult:
            all_indices = [np.arange(len(source)) for source in sources]
            identities = [source.compute_identities() for source in sources]
            selected = collect_selection_hashes(self.encoders)
            splits = self.labelled.split(all_indices, identities, selected, allow_selected=self.allow_selected)
            entries = []
            for encoder, parts in zip(encoders, features, strict=True):
                matrices = [part.values[0].to(context.device) for part in parts if part]
                datasets = self.labelled.build_datasets(matrices, splits, list_count_blocks(encoder))
                entries.append(fit_probes(splits.apply(datasets), self.probes, self.config.curve))
                if self.keeps_head and len(entries) == 1:
                    probe = get_probe(self.probes[0], datasets[0].targets.task)
                    entries[0].head = fit_head(probe, datasets[0], self.config.readout)
            baselines = (
                self.labelled.score_baselines(splits, self.probes, self.config.curve, FINGERPRINTS)
                if baseline_count
                else {}
            )
            references = {name: index for index, name in enumerate(baselines, len(entries))}
            return EvaluationResult(
                [*entries, *baselines.values()], splits.test_groups, splits.group_names, splits.metadata, references
            )

        return context.run_on_main(evaluate)
