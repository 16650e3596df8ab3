"""The pixel format that an encoder takes, and how its intensities are scaled."""

from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, ValidationInfo, field_validator, model_validator

from sslkit.data.images import standalone
from sslkit.data.images.decode_options import DecodeError, DecodeOptions
from sslkit.settings import Settings

PixelKind = Literal["8-bit", "integer", "float"]
_MIN_COUNT_RANGE = 100  # floats that span less are reflectances or ratios, which integers cannot hold


class IntensityRange(Settings):
    """Scaling for images that are not 8-bit grey or RGB. Under `dataset`, `low` maps to 0 and `high` to 1."""

    scaling: Literal["dataset", "image"]
    kind: PixelKind | None = None
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()


class InputSpec(Settings):
    mean: tuple[float, ...]  # per channel, after scaling
    std: tuple[PositiveFloat, ...]
    levels: IntensityRange | None = None
    tile: int | None = Field(None, ge=8, le=4096)
    reading: DecodeOptions = DecodeOptions(bands=())

    @field_validator("reading")
    @classmethod
    def _mark_resolved(cls, decode_options: DecodeOptions, info: ValidationInfo) -> DecodeOptions:
        """Format version 1 has no `bands`. An encoder that takes an alpha channel takes it from every image."""
        takes_alpha = len(info.data.get("mean", ())) in (2, 4) and not (decode_options.bands or decode_options.channels)
        return decode_options.model_copy(
            update={"bands": decode_options.bands or (), "alpha_is_data": decode_options.alpha_is_data or takes_alpha}
        )

    @model_validator(mode="after")
    def _check_channel_counts(self) -> Self:
        measured = [self.levels.low, self.levels.high] if self.levels and self.levels.scaling == "dataset" else []
        if any(len(values) != len(self.mean) for values in [self.std, *measured]):
            raise ValueError("each statistic needs one value per channel")
        return self

    @property
    def channels(self) -> int:
        return len(self.mean)

    def get_data_settings(self, user_settings: dict[str, Any]) -> dict[str, Any]:
        """The saved `data.*` settings, with `user_settings` on top."""
        saved = self.reading.model_dump(mode="json") | {"tile": self.tile}
        if "channels" in user_settings or user_settings.get("channel_pattern"):
            saved["bands"] = None  # to be resolved again
        return saved | user_settings

    def convert(self, pixels: np.ndarray, overview: np.ndarray | None = None) -> np.ndarray:
        """Decoded pixels with this encoder's channels and no mask, or `DecodeError`. It depends on nothing else.

        Without `levels`, the result is uint8 or floats of about [0, 1]. With them, it has the file's own values.
        For a window, `overview` stands for the whole image.
        """
        if self.levels is None:
            try:
                return standalone.to_encoder_range(pixels, self.mean, self.std, overview)
            except ValueError as error:
                raise DecodeError(str(error)) from None
        if pixels.dtype == np.uint8 and (pixels.shape[2], self.channels) == (1, 3):
            pixels = pixels.repeat(3, axis=2)
        self._check_channels(pixels)
        if not self._has_same_scale(pixels):
            raise DecodeError(
                f"its pixels are {pixels.dtype}, and the intensity range was measured on {self.levels.kind} ones"
            )
        return standalone.fill_invalid(pixels)

    def validate_image(self, pixels: np.ndarray, overview: np.ndarray | None = None) -> np.ndarray:
        """As `convert`, but it refuses an image of another kind than this encoder was trained on."""
        if self.levels is not None:
            return self.convert(pixels)
        image = standalone.to_8_bit_image(pixels, overview)
        if image is None:
            self._check_channels(pixels, also=1)
            low = np.nanmin(pixels)
            high = np.nanmax(pixels)
            raise DecodeError(f"it has {pixels.dtype} values from {low:g} to {high:g}, among 8-bit images")
        return self.convert(image if image.dtype == np.uint8 else pixels, overview)

    def _check_channels(self, pixels: np.ndarray, also: int | None = None) -> None:
        if pixels.shape[2] not in (self.channels, also):
            raise DecodeError(f"it has {format_channel_count(pixels.shape[2])}, not {self.channels}")

    def _has_same_scale(self, pixels: np.ndarray) -> bool:
        """The dtype stands for the unit.

        Integer-valued floats match integers, since nodata often forces the conversion.
        """
        assert self.levels is not None
        kinds = {self.levels.kind, get_pixel_kind(pixels)}
        if None in kinds or len(kinds) == 1:
            return True
        if kinds != {"integer", "float"}:
            return False
        if self.levels.kind == "float":
            return bool(self.levels.low) and np.subtract(self.levels.high, self.levels.low).max() > _MIN_COUNT_RANGE
        return bool((np.isnan(pixels) | (pixels == pixels.round())).all())


def get_pixel_kind(pixels: np.ndarray) -> PixelKind:
    return "8-bit" if pixels.dtype == np.uint8 else "float" if pixels.dtype.kind == "f" else "integer"


def format_channel_count(count: int) -> str:
    return f"{count} channel{'s' * (count != 1)}"
