"""The syntax of an ENCODER name: a source, and suffixes that select and configure its encoder."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sslkit.encoders.architectures import Architecture
from sslkit.encoders.weight_files import WEIGHT_SUFFIXES
from sslkit.errors import InputError
from sslkit.files import PathLike

PUBLISHED_PREFIXES = ("timm:", "hf:")
_SUFFIX = re.compile(r"(.+)@(last|init|steps|\d{1,9}(?:px)?|(?:step|backbone|weights|mean|std)=[^@/]*)")


@dataclass(frozen=True)
class EncoderReference:
    source: str
    version: str | int | None = None  # of a run's encoder: last, init, a step, or steps for all snapshots
    size: int | None = None
    has_unit: bool = False
    backbone: Architecture | None = None
    weights: str | None = None  # selects one of a checkpoint file's networks
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    parts: tuple[str, ...] = ()  # the names of encoders that are joined with +

    def __fspath__(self) -> str:
        return self.source

    @property
    def path(self) -> Path:
        return Path(self.source).expanduser()

    @property
    def is_file(self) -> bool:
        """Whether it names a checkpoint file from another library."""
        is_published = self.source.startswith(PUBLISHED_PREFIXES)
        return not is_published and self.path.suffix.lower() in WEIGHT_SUFFIXES and not self.path.is_dir()

    @property
    def normalisation(self) -> dict[str, Any]:
        if (self.mean is None) != (self.std is None):
            raise InputError(f"Give both the mean and the std for {self.source}.")
        return {} if self.mean is None else {"mean": self.mean, "std": self.std}


def parse_encoder_reference(name: PathLike) -> EncoderReference:
    """Parse `SOURCE@SUFFIX@SUFFIX...`. An existing path is never split."""
    if isinstance(name, EncoderReference):
        return name
    text = os.fspath(name)
    match = _SUFFIX.fullmatch(text)
    if "+" in text and not text.startswith(PUBLISHED_PREFIXES) and not _has_existing_source(text):
        return EncoderReference(text, parts=tuple(text.split("+")))
    if not match or Path(text).expanduser().exists():
        return EncoderReference(text)
    reference = parse_encoder_reference(match[1])
    try:
        fields = _parse_suffix(match[2])
    except ValueError:
        raise InputError(f"Cannot read @{match[2]} in {text}. Write @step=1000, or @mean=0.5,0.5,0.5.") from None
    repeated = [field for field in fields if getattr(reference, field) not in (None, False)]
    if repeated:
        raise InputError(f"{text} gives the encoder's {repeated[0]} twice.")
    if not 8 <= fields.get("size", 8) <= 4096:
        raise InputError(
            f"The number in {text} is an input size, not a step. It must be 8 to 4096 pixels. "
            "For a step, write @step=N."
        )
    return replace(reference, **fields)


def _has_existing_source(text: str) -> bool:
    match = _SUFFIX.fullmatch(text)
    return Path(text).expanduser().exists() or bool(match and _has_existing_source(match[1]))


def _parse_suffix(suffix: str) -> dict[str, Any]:
    key, _, value = suffix.partition("=")
    match key:
        case "last" | "init" | "steps":
            return {"version": key}
        case "step":
            return {"version": int(value)}
        case "backbone":
            return {"backbone": Architecture(name=value)}
        case "weights":
            return {"weights": value}
        case "mean" | "std":
            return {key: tuple(map(float, value.split(",")))}
    return {"size": int(key.removesuffix("px")), "has_unit": key.endswith("px")}
