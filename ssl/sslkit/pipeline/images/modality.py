"""Photos and scientific images."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from sslkit.config.automatic import PLAIN_VIT_FAMILIES, has_small_budget
from sslkit.config.evaluation import EvaluationConfig, build_evaluation_config
from sslkit.config.loader import Overrides
from sslkit.config.schema import ConfigTree, Recipe, validate_image_recipe
from sslkit.curation.duplicates import DEFAULT_THRESHOLD, find_originals
from sslkit.curation.thumbnails import compute_thumbnails
from sslkit.data.images.statistics import check_source_matches_spec, count_raster_channels
from sslkit.data.images.training_images import CheckedImages
from sslkit.data.labels.masks import find_images_directory
from sslkit.data.sources import Data, Source
from sslkit.distributed.context import DistributedContext, Hardware
from sslkit.encoders.adaptation import adapt_input_channels
from sslkit.encoders.architectures import get_model_family
from sslkit.encoders.encoder import Encoder
from sslkit.encoders.readout import Readout
from sslkit.encoders.vit_initialization import is_plain_vit
from sslkit.errors import InputError
from sslkit.evaluation.feature_cache import Candidate, load_or_extract_features
from sslkit.evaluation.features import Features, Network, extract_features
from sslkit.evaluation.image_hashes import hash_images
from sslkit.export.contents import Export, verify_export
from sslkit.export.feature_files import Columns
from sslkit.export.formats import EXPORT_FORMATS
from sslkit.export.model_card import ModelDescription, describe_image_encoder
from sslkit.pipeline.finetuning_data import FinetuningData, FinetuningRequest
from sslkit.pipeline.images.evaluator import ImageEvaluator, check_inputs_fit
from sslkit.pipeline.images.finetuning import open_finetuning_images, prepare_mask_finetuning
from sslkit.pipeline.images.initialization import load_initial_image_encoder
from sslkit.pipeline.images.inputs import open_inputs
from sslkit.pipeline.images.mask_writing import write_masks
from sslkit.pipeline.images.segmentation import SegmentationEvaluator, find_masked_directories
from sslkit.pipeline.images.setup import ImageRunSetup, create_image_run, reopen_image_run
from sslkit.pipeline.modality import AnyEncoder, Evaluator, Modality, RunSetup
from sslkit.prediction.head import Head
from sslkit.report.gallery import Gallery, Thumbnail, draw_image
from sslkit.training.run_directory import RunDirectory

_MAX_SMALL_VIEW_SECONDS = 600  # their lead shrinks as a run gets longer


class ImageModality(Modality):
    name = "images"
    gallery_type = Gallery

    def validate_config(self, user_config: ConfigTree) -> Recipe:
        recipe = validate_image_recipe(user_config)
        get_model_family(recipe.backbone.name)
        return recipe

    def recommend_method(
        self, requested: Recipe, user_config: ConfigTree, start: Encoder | None, hardware: Hardware
    ) -> tuple[ConfigTree, str]:
        if requested.teacher:
            return {"method": {"name": "distill"}}, "there is a teacher"
        if start and is_plain_vit(start.model):
            return {"method": {"name": "dinov2"}}, "it improved a published vision transformer when measured"
        if start:
            return {"method": {"name": "simclr"}}, "it learns fastest, and takes any backbone"
        has_default_backbone = requested.fit_to_data and "name" not in user_config.get("backbone", {})
        is_brief = (requested.duration or math.inf) <= _MAX_SMALL_VIEW_SECONDS
        if hardware.device.type == "cpu" and has_default_backbone and is_brief:
            reason = "it measured best in minutes on a CPU, with four half-size views of each image"
            return {"method": {"name": "simclr"}, "small_views": True}, reason
        if has_small_budget(requested, hardware):
            return {"method": {"name": "simclr"}}, "it measured best in short runs"
        if get_model_family(requested.backbone.name) in PLAIN_VIT_FAMILIES:
            return {"method": {"name": "dinov2"}}, "it has the best published results for long runs of a transformer"
        return {"method": {"name": "mocov3"}}, "it has the best published results for long runs of a CNN"

    def load_initial_encoder(self, user_config: ConfigTree) -> Encoder:
        requested = validate_image_recipe(user_config)
        size = requested.image_size if "image_size" in user_config else None
        backbone = requested.backbone if "name" in user_config.get("backbone", {}) else None
        return load_initial_image_encoder(user_config["init"], size, backbone)

    def create_run(
        self,
        user_config: ConfigTree,
        data: Data,
        start: Encoder | None,
        context: DistributedContext,
        hardware: Hardware,
    ) -> RunSetup:
        return create_image_run(user_config, data, start, context, hardware)

    def reopen_run(
        self, config: ConfigTree, user_config: ConfigTree, data: Data, run: RunDirectory, context: DistributedContext
    ) -> RunSetup:
        return reopen_image_run(config, user_config, data, run, context)

    def open_finetuning_data(self, request: FinetuningRequest, context: DistributedContext) -> list[Source]:
        return open_finetuning_images(request, request.data, context)

    def prepare_mask_finetuning(self, request: FinetuningRequest, context: DistributedContext) -> FinetuningData | None:
        directories = find_masked_directories(request.data, request.evaluation_config)
        return prepare_mask_finetuning(request, directories, context) if directories else None

    def hash_samples(self, source: Source) -> dict[int, int]:
        return hash_images(source)

    def open_for_embedding(
        self,
        encoder: Encoder,
        data: Data,
        readout: Readout,
        per_tile: bool,
        overrides: Overrides,
        context: DistributedContext,
    ) -> tuple[Encoder, Source]:
        encoder, (source,) = open_inputs(encoder, [data], overrides, context)
        if per_tile and not encoder.spec.preprocessing.tile:
            raise InputError("--per-tile needs a tile size, and this encoder has none. Add --set data.tile=PIXELS.")
        readout.check(encoder)
        context.run_and_broadcast(lambda: check_source_matches_spec(source, encoder.spec.preprocessing, strict=False))
        return encoder, source

    def count_raster_channels(self, encoder: Encoder, source: Source) -> int | None:
        return None if encoder.spec.preprocessing.levels else count_raster_channels(source)

    def restrict_to_trained_kind(
        self, encoder: Encoder, head: Head, source: Source, context: DistributedContext
    ) -> Source:
        checked = CheckedImages(source, encoder.spec.preprocessing, head.raster_channels)
        context.run_and_broadcast(lambda: check_source_matches_spec(checked, encoder.spec.preprocessing, strict=False))
        return checked

    def extract_features(
        self,
        encoder: Encoder,
        source: Source,
        readout: Readout,
        per_tile: bool,
        context: DistributedContext,
        reduce: Network | None = None,
    ) -> Features | None:
        return extract_features([encoder], readout, source, context, per_tile=per_tile, reduce=reduce)

    def load_or_extract_features(
        self, encoder: Encoder, source: Source, context: DistributedContext
    ) -> Features | None:
        stamp = context.run_and_broadcast(source.compute_stamp)
        return next(
            iter(load_or_extract_features([Candidate.from_encoder(encoder)], Readout(), source, stamp, context)), None
        )

    def list_tiles(self, encoder: Encoder, source: Source) -> Source:
        from sslkit.data.formats.selections import list_tiles

        assert encoder.spec.preprocessing.tile is not None
        return list_tiles(source, encoder.spec.preprocessing.tile)

    def find_originals(
        self, source: Source, features: Tensor, threshold: float | None
    ) -> tuple[np.ndarray, np.ndarray]:
        def count_pixels(indices: list[int]) -> list[int]:
            return [math.prod(source.open_raster(index).shape) for index in indices]

        return find_originals(compute_thumbnails(source), features, count_pixels, threshold or DEFAULT_THRESHOLD)

    def build_drawer(self, encoder: Encoder, source: Source) -> Callable[[int], Thumbnail]:
        return partial(draw_image, source, encoder.spec.preprocessing)

    def write_masks(
        self, encoder: Encoder, head: Head, source: Source, output: Path, confidence: bool, context: DistributedContext
    ) -> Columns:
        return write_masks(encoder, head, source, output, confidence, context)

    def open_evaluator(
        self,
        encoders: Sequence[AnyEncoder],
        data: list[Data],
        evaluation_config: EvaluationConfig,
        context: DistributedContext,
    ) -> Evaluator:
        directories = find_masked_directories(data, evaluation_config)
        data = directories or data
        opened = [open_inputs(encoder, data, evaluation_config.data_overrides, context) for encoder in encoders]
        if len({tuple(map(len, sources)) for _, sources in opened}) > 1:
            raise InputError("These encoders join the files into different images. Give all one data.channel_pattern.")
        return (
            SegmentationEvaluator(opened, evaluation_config)
            if directories
            else ImageEvaluator(opened, evaluation_config)
        )

    def open_validation_evaluator(
        self, encoders: Sequence[Encoder], setups: Sequence[ImageRunSetup], source: Source, options: ConfigTree
    ) -> Evaluator | None:
        if len({setup.preprocessing.reading for setup in setups}) > 1:
            return None
        return ImageEvaluator(
            [(encoder, [source]) for encoder in encoders], build_evaluation_config(options), allow_selected=True
        )

    def build_export(
        self,
        encoder: Encoder,
        format: str | None,
        data: Data | None,
        train: Data | None,
        overrides: Overrides,
        head: Head | None,
        context: DistributedContext,
    ) -> tuple[Encoder, Export, ModelDescription]:
        paths = [find_images_directory(provided) or provided for provided in (data, train) if provided is not None]
        encoder, sources = open_inputs(encoder, paths, overrides, context)
        if data is not None:
            encoder = adapt_input_channels(encoder, sources[0], "dataset", context)
        check_inputs_fit([(encoder, sources)])
        format = format or ("onnx" if encoder.spec.architecture.is_custom else "timm")
        export = EXPORT_FORMATS[format](encoder.cpu(), head).with_preprocessing(encoder.spec.preprocessing)
        verify_export(export, encoder, head)
        return encoder, export, describe_image_encoder(encoder)
