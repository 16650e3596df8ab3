"""The set-up of a run on images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice
from math import isclose
from textwrap import shorten
from typing import ClassVar, Self

import numpy as np
from PIL import Image
from torch import Tensor

from sslkit.config.automatic import SMALL_IMAGE_SIZE, resolve_image_recipe
from sslkit.config.presets import choose_preset
from sslkit.config.resume import resolve_resumed_recipe
from sslkit.config.schema import ConfigTree, Recipe, merge_configs, validate_image_recipe
from sslkit.curation.duplicates import number_copies
from sslkit.data.images.decode_options import to_name_list
from sslkit.data.images.standalone import compute_tile_origins
from sslkit.data.images.statistics import DatasetStatistics, check_source_matches_spec, compute_dataset_statistics
from sslkit.data.images.training_images import SampledImages, TrainingImages, TrainingTiles
from sslkit.data.labels.masks import MaskClasses, choose_mask_values, find_images_directory
from sslkit.data.output_guard import check_not_an_input
from sslkit.data.sources import Data
from sslkit.distributed.context import DistributedContext, Hardware
from sslkit.encoders.adaptation import fit_scaling
from sslkit.encoders.backbone import BaseBackbone
from sslkit.encoders.encoder import Encoder, Preprocessing
from sslkit.errors import InputError
from sslkit.evaluation.dense.feature_maps import MaskedImages
from sslkit.evaluation.monitors import ImageMonitor, Monitor, Validation
from sslkit.methods.contract import Method, Views
from sslkit.pipeline.images.builders import build_batch_loader, build_method, decide_compilation
from sslkit.pipeline.images.device_measurements import DeviceMeasurements
from sslkit.pipeline.images.initialization import (
    apply_initial_encoder_settings,
    choose_teacher_sample_count,
    load_initial_image_encoder,
    load_teacher,
)
from sslkit.pipeline.images.inputs import open_once
from sslkit.pipeline.images.mask_previews import draw_masks
from sslkit.pipeline.images.packing_advice import PackingAdvice
from sslkit.pipeline.images.previews import format_summary, sample_views, summarise_images
from sslkit.pipeline.images.segmentation import open_masks
from sslkit.pipeline.images.teacher import TeacherFeatureTargets
from sslkit.pipeline.initialization import compute_weight_sum
from sslkit.pipeline.modality import Preview, RunSetup
from sslkit.report.contact_sheet import (
    PREVIEW_SAMPLE_COUNT,
    choose_display_channels,
    denormalise_view,
    render_contact_sheet,
    transpose_columns,
)
from sslkit.report.gallery import DISPLAYED_SAMPLE_COUNT, Grid, build_view_grid
from sslkit.training.callbacks import SampleTargets, TargetTable
from sslkit.training.run_directory import RunDirectory, create_run_metadata
from sslkit.training.teacher_cache import TeacherTargets
from sslkit.training.trainer import Callback
from sslkit.views.batch_loader import ImageBatchLoader


@dataclass(frozen=True)
class _TileLabels:
    """Each tile has its image's label."""

    labels: Tensor
    tiles_per_image: int

    def __getitem__(self, indices: Tensor) -> Tensor:
        return self.labels[indices // self.tiles_per_image]


@dataclass(frozen=True, kw_only=True)
class ImageRunSetup(RunSetup):
    recipe: Recipe
    statistics: DatasetStatistics
    initial_encoder: Encoder | None = None
    has_fixed_shapes: ClassVar = True

    @cached_property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(**self.metadata["preprocessing"])

    @cached_property
    def samples(self) -> TrainingImages:
        images = TrainingImages(self.source, self.preprocessing)
        if self.preprocessing.tile:
            per_image = self.metadata["data"]["tiles_per_image"]
            images = TrainingTiles(self.source, self.preprocessing, per_image, self.recipe.data.blank)
        used = self.recipe.count_used_samples(len(images))
        return SampledImages(images, used) if used < len(images) else images

    @property
    def choices(self) -> list[str]:
        """What was decided from the data, in words."""
        automatic, reason = choose_preset(self.statistics)
        lines = [
            f"Preset: {self.recipe.preset}, " + (f"because {reason}." if automatic == self.recipe.preset else "as set.")
        ]
        lines.append(f"Input: {self.recipe.image_size} px, {self.statistics.pixels}.")
        levels = self.preprocessing.levels
        if levels and levels.scaling == "dataset":
            ranges = ", ".join(f"{low:.5g} to {high:.5g}" for low, high in zip(levels.low, levels.high, strict=True))
            lines.append(f"Intensity range, per channel: {shorten(ranges, 400)}")
        tile = self.preprocessing.tile
        if self.source.tiles is not None:
            lines.append(f"Tiles: the {len(self.source.tiles):,} of {tile} px that have a labelled pixel.")
        elif tile:
            lines.append(
                f"Tiles: {self.metadata['data']['tiles_per_image']:,} of {tile} px per image, except blank ones."
            )
        if isinstance(self.samples, SampledImages):
            lines.append(f"Subset: {len(self.samples):,} random samples are trained on. --set subset=null takes all.")
        teacher = self.metadata.get("teacher")
        if teacher:
            lines.append(f"Teacher: {self.recipe.teacher}, at {teacher['size']} px.")
        return lines

    def with_initial_encoders(self, init: str | None, context: DistributedContext) -> Self:
        recipe = self.recipe
        start = load_initial_image_encoder(init, recipe.image_size, recipe.backbone) if init else None
        start = start and fit_scaling(start, self.source, recipe.data.scaling, context, recipe.init)
        return replace(
            self, initial_encoder=start, teacher=load_teacher(recipe, self.source, context) if recipe.teacher else None
        )

    def open_validation(self, val: Data, context: DistributedContext) -> Validation:
        if find_images_directory(val):
            raise InputError(f"--val needs a class per image, and {val} holds masks. Score those with sslkit probe.")
        validation = Validation(
            open_once(val, self.preprocessing.reading, context),
            self.recipe.data.target,
            self.recipe.data.group,
            lambda source: context.run_and_broadcast(lambda: number_copies([source], context.device)[0]),
        )
        context.run_and_broadcast(lambda: check_source_matches_spec(validation.source, self.preprocessing))
        return validation

    def build_method(self) -> Method:
        return build_method(self.recipe, self.preprocessing.channels, len(self.samples), self.initial_encoder)

    def should_compile(self, method: Method, context: DistributedContext) -> bool:
        return decide_compilation(self.recipe, method, len(self.samples), context)

    def build_batch_loader(self, method: Method, context: DistributedContext) -> ImageBatchLoader:
        compile = context.device.type == "cuda" and bool(self.recipe.runtime.compile)
        return build_batch_loader(self.recipe, self.samples, self.statistics, method.backbone, context.device, compile)

    def build_targets(self, run: RunDirectory, labels: TargetTable | None) -> SampleTargets:
        tiles_per_image = self.metadata["data"]["tiles_per_image"]
        if isinstance(labels, Tensor) and tiles_per_image > 1:
            labels = _TileLabels(labels, tiles_per_image)
        if not self.recipe.lesson:
            return SampleTargets(labels)
        check_not_an_input(run.targets_directory / "targets.npy", self.source)
        cache = TeacherTargets(run.targets_directory, self.samples, self.recipe.lesson)
        return TeacherFeatureTargets(cache, self.recipe, self._load_teacher)

    def _load_teacher(self, context: DistributedContext) -> Encoder:
        teacher = self.teacher or load_teacher(self.recipe, self.source, context)
        if not isclose(compute_weight_sum(teacher), self.metadata["teacher"]["weight_sum"], rel_tol=1e-6):
            raise InputError(
                f"The teacher {self.recipe.teacher} has changed since this run began. Choose another --out."
            )
        return teacher

    def build_monitor(self, backbone: BaseBackbone, sample_count: int, context: DistributedContext) -> Monitor:
        return ImageMonitor(backbone, self.preprocessing, self.samples, sample_count, self.validation, context)

    def build_callbacks(self) -> list[Callback]:
        measurements = DeviceMeasurements(requires_whole_batch=self.recipe.runtime.cuda_graphs)
        return [measurements, PackingAdvice(self.recipe, self.source, self.statistics)]

    def with_display_bands(self, bands: str | Sequence[int | str] | None) -> Self:
        names = tuple(to_name_list(bands))
        choose_display_channels(self.preprocessing, names)
        return replace(self, display_bands=names)

    def build_preview(self, examined_count: int, has_masks: bool) -> Preview:
        summary = summarise_images(self.source, self.recipe.data.target, examined_count)
        columns, _ = self._sample_views(self.build_method(), PREVIEW_SAMPLE_COUNT)
        sizes = [views[0].width for views in list(columns.values())[1:]]
        fractions = [1, *(size / max(sizes) for size in sizes)]
        if has_masks:
            row_count = len(columns["image"])
            for title, images in zip(("labelled image", "its mask"), self._draw_masks(row_count).values(), strict=True):
                columns[title] = list(islice(cycle(images), row_count))
                fractions.append(1)
        sheet = render_contact_sheet(list(columns), transpose_columns(columns), fractions)
        return Preview(summary, format_summary(summary), sheet)

    def _draw_masks(self, count: int) -> dict[str, list[Image.Image]]:
        (masks,) = open_masks([self.source])
        choose_mask_values([masks])
        images = MaskedImages(self.source, masks, MaskClasses(masks, None)).inspect(self.preprocessing)
        return draw_masks(images, list(images.shapes), self.preprocessing, count, self.display_bands)

    def draw_views(self, run: RunDirectory) -> list[Grid]:
        method = self.build_method()
        checkpoint = run.checkpoints.read_newest() if type(method).illustrate is not Method.illustrate else None
        if checkpoint:
            method.load_state_dict(checkpoint.get_by_prefix("method."))
        columns, views = self._sample_views(method.eval(), DISPLAYED_SAMPLE_COUNT)
        grids = [build_view_grid("Views", "Each column is an image, and what training makes of it.", columns)]
        illustrations = method.illustrate(views)
        if illustrations:
            columns = {
                title: denormalise_view(inputs[:DISPLAYED_SAMPLE_COUNT], self.preprocessing, self.display_bands)
                for title, inputs in illustrations.items()
            }
            grids.append(build_view_grid("The pretext task", "What the trained method does with a view.", columns))
        return grids

    def _sample_views(self, method: Method, count: int) -> tuple[dict[str, list[Image.Image]], Views]:
        return sample_views(
            self.recipe, self.samples, self.statistics, self.preprocessing, method.backbone, count, self.display_bands
        )


def reopen_image_run(
    config: ConfigTree, user_config: ConfigTree, data: Data, run: RunDirectory, context: DistributedContext
) -> ImageRunSetup:
    source = open_once(data, Preprocessing(**config["run"]["preprocessing"]).reading, context)
    recipe = resolve_resumed_recipe(Recipe, config, user_config, source, run.path, context)
    statistics = context.run_and_broadcast(
        lambda: compute_dataset_statistics(source, recipe.data.scaling, full_size=bool(recipe.data.tile))
    )
    setup = ImageRunSetup(recipe=recipe, source=source, statistics=statistics, metadata=config["run"])
    context.run_and_broadcast(lambda: check_source_matches_spec(source, setup.preprocessing))
    return setup


def create_image_run(
    user_config: ConfigTree,
    data: Data,
    initial_encoder: Encoder | None,
    context: DistributedContext,
    hardware: Hardware,
) -> ImageRunSetup:
    images = find_images_directory(data)
    if images:
        raise InputError(f"{data} holds masks too, which would be trained on as images. Give {images}.")
    requested = validate_image_recipe(user_config)
    if initial_encoder:
        user_config = apply_initial_encoder_settings(initial_encoder, user_config)
        requested = validate_image_recipe(user_config)
    source = open_once(data, requested.data.decode_options, context)
    tile = requested.data.tile
    statistics = context.run_and_broadcast(
        lambda: compute_dataset_statistics(source, requested.data.scaling, full_size=bool(tile))
    )
    per_image = (
        max(len(compute_tile_origins(size, tile)) for size in np.unique(statistics.sizes, axis=0).tolist())
        if tile and source.tiles is None
        else 1
    )
    samples = source.count_training_samples(per_image)
    if samples < 2:
        raise InputError(f"Pretraining needs at least 2 images, and {source.location} has 1. data.tile cuts one up.")
    recipe = resolve_image_recipe(user_config, samples, statistics, hardware)
    teacher = load_teacher(recipe, source, context) if recipe.teacher else None
    if teacher and "subset" not in user_config and hardware == context.hardware:
        subset = context.run_and_broadcast(lambda: choose_teacher_sample_count(teacher, recipe, samples, context))
        recipe = (
            resolve_image_recipe(merge_configs(user_config, {"subset": subset}), samples, statistics, hardware)
            if subset < samples
            else recipe
        )
    metadata = context.run_and_broadcast(lambda: create_run_metadata(source, per_image))
    if initial_encoder:
        metadata["init_weight_sum"] = compute_weight_sum(initial_encoder)
        initial_encoder = fit_scaling(initial_encoder, source, recipe.data.scaling, context, recipe.init)
    preprocessing = _build_preprocessing(recipe, statistics, initial_encoder, teacher)
    preprocessing |= {"tile": tile, "reading": source.decode_options}
    metadata["preprocessing"] = Preprocessing(**preprocessing).model_dump(mode="json")
    if teacher:
        metadata["teacher"] = {"size": teacher.spec.preprocessing.size, "weight_sum": compute_weight_sum(teacher)}
    setup = ImageRunSetup(
        recipe=recipe,
        source=source,
        statistics=statistics,
        metadata=metadata,
        initial_encoder=initial_encoder,
        teacher=teacher,
    )
    context.run_and_broadcast(lambda: check_source_matches_spec(source, setup.preprocessing))
    return setup


def _build_preprocessing(
    recipe: Recipe, statistics: DatasetStatistics, initial_encoder: Encoder | None, teacher: Encoder | None
) -> ConfigTree:
    """A teacher reads the images as its student scales them, so the two share their intensity range."""
    if initial_encoder:
        if teacher and teacher.spec.preprocessing.levels != initial_encoder.spec.preprocessing.levels:
            raise InputError(f"--init {recipe.init} and --teacher {recipe.teacher} scale their images differently.")
        return initial_encoder.spec.preprocessing.model_dump()
    input_spec = teacher.spec.preprocessing if teacher and teacher.spec.preprocessing.levels else statistics.input_spec
    # Small and scientific images fill their frame; photographs get the usual 224-of-256 centre crop.
    is_framed = (
        statistics.is_8_bit and recipe.image_size > 2 * SMALL_IMAGE_SIZE and statistics.max_size > recipe.image_size
    )
    crop_pct = 0.875 if is_framed and not recipe.data.tile else 1.0
    return input_spec.model_dump(include={"mean", "std", "levels"}) | {"size": recipe.image_size, "crop_pct": crop_pct}
