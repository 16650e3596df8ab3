"""The interface behind which images and molecules differ. Each command selects one implementation, once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from PIL import Image
from torch import Tensor

from sslkit.config.evaluation import EvaluationConfig
from sslkit.config.loader import Overrides
from sslkit.config.schema import BaseRecipe, ConfigTree
from sslkit.data.sources import Data, Source
from sslkit.distributed.context import DistributedContext, Hardware
from sslkit.encoders.backbone import BaseBackbone
from sslkit.encoders.encoder import Encoder
from sslkit.encoders.joined_encoder import JoinedEncoder
from sslkit.encoders.molecule_encoder import MoleculeEncoder
from sslkit.encoders.readout import Readout
from sslkit.errors import InputError
from sslkit.evaluation.features import Features, Network
from sslkit.evaluation.monitors import Monitor, Validation
from sslkit.evaluation.results import EvaluationResult
from sslkit.export.contents import Export
from sslkit.export.feature_files import Columns
from sslkit.export.model_card import ModelDescription
from sslkit.methods.contract import Method
from sslkit.pipeline.finetuning_data import FinetuningData, FinetuningRequest
from sslkit.pipeline.labelled_data import LabelledData
from sslkit.prediction.head import Head
from sslkit.report.gallery import Grid, Thumbnail
from sslkit.training.callbacks import SampleTargets, TargetTable
from sslkit.training.run_directory import RunDirectory, RunMetadata
from sslkit.training.trainer import BatchLoader, Callback

AnyEncoder = Encoder | MoleculeEncoder | JoinedEncoder


class Preview(NamedTuple):
    summary: dict[str, Any]
    lines: list[str]
    image: Image.Image


class Evaluator(ABC):
    """Scores encoders on one labelled dataset. Its constructor makes every check that needs no features."""

    sources: Sequence[Source]
    reference_names: tuple[str, ...] = ()  # of the fixed features that are scored beside the encoders
    keeps_head = False

    def request_head(self) -> None:
        """Give the first entry of the result a `head`."""
        self.keeps_head = True

    @abstractmethod
    def get_encoder(self, index: int) -> AnyEncoder:
        """With the settings by which it reads the data."""

    @abstractmethod
    def run(self, baseline_count: int, context: DistributedContext) -> EvaluationResult | None:
        """On the first process. The encoders' entries, then those of the first `baseline_count` of them untrained."""

    def get_test_samples(self, encoder: int) -> tuple[Any, list[str]] | None:
        """The tested samples as that encoder reads them, and their classes if they have any."""
        return None

    def draw_masks(self, encoder: int, bands: tuple[str, ...]) -> list[Grid]:
        """After `run`, where the labels are masks."""
        return []

    def check_readable(self) -> None:  # noqa: B027
        """Raise `InputError` if an encoder can take none of the first samples."""


@dataclass(frozen=True)
class RunSetup(ABC):
    """All that is read and checked before a run writes its first file, and how its parts are built."""

    recipe: BaseRecipe
    source: Source
    metadata: RunMetadata
    validation: Validation | None = None
    initial_encoder: AnyEncoder | None = None  # the weights to begin from, unless there is a checkpoint
    teacher: Encoder | None = None  # likewise
    method_reason: str = ""  # why `auto` chose the method
    display_bands: tuple[str, ...] = ()  # for illustrations
    has_fixed_shapes: ClassVar[bool] = False

    @property
    @abstractmethod
    def samples(self) -> Source:
        """What is trained on: the source, its tiles or a subset."""

    @property
    @abstractmethod
    def choices(self) -> list[str]:
        """What was decided from the data, as lines for the user."""

    @abstractmethod
    def with_initial_encoders(self, init: str | None, context: DistributedContext) -> Self:
        """For a run that is reopened before its first checkpoint."""

    @abstractmethod
    def open_validation(self, val: Data, context: DistributedContext) -> Validation: ...

    @abstractmethod
    def build_method(self) -> Method:
        """On the host. Refuses a method and a backbone that do not go together."""

    def should_compile(self, method: Method, context: DistributedContext) -> bool:
        return False

    @abstractmethod
    def build_batch_loader(self, method: Method, context: DistributedContext) -> BatchLoader: ...

    @abstractmethod
    def build_targets(self, run: RunDirectory, labels: TargetTable | None) -> SampleTargets: ...

    @abstractmethod
    def build_monitor(self, backbone: BaseBackbone, sample_count: int, context: DistributedContext) -> Monitor: ...

    def build_callbacks(self) -> list[Callback]:
        """Those that only this kind of sample needs."""
        return []

    @abstractmethod
    def build_preview(self, examined_count: int, has_masks: bool) -> Preview: ...

    def with_display_bands(self, bands: str | Sequence[int | str] | None) -> Self:
        if bands:
            raise InputError("--bands is for images.")
        return self

    @abstractmethod
    def draw_views(self, run: RunDirectory) -> list[Grid]: ...


class Modality(ABC):
    """A kind of sample. It opens data, sets up runs, extracts features, evaluates and exports."""

    name: ClassVar[str]
    gallery_type: ClassVar[Any]
    labelled_type: ClassVar[type[LabelledData]] = LabelledData

    @abstractmethod
    def validate_config(self, user_config: ConfigTree) -> BaseRecipe:
        """Check the user's settings before any data is listed."""

    @abstractmethod
    def recommend_method(
        self, requested: Any, user_config: ConfigTree, start: Any, hardware: Hardware
    ) -> tuple[ConfigTree, str]:
        """For `auto`: a method with any settings, and the reason as a clause."""

    @abstractmethod
    def load_initial_encoder(self, user_config: ConfigTree) -> AnyEncoder:
        """The encoder that `user_config["init"]` names."""

    @abstractmethod
    def create_run(
        self, user_config: ConfigTree, data: Data, start: Any, context: DistributedContext, hardware: Hardware
    ) -> RunSetup: ...

    @abstractmethod
    def reopen_run(
        self, config: ConfigTree, user_config: ConfigTree, data: Data, run: RunDirectory, context: DistributedContext
    ) -> RunSetup: ...

    @abstractmethod
    def open_finetuning_data(self, request: FinetuningRequest, context: DistributedContext) -> list[Source]: ...

    @abstractmethod
    def hash_samples(self, source: Any) -> dict[int, int]:
        """By index, for the readable samples: a hash that is equal for copies."""

    @abstractmethod
    def open_for_embedding(
        self,
        encoder: Any,
        data: Data,
        readout: Readout,
        per_tile: bool,
        overrides: Overrides,
        context: DistributedContext,
    ) -> tuple[AnyEncoder, Source]:
        """The encoder with the user's `data.*` settings, and `data` as it reads them."""

    def count_raster_channels(self, encoder: Any, source: Source) -> int | None:
        """None unless `encoder` converts the samples from another kind than its own."""
        return None

    def restrict_to_trained_kind(self, encoder: Any, head: Head, source: Source, context: DistributedContext) -> Source:
        """`source`, in which samples that `head` cannot take are unreadable."""
        return source

    @abstractmethod
    def extract_features(
        self,
        encoder: Any,
        source: Any,
        readout: Readout,
        per_tile: bool,
        context: DistributedContext,
        reduce: Network | None = None,
    ) -> Features | None:
        """On the first process. `reduce` is applied to each batch of features."""

    def load_or_extract_features(self, encoder: Any, source: Source, context: DistributedContext) -> Features | None:
        """The pooled features on the first process, from the cache if this kind of sample has one."""
        return self.extract_features(encoder, source, Readout(), False, context)

    def parse_query(self, query: Data) -> Data:
        return query

    def list_tiles(self, encoder: Any, source: Source) -> Source:
        raise InputError("--per-tile is for images.")

    @abstractmethod
    def find_originals(self, source: Any, features: Tensor, threshold: float | None) -> tuple[np.ndarray, np.ndarray]:
        """For each sample, the index of the one that it duplicates or else its own, and their similarity."""

    @abstractmethod
    def build_drawer(self, encoder: Any, source: Any) -> Callable[[int], Thumbnail]:
        """A function that draws the sample of an index."""

    def write_masks(
        self, encoder: Any, head: Head, source: Source, output: Path, confidence: bool, context: DistributedContext
    ) -> Columns:
        raise InputError(f"Predictions for {self.name} are a table, so {output} must end in .csv.")

    def prepare_mask_finetuning(self, request: FinetuningRequest, context: DistributedContext) -> FinetuningData | None:
        """None unless the labels are masks."""
        return None

    @abstractmethod
    def open_evaluator(
        self,
        encoders: Sequence[Any],
        data: list[Data],
        evaluation_config: EvaluationConfig,
        context: DistributedContext,
    ) -> Evaluator:
        """`data` is the training data, and the test data if there is any."""

    @abstractmethod
    def open_validation_evaluator(
        self, encoders: Sequence[Any], setups: Sequence[Any], source: Any, options: ConfigTree
    ) -> Evaluator | None:
        """For the runs' own `--val`. None if they read it differently."""

    @abstractmethod
    def build_export(
        self,
        encoder: Any,
        format: str | None,
        data: Data | None,
        train: Data | None,
        overrides: Overrides,
        head: Head | None,
        context: DistributedContext,
    ) -> tuple[AnyEncoder, Export, ModelDescription]:
        """The encoder as it is exported, and its verified files."""
