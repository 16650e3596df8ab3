"""The options for decoding image files, and the size limits for one image."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, field_validator

from sslkit.settings import Settings

MAX_PIXELS = 80_000_000
MAX_VALUES = 1_000_000_000  # pixels x channels x planes
MAX_WINDOWED_SIZE = 1_000_000  # pixels a side
MAX_WINDOWED_PLANES = 16_384
MAX_FILE_BYTES = 4 * MAX_VALUES
MAX_CHANNELS = 1024
MAX_ASPECT_RATIO = 100  # resizing the short side of a thinner strip would take gigabytes


class DecodeError(Exception):
    """One sample cannot be used. The message gives the reason."""


def to_name_list(value: Any) -> Any:
    """`[1, 2]`, `dapi` and `dapi,gfp` are all lists of names."""
    names = value if isinstance(value, list | tuple) else [] if value is None else str(value).split(",")
    return [str(name).strip() for name in names]


NameList = Annotated[tuple[str, ...], BeforeValidator(to_name_list)]


class DecodeOptions(Settings):
    axes: str | None = None  # of a stack that does not name them
    projection: Literal["max", "mean"] | None = None  # along Z
    alpha_is_data: bool = False
    channel_pattern: str | None = None
    channels: NameList = ()  # the pattern's values, a table's columns, or else bands
    # Bands to keep, by zero-based index or by name. None until the data is open: `channels` may turn out to name them.
    bands: NameList | None = None

    @field_validator("axes")
    @classmethod
    def _validate_axes(cls, axes: str | None) -> str | None:
        letters = (axes or "YX").upper()
        if len(set(letters)) < len(letters) or not {*"YX"} <= set(letters) <= {*"ZCYX"}:
            raise ValueError("write Y and X, and C and Z where they exist, in the file's order, such as CYX or ZYXC")
        return axes and letters

    @field_validator("channel_pattern")
    @classmethod
    def _check_pattern_group(cls, pattern: str | None) -> str | None:
        try:
            if pattern is not None and re.compile(pattern).groups != 1:
                raise ValueError(r"it needs one pair of brackets, around the channel's name, as in _w(\d)")
        except re.error as error:
            raise ValueError(f"it is not a regular expression: {error}") from None
        return pattern

    @property
    def is_resolved(self) -> bool:
        return self.bands is not None


def select_bands(pixels: np.ndarray, decode_options: DecodeOptions, names: Sequence[str] = ()) -> np.ndarray:
    """Keep `decode_options.bands` of (H, W, C) pixels. `names` are the file's own band names, if it has any."""
    if not decode_options.bands:
        return pixels
    keys = [name.casefold() for name in names]
    indices = []
    for band in decode_options.bands:
        index = int(band) if band.isdecimal() else keys.index(key) if keys.count(key := band.casefold()) == 1 else None
        if index is None or index >= pixels.shape[2]:
            named = f", named {', '.join(names)}" if any(names) else ", without names"
            raise DecodeError(f"data.channels selects band {band}, but its bands are 0 to {pixels.shape[2] - 1}{named}")
        indices.append(index)
    return pixels.take(indices, axis=2)


def check_image_size(height: int, width: int, planes: int = 1) -> None:
    if height * width > MAX_PIXELS:
        raise DecodeError(f"{width} x {height} is past the limit of {MAX_PIXELS:,} pixels")
    if height * width * planes > MAX_VALUES:
        raise DecodeError(f"{planes} planes of {width} x {height} are past the limit of {MAX_VALUES:,} values")
    _check_shape(height, width, planes)


def check_windowed_size(height: int, width: int, planes: int) -> None:
    if max(height, width) > MAX_WINDOWED_SIZE or planes > MAX_WINDOWED_PLANES:
        limits = f"{MAX_WINDOWED_SIZE:,} pixels a side and {MAX_WINDOWED_PLANES:,} planes"
        raise DecodeError(f"{planes} planes of {width} x {height} are past the limit of {limits}")
    _check_shape(height, width, planes)


def _check_shape(height: int, width: int, planes: int) -> None:
    if not height * width * planes:
        raise DecodeError("it has no pixels")
    if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
        raise DecodeError(f"{width} x {height} is past the aspect ratio limit of {MAX_ASPECT_RATIO}")
