"""What a method asks of the view pipeline, and what it gets."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Protocol

import torch
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    model_validator,
)
from torch import Tensor

from sslkit.randomness import Keys
from sslkit.settings import Fraction, Settings


def _to_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value,)


def _check_ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("the lower bound comes first")
    return bounds


PositiveFraction = Annotated[float, Field(gt=0, le=1)]
FractionRange = Annotated[tuple[PositiveFraction, PositiveFraction], AfterValidator(_check_ascending)]
Range = Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(_check_ascending)]
# One probability for all of a group's views, or one each; the last stands for any further views.
PerView = Annotated[tuple[Fraction, ...], BeforeValidator(_to_list), Field(min_length=1)]


class CodeReference(Settings):
    """A user's callable by name, and its keyword arguments. A class is instantiated with them."""

    name: str
    args: dict[str, JsonValue] = {}  # noqa: RUF012

    @model_validator(mode="before")
    @classmethod
    def _expand_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class View(Settings):
    """A group of `count` views of one size. Operations apply in the order of these fields."""

    count: NonNegativeInt = 1
    size: PositiveFloat = Field(1.0, le=4)  # relative to the run's image size
    scale: FractionRange = (0.08, 1.0)  # the crop's fraction of the area
    ratio: Range = (3 / 4, 4 / 3)
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    transform: CodeReference | None = None  # per image, in the loader's workers
    operations: Annotated[tuple[CodeReference, ...], BeforeValidator(_to_list)] = ()  # batched, on the device
    flip: PerView = (0.5,)
    turn: PerView = (0.0,)  # by 0 to 3 quarters
    jitter: PerView = (0.0,)
    brightness: NonNegativeFloat = 0.4
    contrast: NonNegativeFloat = 0.4
    saturation: NonNegativeFloat = 0.2
    hue: float = Field(0.1, ge=0, le=0.5)
    grey: PerView = (0.0,)
    blur: PerView = (0.0,)
    blur_sigma: Range = (0.1, 2.0)  # pixels
    solarize: PerView = (0.0,)
    gain: float = Field(0.0, ge=0, le=1)  # each channel is multiplied by up to this much more or less than 1
    noise: NonNegativeFloat = 0.0  # the largest standard deviation, as a fraction of the channel's

    @property
    def custom_code(self) -> list[CodeReference]:
        return [*filter(None, [self.transform]), *self.operations]

    def sample_quarter_turns(self, keys: Keys) -> Tensor:
        """Anticlockwise, for each view."""
        turns = self.sample_applied("turn", keys).long()
        return turns * (4 * keys.fork("quarters").uniform(1)[:, 0]).long() if any(self.turn) else turns

    def sample_applied(self, operation: str, keys: Keys) -> Tensor:
        """Whether `operation` applies to each view. `keys` holds each sample's views in a row."""
        chances = getattr(self, operation)
        if not any(chances):
            return keys.values.new_zeros(len(keys), dtype=torch.bool)
        draws = keys.fork(operation).uniform(1).view(-1, self.count)
        return (draws < draws.new_tensor([chances[min(i, len(chances) - 1)] for i in range(self.count)])).flatten()


@dataclass(frozen=True)
class ViewBatch:
    """One group's views of N samples, ready for a backbone. Row `n * count + v` is view v of sample n."""

    inputs: Any  # a normalised (N * count, C, H, W) tensor, or as many `Graphs`
    count: int
    keys: Keys  # one per row, for any further randomness

    def by_sample(self, rows: Tensor) -> Tensor:
        """(N * count, ...) to (N, count, ...)."""
        return rows.unflatten(0, (-1, self.count))


class Samples(Protocol):
    """One process's part of a global batch: the trainer's interface to any modality."""

    indices: Tensor  # (N,)
    geometry: dict[str, Tensor]  # per group, (N, count, ...)

    def build_views(self, rows: slice, fraction: float = 1.0) -> dict[str, ViewBatch]:
        """The finished views of some samples, at that fraction of the schedule. Asking again gives the same."""
