"""Molecules as graphs."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from sslkit.config.evaluation import EvaluationConfig, build_evaluation_config
from sslkit.config.loader import Overrides
from sslkit.config.schema import ConfigTree, MoleculeRecipe, merge_configs, validate_recipe
from sslkit.data.sources import Data, Source
from sslkit.distributed.context import DistributedContext, Hardware
from sslkit.encoders.joined_encoder import AnyMoleculeEncoder
from sslkit.encoders.molecule_encoder import MoleculeEncoder
from sslkit.encoders.readout import Readout
from sslkit.errors import InputError
from sslkit.evaluation.features import Features, Network
from sslkit.evaluation.molecule_features import extract_molecule_features
from sslkit.export.contents import Export
from sslkit.export.model_card import ModelDescription, describe_molecule_encoder
from sslkit.export.molecule_export import build_molecule_export
from sslkit.pipeline.encoder_loading import load_molecule_encoder, load_molecule_network
from sslkit.pipeline.finetuning_data import FinetuningRequest
from sslkit.pipeline.modality import AnyEncoder, Evaluator, Modality, RunSetup
from sslkit.pipeline.molecules.evaluator import MoleculeEvaluator
from sslkit.pipeline.molecules.labelled_data import LabelledMolecules
from sslkit.pipeline.molecules.setup import (
    apply_data_overrides,
    apply_initial_encoder_settings,
    create_molecule_run,
    open_molecules_once,
    reopen_molecule_run,
)
from sslkit.prediction.head import Head
from sslkit.report.gallery import MoleculeGallery, Thumbnail
from sslkit.training.run_directory import RunDirectory


class MoleculeModality(Modality):
    name = "molecules"
    gallery_type = MoleculeGallery
    labelled_type = LabelledMolecules

    def validate_config(self, user_config: ConfigTree) -> MoleculeRecipe:
        return validate_recipe(MoleculeRecipe, user_config)

    def recommend_method(
        self, requested: MoleculeRecipe, user_config: ConfigTree, start: MoleculeEncoder | None, hardware: Hardware
    ) -> tuple[ConfigTree, str]:
        return {"method": {"name": "descriptors"}}, "it measured best on molecules"

    def load_initial_encoder(self, user_config: ConfigTree) -> MoleculeEncoder:
        return load_molecule_network(user_config["init"])

    def create_run(
        self,
        user_config: ConfigTree,
        data: Data,
        start: MoleculeEncoder | None,
        context: DistributedContext,
        hardware: Hardware,
    ) -> RunSetup:
        return create_molecule_run(user_config, data, start, context, hardware)

    def reopen_run(
        self, config: ConfigTree, user_config: ConfigTree, data: Data, run: RunDirectory, context: DistributedContext
    ) -> RunSetup:
        return reopen_molecule_run(config, user_config, data, run, context)

    def open_finetuning_data(self, request: FinetuningRequest, context: DistributedContext) -> list[Source]:
        start = request.initial_encoder
        user_config = apply_initial_encoder_settings(start, request.user_config) if start else request.user_config
        settings = validate_recipe(
            MoleculeRecipe, merge_configs(user_config, {"data": (request.saved_config or {}).get("data", {})})
        ).data
        if settings.extra:
            raise InputError("data.extra adds unlabelled molecules, so it is for pretraining.")
        return [open_molecules_once(provided, settings.standardise, context) for provided in request.data]

    def hash_samples(self, source: Any) -> dict[int, int]:
        return dict(enumerate(source.compute_identities()))

    def open_for_embedding(
        self,
        encoder: MoleculeEncoder,
        data: Data,
        readout: Readout,
        per_tile: bool,
        overrides: Overrides,
        context: DistributedContext,
    ) -> tuple[AnyMoleculeEncoder, Source]:
        changed = apply_data_overrides(encoder, overrides)
        readout.check_is_pooled()
        if per_tile:
            raise InputError("--per-tile is for images.")
        return changed, open_molecules_once(data, changed.standardisation, context)

    def extract_features(
        self,
        encoder: MoleculeEncoder,
        source: Any,
        readout: Readout,
        per_tile: bool,
        context: DistributedContext,
        reduce: Network | None = None,
    ) -> Features | None:
        return extract_molecule_features(encoder, source, context, reduce)

    def find_originals(self, source: Any, features: Tensor, threshold: float | None) -> tuple[np.ndarray, np.ndarray]:
        """Other spellings and other salts of one molecule. Close analogues are different samples."""
        _, first, inverse = np.unique(source.compute_parent_identities(), return_index=True, return_inverse=True)
        return first[inverse], np.ones(len(source))

    def parse_query(self, query: Data) -> Data:
        """A string is SMILES unless it names a file."""
        return [query] if isinstance(query, str) and not os.path.exists(os.path.expanduser(query)) else query  # noqa: PTH110, PTH111

    def build_drawer(self, encoder: Any, source: Any) -> Callable[[int], Thumbnail]:
        from sslkit.data.molecules.drawing import draw_molecule

        return lambda index: Thumbnail(draw_molecule(source.get_name(index)), name=source.get_name(index))

    def open_evaluator(
        self,
        encoders: Sequence[AnyEncoder],
        data: list[Data],
        evaluation_config: EvaluationConfig,
        context: DistributedContext,
    ) -> Evaluator:
        changed = [
            apply_data_overrides(load_molecule_encoder(encoder), evaluation_config.data_overrides)
            for encoder in encoders
        ]
        if len({encoder.standardisation for encoder in changed}) > 1:
            raise InputError("These encoders standardise molecules differently. Give all one data.standardise.")
        sources = [open_molecules_once(provided, changed[0].standardisation, context) for provided in data]
        return MoleculeEvaluator(changed, sources, evaluation_config)

    def open_validation_evaluator(
        self, encoders: Sequence[MoleculeEncoder], setups: Sequence[RunSetup], source: Any, options: ConfigTree
    ) -> Evaluator:
        split = None if source.read_groups(options["group"]) else "random"
        return MoleculeEvaluator(
            encoders, [source], build_evaluation_config(options | {"split": split}), allow_selected=True
        )

    def build_export(
        self,
        encoder: MoleculeEncoder,
        format: str | None,
        data: Data | None,
        train: Data | None,
        overrides: Overrides,
        head: Head | None,
        context: DistributedContext,
    ) -> tuple[AnyMoleculeEncoder, Export, ModelDescription]:
        changed = apply_data_overrides(encoder, overrides)
        if format or data is not None:
            option = f"--format {format}" if format else "--data"
            raise InputError(f"{option} is for encoders of images. Without it, sslkit.load_encoder opens the export.")
        return changed, build_molecule_export(changed), describe_molecule_encoder(changed)
