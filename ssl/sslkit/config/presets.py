"""Augmentation presets: the transformations that preserve the content of each kind of image."""

from dataclasses import dataclass
from typing import Any

from sslkit.data.images.statistics import DatasetStatistics
from sslkit.methods import View

_MIN_SATELLITE_BANDS = 7  # Cell Painting has 5 channels and Landsat 7 bands


@dataclass(frozen=True)
class _Invariances:
    light: float  # brightness and contrast, of all channels together
    gain: float
    noise: float
    zoom: tuple[float, float]  # a crop's area over its view's


# Neither kind has a canonical orientation, and in both the ratios between channels carry information.
_MULTICHANNEL_PRESETS = {
    "satellite": _Invariances(light=0.2, gain=0.1, noise=0.05, zoom=(0.3, 2)),
    "microscopy": _Invariances(light=0.3, gain=0.3, noise=0.2, zoom=(0.6, 1.5)),
}


def choose_preset(statistics: DatasetStatistics) -> tuple[str, str]:
    """Return the preset's name and the reason for the choice."""
    if statistics.is_8_bit:
        return "photo", f"the images are {statistics.pixels}"
    has_many_channels = statistics.input_spec.channels >= _MIN_SATELLITE_BANDS
    reason = (
        f"{_MIN_SATELLITE_BANDS} channels or more suggest spectral bands"
        if has_many_channels
        else "few channels suggest stains"
    )
    return "satellite" if has_many_channels else "microscopy", f"the images have {statistics.pixels}, and {reason}"


def apply_preset(preset: str, view: View) -> dict[str, Any]:
    """The preset's changes to a view that a method designed for photos."""
    invariances = _MULTICHANNEL_PRESETS.get(preset)
    if not invariances:
        return {}
    area = min(1, view.size**2)
    minimum = max(view.scale[0], round(area * invariances.zoom[0], 4))
    maximum = min(1, round(area * invariances.zoom[1], 4))
    changes = {"scale": [min(minimum, maximum), maximum], "ratio": [0.9, 1.1], "flip": 0.5, "turn": 1}
    changes |= {"saturation": 0, "hue": 0, "grey": 0, "solarize": 0}
    if any(view.jitter):  # a method without colour jitter, such as MAE, needs unmodified intensities
        changes |= {
            "brightness": invariances.light,
            "contrast": invariances.light,
            "gain": invariances.gain,
            "noise": invariances.noise,
        }
    return changes
