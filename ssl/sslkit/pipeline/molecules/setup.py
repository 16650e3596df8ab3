"""The set-up of a run on molecules."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self, cast

import numpy as np
import torch
from PIL import Image

from sslkit.config.automatic_molecules import resolve_molecule_recipe
from sslkit.config.loader import Overrides, parse_overrides
from sslkit.config.resume import resolve_resumed_recipe
from sslkit.config.schema import (
    ConfigTree,
    MoleculeDataSettings,
    MoleculeFileSettings,
    MoleculeRecipe,
    merge_configs,
    validate_recipe,
    validate_settings,
)
from sslkit.data.graphs import Standardisation
from sslkit.data.opening import open_molecules
from sslkit.data.sampler import SampleOrder, sample_indices
from sslkit.data.sources import Data
from sslkit.data.workers import choose_worker_count
from sslkit.distributed.context import DistributedContext, Hardware
from sslkit.encoders.backbone import BaseBackbone
from sslkit.encoders.joined_encoder import AnyMoleculeEncoder
from sslkit.encoders.molecule_encoder import GraphBackbone, MoleculeEncoder
from sslkit.errors import InputError
from sslkit.evaluation.molecule_features import MoleculeMonitor
from sslkit.evaluation.monitors import Monitor, Validation
from sslkit.methods.contract import Method
from sslkit.pipeline.builders import create_method
from sslkit.pipeline.encoder_loading import load_molecule_network
from sslkit.pipeline.initialization import apply_fixed_settings, compute_weight_sum
from sslkit.pipeline.modality import Preview, RunSetup
from sslkit.report.contact_sheet import PREVIEW_SAMPLE_COUNT, render_contact_sheet, transpose_columns
from sslkit.report.gallery import DISPLAYED_SAMPLE_COUNT, Grid, build_view_grid
from sslkit.settings import flatten_config
from sslkit.training.callbacks import SampleTargets, TargetTable
from sslkit.training.run_directory import RunDirectory, create_run_metadata
from sslkit.training.trainer import BatchLoader, Trainer
from sslkit.views.graph_views import GraphBatchLoader

if TYPE_CHECKING:
    from sslkit.data.molecules.source import MoleculeSource

_MAX_REPEATS = 50  # of data.extra
_MAX_WORKERS = 4  # each makes views for tens of thousands of molecules a second


_DRAWING_SIZE = 200  # pixels


def open_molecules_once(data: Data, standardisation: Standardisation, context: DistributedContext) -> "MoleculeSource":
    """One process featurises a file, and the others map its cache."""
    return context.run_main_first(lambda: open_molecules(data, standardisation))


def apply_data_overrides(encoder: AnyMoleculeEncoder, overrides: Overrides) -> AnyMoleculeEncoder:
    settings = flatten_config(parse_overrides(overrides))
    others = [name for name in settings if name != "data.standardise"]
    if others:
        raise InputError(f"The setting {others[0]} is for images, and this is an encoder of molecules.")
    if not settings:
        return encoder
    changed = copy(encoder)
    changed.standardisation = validate_settings(
        MoleculeFileSettings, {"standardise": settings["data.standardise"]}
    ).standardise
    return changed


def apply_initial_encoder_settings(start: MoleculeEncoder, user_config: ConfigTree) -> ConfigTree:
    user_config = merge_configs({"data": {"standardise": start.standardisation}}, user_config)
    return apply_fixed_settings(user_config, {"backbone": start.architecture.model_dump()})


def _open_training_data(data: Data, settings: MoleculeDataSettings, context: DistributedContext) -> "MoleculeSource":
    source = open_molecules_once(data, settings.standardise, context)
    if not settings.extra:
        return source
    others = [open_molecules_once(path, settings.standardise, context) for path in settings.extra]
    repeats = settings.extra_share / (1 - settings.extra_share) * len(source) / sum(map(len, others))
    return source.append(others, max(1, min(_MAX_REPEATS, round(repeats))))


class _ChemicalTargets(SampleTargets):
    def __init__(self, source: "MoleculeSource", labels: TargetTable | None) -> None:
        super().__init__(labels)
        self._source = source

    @contextmanager
    def activate(self, trainer: Trainer, loader: BatchLoader) -> Iterator[None]:
        for name in cast(Method, trainer.method).chemical_targets:
            values = trainer.context.run_main_first(partial(self._source.compute_chemical_targets, name))
            self.tables[name] = torch.from_numpy(values)
        yield


@dataclass(frozen=True)
class MoleculeRunSetup(RunSetup):
    recipe: MoleculeRecipe
    source: "MoleculeSource"

    @cached_property
    def samples(self) -> "MoleculeSource":
        used = self.recipe.count_used_samples(len(self.source))
        return (
            self.source.select_subset(np.sort(sample_indices(len(self.source), used)))
            if used < len(self.source)
            else self.source
        )

    @property
    def choices(self) -> list[str]:
        sizes = self.samples.count_atoms()
        return [f"Molecules: {sizes.min()} to {sizes.max()} atoms, {sizes.mean():.1f} on average."]

    def with_initial_encoders(self, init: str | None, context: DistributedContext) -> Self:
        return replace(self, initial_encoder=load_molecule_network(init)) if init else self

    def open_validation(self, val: Data, context: DistributedContext) -> Validation:
        return Validation(
            open_molecules_once(val, self.recipe.data.standardise, context),
            self.recipe.data.target,
            self.recipe.data.group,
            lambda source: torch.from_numpy(source.compute_parent_identities()),
        )

    def build_method(self) -> Method:
        return create_method(
            self.recipe, partial(GraphBackbone, self.recipe.backbone), len(self.samples), self.initial_encoder
        )

    def build_targets(self, run: RunDirectory, labels: TargetTable | None) -> SampleTargets:
        return _ChemicalTargets(self.samples, labels)

    def build_monitor(self, backbone: BaseBackbone, sample_count: int, context: DistributedContext) -> Monitor:
        return MoleculeMonitor(backbone, self.samples, sample_count, self.validation, context)

    def build_preview(self, examined_count: int, has_masks: bool) -> Preview:
        self.build_method()
        sizes = sorted(self.source.count_atoms().tolist())
        unreadable = {f"line {line}": reason for line, reason in self.source.unparsable.items()}
        summary = {
            "molecules": len(sizes),
            "sizes": {"smallest": sizes[0], "median": sizes[len(sizes) // 2], "largest": sizes[-1]},
            "unreadable": unreadable,
        }
        columns = self._draw_columns(PREVIEW_SAMPLE_COUNT)
        sheet = render_contact_sheet(list(columns), transpose_columns(columns), [1] * len(columns), _DRAWING_SIZE)
        return Preview(
            summary, [f"{len(sizes):,} molecules, and {len(unreadable):,} lines that cannot be read."], sheet
        )

    def draw_views(self, run: RunDirectory) -> list[Grid]:
        note = "Each column is a molecule, and what training makes of it. Masked atoms show as *."
        return [replace(build_view_grid("Views", note, self._draw_columns(DISPLAYED_SAMPLE_COUNT)), are_drawings=True)]

    def _draw_columns(self, count: int) -> dict[str, list[Image.Image]]:
        """Titled columns of drawings, the originals first."""
        from sslkit.data.molecules.drawing import draw_graph_view, draw_molecule

        loader = self._build_loader_for_device(torch.device("cpu"))
        samples = loader.build_batch(range(min(count, self.recipe.batch_size)), 0)
        columns = {"molecule": [draw_molecule(self.samples.get_name(index)) for index in samples.indices.tolist()]}
        for name, group in samples.groups.items():
            for number in range(group.count):
                rows = range(number, len(group.inputs), group.count)
                columns[f"{name} {number + 1}"] = [draw_graph_view(group.inputs[row : row + 1]) for row in rows]
        return columns

    def build_batch_loader(self, method: Method, context: DistributedContext) -> GraphBatchLoader:
        return replace(self._build_loader_for_device(context.device), derive_views=method.derive_views)

    def _build_loader_for_device(self, device: torch.device) -> GraphBatchLoader:
        recipe = self.recipe
        workers = recipe.runtime.workers
        if workers is None:
            workers = 0 if device.type == "cpu" else min(choose_worker_count(), _MAX_WORKERS)
        order = SampleOrder(len(self.samples), recipe.batch_size, recipe.seed)
        return GraphBatchLoader(self.samples, recipe.groups, order, device, workers)


def create_molecule_run(
    user_config: ConfigTree, data: Data, start: MoleculeEncoder | None, context: DistributedContext, hardware: Hardware
) -> MoleculeRunSetup:
    if start:
        user_config = apply_initial_encoder_settings(start, user_config)
    source = _open_training_data(data, validate_recipe(MoleculeRecipe, user_config).data, context)
    if len(source) < 2:
        raise InputError(f"Training needs at least 2 molecules, and {source.location} has 1.")
    recipe = resolve_molecule_recipe(user_config, len(source), hardware)
    metadata = context.run_and_broadcast(lambda: create_run_metadata(source))
    if start:
        metadata["init_weight_sum"] = compute_weight_sum(start)
    return MoleculeRunSetup(recipe, source, metadata, initial_encoder=start)


def reopen_molecule_run(
    config: ConfigTree, user_config: ConfigTree, data: Data, run: RunDirectory, context: DistributedContext
) -> MoleculeRunSetup:
    source = _open_training_data(data, validate_settings(MoleculeDataSettings, config.get("data", {})), context)
    return MoleculeRunSetup(
        resolve_resumed_recipe(MoleculeRecipe, config, user_config, source, run.path, context), source, config["run"]
    )
