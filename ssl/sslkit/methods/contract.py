"""The interface between a pretext method and the trainer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, nn

from sslkit.encoders.backbone import Backbone
from sslkit.encoders.molecule_encoder import GraphBackbone
from sslkit.methods.large_sums import Processes
from sslkit.settings import Settings
from sslkit.views.graph_views import GraphView
from sslkit.views.view import View, ViewBatch

Views = dict[str, ViewBatch]
Outputs = dict[str, Tensor]


@dataclass(frozen=True)
class Workload:
    """The dataset and the run that `Method.fit` adapts a method's settings to."""

    samples: int
    batch_size: int
    steps: int  # an estimate under a time limit
    shrink: float = 1.0  # how far a short run's views should shrink, to take more steps in the time
    by_epochs: bool = False  # whether a `subset` would also shorten the run
    optimizer: str = "adamw"

    @property
    def is_short(self) -> bool:
        """Whether the run sees under a tenth of the samples that the papers' shortest schedules do."""
        return self.steps * self.batch_size < 10_000_000

    @property
    def head_width(self) -> int:
        return 512 if self.is_short else 2048

    def crops(self, size: float, least: float, most: float) -> dict[str, Any]:
        """A group's `size` and `scale`. Smaller views come from smaller crops, so that they keep the fine texture."""
        return {"size": size * self.shrink, "scale": [least * self.shrink, most * self.shrink]}

    def prototypes(self, paper: int) -> int:
        """The prototype count: at most `paper`, and limited by the dataset's size and the run's length."""
        return max(8, min(paper, self.samples // 8, max(256, self.steps // 4)))


@dataclass(frozen=True)
class Lesson:
    """What to store of a frozen teacher's features. Wider ones are projected at random, and narrower ones padded."""

    pooled_width: int  # gives the targets `pooled`, (N, pooled_width)
    patch_width: int
    grid: int  # gives the targets `patches`, (N, patch_width, grid, grid) over the whole image, unless it is 0


@dataclass(frozen=True)
class Progress:
    step: int  # completed steps
    total_steps: int  # the current estimate under a time limit
    fraction: float  # of the schedule, 0 to 1; it never falls


@dataclass(frozen=True)
class Batch:
    """The samples behind the outputs that `loss` is given."""

    indices: Tensor  # (N,) positions in the dataset
    # Per group, (N, count, 6): relative top, left, height and width; flipped; quarter turns.
    geometry: dict[str, Tensor]
    progress: Progress
    reports: dict[str, Tensor] = field(default_factory=dict)
    targets: dict[str, Tensor] = field(default_factory=dict)  # a row per sample: labels, chemistry or a `lesson`
    processes: Processes | None = None  # for `large_sum`: those that all take this same loss, if there are several
    schedule: dict[str, Any] = field(default_factory=dict)  # from `get_schedule`, with floats as 0-d device tensors

    def report(self, name: str, mean: Tensor) -> None:
        """Report a mean over these samples. `after_step` gets the global batch's mean, and scalars are logged."""
        self.reports[name] = mean.detach()


class Task(nn.Module, ABC):
    """What the trainer trains. Its state is in `state_dict`, and changes only in `after_step` and `before_epoch`."""

    couples_samples: bool  # whether one sample's loss depends on the others, through BatchNorm too
    # Whether `encode` and `loss` launch the same kernels for equal shapes and equal booleans in `batch.schedule`.
    # They must not read `batch.progress`, other changing host state, or any value from the device.
    is_static: bool = False

    def __init_subclass__(cls) -> None:
        cls.is_static = vars(cls).get("is_static", False)  # not inherited: an override may not be static

    def get_schedule(self, progress: Progress) -> dict[str, float | bool]:
        """The values of `batch.schedule` for this step."""
        return {}

    @abstractmethod
    def encode(self, views: Views) -> Outputs:
        """Tensors with one row per sample. Rows do not depend on each other, and a second call gives the same."""

    @abstractmethod
    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        """The mean over the samples: the whole global batch if `couples_samples`, or else any part of it."""

    def after_step(self, progress: Progress, reports: dict[str, Tensor]) -> None:
        """Called once after each optimizer step, without gradients."""

    def before_epoch(self, epoch: int) -> None:
        """Called once before each pass over the data, without gradients."""


class Method(Task):
    """A pretext task."""

    settings_type: ClassVar[type[Settings]] = Settings
    views: ClassVar[dict[str, View]]
    graph_views: ClassVar[dict[str, GraphView]] = {}  # the same groups for molecules, if the method takes those
    # The (least, most) views that users may ask for in a group. Groups not listed keep their count.
    view_counts: ClassVar[dict[str, tuple[int, int | None]]] = {}
    needs_tokens: ClassVar[bool] = False  # whether the default backbone must be a vision transformer
    pools_patches: ClassVar[bool] = False  # whether a new vision transformer's features are its mean patch token

    def __init__(self, settings: Any, backbone: Backbone, samples: int) -> None:
        super().__init__()
        self.settings = settings
        self.backbone = backbone
        self.samples = samples

    @classmethod
    def fit(cls, workload: Workload) -> dict[str, Any]:
        """Recipe entries that suit `workload` better than the paper's do."""
        return {}

    @classmethod
    def lesson(cls, settings: Any) -> Lesson | None:
        """What the method needs from the run's `teacher`, if it takes one."""
        return None

    @property
    def chemical_targets(self) -> list[str]:
        """Those of `motifs`, `properties`, `descriptors` and `bits` that it needs in `batch.targets`."""
        return []

    def derive_views(self, views: Views) -> Views:
        """For molecules: add groups whose shapes depend on the data. It runs on the host, ahead of the step."""
        return views

    @property
    def evaluated(self) -> Backbone:
        """The backbone that is evaluated and exported."""
        return self.backbone

    def illustrate(self, views: Views) -> dict[str, Tensor]:
        """Titled (N, C, H, W) images, normalised as the views are, for the report."""
        return {}


class GraphMethod(Method):
    """A pretext task for molecules alone."""

    views: ClassVar = {}
    backbone: GraphBackbone  # type: ignore[assignment]

    def __init__(self, settings: Any, backbone: GraphBackbone, samples: int) -> None:
        super().__init__(settings, backbone, samples)  # type: ignore[arg-type]
