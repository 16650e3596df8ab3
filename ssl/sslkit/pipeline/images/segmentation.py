"""Probes whose targets are masks."""

from dataclasses import replace

import torch

from sslkit.config.evaluation import EvaluationConfig
from sslkit.console import logger
from sslkit.curation.duplicates import number_copies
from sslkit.data.labels.masks import MaskClasses, Masks, choose_mask_values, find_images_directory
from sslkit.data.labels.targets import Targets
from sslkit.data.sources import Data, Source
from sslkit.distributed.context import DistributedContext, get_distributed_context
from sslkit.encoders.backbone import choose_unet_levels
from sslkit.encoders.encoder import Encoder
from sslkit.encoders.readout import count_blocks
from sslkit.errors import InputError
from sslkit.evaluation.baseline import build_random_init_baseline
from sslkit.evaluation.data_split import DatasetSplit, EvaluationSplits, SplitStrategy, collect_selection_hashes
from sslkit.evaluation.dense.feature_maps import FeatureMapLoader, MaskedImages
from sslkit.evaluation.dense.heads import fit_linear_head, fit_unet_head
from sslkit.evaluation.metrics import Predictions
from sslkit.evaluation.results import EncoderResult, EvaluationResult
from sslkit.pipeline.images.evaluator import EncoderInputs, check_inputs_fit
from sslkit.pipeline.images.mask_previews import build_mask_grid
from sslkit.pipeline.modality import Evaluator
from sslkit.prediction.head import Head
from sslkit.prediction.mask_scoring import ScoredMasks, calibrate_masks, score_masks
from sslkit.prediction.segmenter import Segmenter
from sslkit.report.gallery import Grid


def find_masked_directories(data: list[Data], evaluation_config: EvaluationConfig) -> list[Data]:
    """The `images` directory of each of `data`. Empty unless the labels are masks."""
    directories: list[Data] = [images for images in map(find_images_directory, data) if images]
    if not (evaluation_config.task == "segmentation" or (directories and evaluation_config.task is None)):
        if evaluation_config.ignore is not None:
            raise InputError("--ignore names values of masks, and these labels are not masks.")
        return []
    if len(directories) < len(data):
        raise InputError("For segmentation, --train and --test must each hold the directories images and masks.")
    if (
        evaluation_config.target
        or evaluation_config.group
        or evaluation_config.split
        or evaluation_config.log
        or "class" in evaluation_config.features
    ):
        raise InputError("The labels are masks, so --target, --group, --split, --log and the class token do not apply.")
    return directories


def open_masks(sources: list[Source]) -> list[Masks]:
    all_masks = [Masks(source) for source in sources]
    for source, masks in zip(sources, all_masks, strict=True):
        if len(masks) < len(source):
            logger.info(f"Leaving out {len(source) - len(masks):,} images in {source.location} that have no mask.")
    return all_masks


def split_masked_images(
    datasets: list[MaskedImages], usable: list[list[int]], selected_on: frozenset[int], strategy: SplitStrategy
) -> tuple[EvaluationSplits, list[tuple[list[int], list[int]]]]:
    """Also return each fold's training and test images."""
    all_copies = number_copies([dataset.source for dataset in datasets], get_distributed_context().device)
    parts = [
        DatasetSplit(
            dataset.source.location,
            Targets("segmentation", dataset.classes.names, torch.zeros(len(images), 1)),
            torch.tensor([dataset.hashes[image] for image in images]),
            None,
            copies=copies[images],
        )
        for dataset, images, copies in zip(datasets, usable, all_copies, strict=True)
    ]
    splits = EvaluationSplits(parts, selected_on, strategy=strategy)
    pairs = [
        ([usable[0][row] for row in train_rows], [usable[-1][row] for row in test_rows])
        for train_rows, test_rows in splits.pairs
    ]
    return splits, pairs


class SegmentationEvaluator(Evaluator):
    """Evaluates image encoders on masks. The constructor checks the masks' names, and rank 0 does all the work."""

    def __init__(self, opened: list[EncoderInputs], evaluation_config: EvaluationConfig) -> None:
        self.inputs = opened
        self.config = evaluation_config
        self.probes = evaluation_config.get_probes("segmentation")
        for encoder, _ in opened:
            evaluation_config.readout.model_copy(update={"features": "patches"}).check(encoder)
        self.masks = open_masks(opened[0][1])
        self.sources = [*opened[0][1], *(masks.files for masks in self.masks)]
        self._tested: list[tuple[Segmenter, MaskedImages, list[int]]] = []  # each entry's first fold

    def draw_masks(self, encoder: int, bands: tuple[str, ...]) -> list[Grid]:
        return [build_mask_grid(*self._tested[encoder], bands)]

    def get_encoder(self, index: int) -> Encoder:
        return self.inputs[index][0]

    def check_readable(self) -> None:
        check_inputs_fit(self.inputs)

    def run(self, baseline_count: int, context: DistributedContext) -> EvaluationResult | None:
        return context.run_on_main(lambda: self._run(baseline_count, context))

    def _run(self, baseline_count: int, context: DistributedContext) -> EvaluationResult:
        choose_mask_values(self.masks)
        classes = MaskClasses(self.masks[0], self.config.ignore)
        candidates = [
            (
                encoder,
                [
                    MaskedImages(*pair, classes).inspect(encoder.spec.preprocessing)
                    for pair in zip(sources, self.masks, strict=True)
                ],
            )
            for encoder, sources in self.inputs
        ]
        candidates += [
            (build_random_init_baseline(candidate.spec, candidate_splits[0].source, context.device), candidate_splits)
            for candidate, candidate_splits in candidates[:baseline_count]
        ]
        datasets = candidates[0][1]
        usable = [
            sorted(set.intersection(*(set(candidate[index].shapes) for _, candidate in candidates)))
            for index in range(len(datasets))
        ]
        selected_on = collect_selection_hashes(encoder for encoder, _ in self.inputs)
        splits, pairs = split_masked_images(datasets, usable, selected_on, "folds")
        entries = [
            self._evaluate_encoder(*candidate, pairs, usable[0] if self.keeps_head and not index else [], context)
            for index, candidate in enumerate(candidates)
        ]
        return EvaluationResult(entries, None, [], splits.metadata)

    def _evaluate_encoder(
        self,
        encoder: Encoder,
        datasets: list[MaskedImages],
        pairs: list[tuple[list[int], list[int]]],
        head_images: list[int],
        context: DistributedContext,
    ) -> EncoderResult:
        """With `head_images`, the result has the first probe's head, fitted on those."""
        entry = EncoderResult()
        last = count_blocks(encoder)
        levels = {"linear": list(range(last - self.config.blocks, last)), "unet": choose_unet_levels(encoder.model)}
        all_levels = sorted({index for name in self.probes for index in levels[name]})
        loader = FeatureMapLoader(datasets[0], encoder, all_levels, context.device)

        def fit_head(name: str, images: list[int]) -> Head:
            regions = datasets[0].list_labelled_regions(images, encoder.spec.preprocessing.tile)
            if name == "linear":
                return Head("segmentation", datasets[0].classes.names, fit_linear_head(loader, regions, levels[name]))
            decoder = fit_unet_head(loader, regions, levels[name], self.config.unet, context)
            return Head("segmentation", datasets[0].classes.names, decoder)

        for name in self.probes:
            scored: list[ScoredMasks] = []
            for train_images, test_images in pairs:
                head = fit_head(name, train_images)
                segmenter = Segmenter(encoder, head, context.device)
                if not (scored or entry.predictions):
                    self._tested.append((segmenter, datasets[-1], test_images))
                scored.append(score_masks(segmenter, datasets[-1], test_images))
            entry.predictions[name] = Predictions.concatenate([part.predictions for part in scored])
            entry.choices[name] = {}
            if head_images and not entry.head:
                head = head if head_images == pairs[-1][0] else fit_head(name, head_images)
                entry.head = replace(head, calibration=calibrate_masks(scored))
        return entry
