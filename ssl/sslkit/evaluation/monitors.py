"""Measures an encoder while it trains."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sslkit.data.images.decode_options import DecodeError
from sslkit.data.images.standalone import resize_and_crop
from sslkit.data.images.training_images import TrainingImages
from sslkit.data.labels.columns import UNLABELLED
from sslkit.data.labels.targets import Targets
from sslkit.data.sampler import sample_indices
from sslkit.data.skipping import SkippedSamples
from sslkit.data.sources import Source, compute_stamp
from sslkit.distributed.context import DistributedContext
from sslkit.encoders.backbone import BaseBackbone
from sslkit.encoders.encoder import Preprocessing
from sslkit.errors import InputError, TrainingError
from sslkit.evaluation.features import Features, average_tiles, compute_features
from sslkit.evaluation.image_loading import load_images
from sslkit.evaluation.probes.knn import predict_knn
from sslkit.evaluation.splits import assign_folds, assign_stratified_folds
from sslkit.training.collapse import compute_feature_health
from sslkit.training.run_directory import MetricsRecord

MAX_VALIDATION_IMAGES = 5000


class Validation:
    """A labelled set, capped and split once into the references and the queries of a kNN classifier.

    A group's samples are all references or all queries, and so are near-duplicates where there are no groups.
    """

    def __init__(
        self,
        source: Source,
        target: str | None = None,
        group_columns: Sequence[str] = (),
        number_copies: Callable[[Any], Tensor] = lambda source: torch.arange(len(source)),
    ) -> None:
        names = np.array(source.read_labels(target))
        labelled = np.flatnonzero(names != UNLABELLED)
        self.source = source
        self.indices = sorted(labelled[sample_indices(len(labelled), MAX_VALIDATION_IMAGES)].tolist())
        classes, numbers = np.unique(names[self.indices], return_inverse=True)
        self.labels = torch.from_numpy(numbers)
        self.group_columns = tuple(group_columns)
        groups = source.read_groups(group_columns)
        copies = number_copies(source.select_subset(np.array(self.indices, np.int64))).tolist() if self.indices else []
        if groups or len(set(copies)) < len(copies):
            # A sample without a group is in one with its copies.
            keys = [
                f"group {groups[index]}" if groups and groups[index] else f"sample {copy}"
                for index, copy in zip(self.indices, copies, strict=True)
            ]
            numbered = torch.from_numpy(np.unique(keys, return_inverse=True)[1])
            folds = assign_folds(Targets("classification", classes.tolist(), self.labels), numbered)
        if not groups and (len(set(copies)) == len(copies) or folds.max() < 1):  # too few distinct samples to split
            folds = assign_stratified_folds(self.labels)
        self.is_query = (folds == 1) | (folds == 3)  # never two in a row, so every class keeps a reference
        if len(classes) < 2 or not self.is_query.any():
            units = "groups" if groups else source.noun
            raise InputError(f"--val needs 2 classes or more, and 2 {units} in one. {source.location} has fewer.")

    def compute_digest(self) -> str:
        """Of the labels, the split and sampled content."""
        content = (self.source.compute_content_digest() or "").encode()
        return compute_stamp([], content, self.labels.numpy().tobytes(), self.is_query.numpy().tobytes())[:16]

    def compute_accuracy(self, indices: list[int], features: Tensor) -> float:
        """From the features of those of `self.indices` that could be read."""
        rows = torch.from_numpy(np.searchsorted(self.indices, indices))
        labels = self.labels[rows]
        is_query = self.is_query[rows]
        if is_query.all() or not is_query.any():
            raise InputError(f"Too few images in {self.source.location} can be read for --val.")
        predicted = predict_knn(features[~is_query], labels[~is_query], features[is_query])
        return float((predicted == labels[is_query]).double().mean())


class Monitor(ABC):
    """Embeds fixed, unaugmented samples with the backbone as it stands. Each process takes a part."""

    def __init__(self, backbone: BaseBackbone, validation: Validation | None, context: DistributedContext) -> None:
        self.backbone = backbone
        self.validation = validation
        self.context = context

    @abstractmethod
    def _extract_monitored_features(self) -> list[Tensor]: ...

    @abstractmethod
    def _extract_validation_features(self, indices: list[int], hashed: bool) -> Generator[Features]: ...

    def _select_shard(self, indices: list[int]) -> list[int]:
        return [indices[row] for row in self.context.get_shard_range(len(indices))]

    def measure_health(self) -> MetricsRecord:
        parts = [part for parts in self.context.run_and_all_gather(self._extract_monitored_features) for part in parts]
        features = torch.cat(parts) if parts else torch.zeros(1, self.backbone.width)
        if not features.isfinite().all():
            raise TrainingError("The encoder's features are not finite, so this step was not saved.")
        return compute_feature_health(features)

    def score(self, should_stop: Callable[[], bool], hashed: bool) -> tuple[float, list[int]] | None:
        """kNN accuracy, and the samples' hashes. None without a validation set, or if `should_stop` interrupts it."""
        validation = self.validation
        if not validation:
            return None

        def extract_local_features() -> list[Features]:
            with closing(self._extract_validation_features(self._select_shard(validation.indices), hashed)) as batches:
                return list(takewhile(lambda _: not should_stop(), batches))

        features = Features.concatenate(
            [part for parts in self.context.run_and_all_gather(extract_local_features) for part in parts]
        )
        if self.context.any(should_stop())[0]:
            return None
        return validation.compute_accuracy(features.indices, features.values[0]), features.origins[:, 3].tolist()

    def _encode(self, inputs: Any) -> Tensor:
        self.context.record_heartbeat()
        modes = {module: module.training for module in self.backbone.modules()}
        # Too rare to be worth compiling for its own shapes and precision.
        with torch.compiler.set_stance("force_eager"):
            features = self.backbone.eval().model(inputs)
        for module, training in modes.items():
            module.training = training
        return features


class ImageMonitor(Monitor):
    def __init__(
        self,
        backbone: BaseBackbone,
        preprocessing: Preprocessing,
        images: TrainingImages,
        count: int,
        validation: Validation | None,
        context: DistributedContext,
    ) -> None:
        super().__init__(backbone, validation, context)
        self.preprocessing = preprocessing
        self._labelled = SkippedSamples(validation.source, len(validation.indices)) if validation else None
        # Held in memory, so that a run can still be checked and saved when its storage is unavailable.
        self._monitored: list[Tensor] = []
        context.run_and_all_gather(
            lambda: self._preload(images, self._select_shard(sorted(sample_indices(len(images), count))))
        )

    def _preload(self, images: TrainingImages, indices: list[int]) -> None:
        size = self.preprocessing.size
        for index in indices:
            with suppress(DecodeError):
                pixels = images.read(index, size)
                self._monitored.append(
                    resize_and_crop(pixels / np.float32(255 if pixels.dtype == np.uint8 else 1), size, 1).half()
                )

    def _extract_monitored_features(self) -> list[Tensor]:
        images = [torch.stack(self._monitored).float()] if self._monitored else []
        return [self._extract_features(image, np.zeros((len(image), 4), int)).values[0] for image in images]

    def _extract_validation_features(self, indices: list[int], hashed: bool) -> Generator[Features]:
        skipped = self._labelled
        assert skipped is not None
        loaded = load_images(skipped.source, indices, self.preprocessing, self.context.device, skipped, hashed)
        with closing(loaded):
            batches = (self._extract_features(*batch) for batch in loaded)
            yield from average_tiles(batches) if self.preprocessing.tile else batches

    def _extract_features(self, images: Tensor, origins: np.ndarray) -> Features:
        dtype = next(self.backbone.parameters()).dtype
        networks = [lambda inputs: self._encode(inputs.to(dtype))]
        return compute_features(networks, images, origins, self.preprocessing, self.context.device)
