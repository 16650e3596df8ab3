"""A labelled grid of images with any number of channels."""

import colorsys
import re
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from sslkit.data.images.input_spec import InputSpec
from sslkit.errors import InputError

_TRUE_COLOURS = (("red", "green", "blue"), ("b4", "b3", "b2"))  # Sentinel-2's and Landsat 8's
_MASK_OPACITY = 130
_CELL = 112
_GAP = 4
_HEADER = 18  # pixels


def to_display_image(values: np.ndarray) -> Image.Image:
    """(H, W, C) in [0, 1]. One channel is grey and three are RGB; otherwise each has a hue, from red to blue."""
    channels = values.shape[2]
    if channels not in (1, 3):
        hues = np.array([colorsys.hsv_to_rgb(hue, 1, 1) for hue in np.linspace(0, 2 / 3, channels)])
        values = values @ (hues / np.maximum(hues.sum(0), 1))
    return Image.fromarray((np.broadcast_to(values, (*values.shape[:2], 3)).clip(0, 1) * 255).round().astype(np.uint8))


def choose_display_channels(input_spec: InputSpec, bands: Sequence[str] = ()) -> list[int]:
    """The channels that `bands` name or number. By default, true colour where that is known, and else all."""
    reading = input_spec.reading
    names = [_normalise_band_name(name) for name in reading.bands or reading.channels]
    count = input_spec.channels
    if len(names) != count:
        names = []
    if not bands:
        true_colour = next((colours for colours in _TRUE_COLOURS if set(colours) <= set(names)), None)
        is_sentinel_2 = not names and count in (12, 13)
        return (
            list(map(names.index, true_colour)) if true_colour else [3, 2, 1] if is_sentinel_2 else list(range(count))
        )
    channels = []
    for band in bands:
        name = _normalise_band_name(band)
        if name not in names and not (name.isdecimal() and int(name) < count):
            known = f", or one of {', '.join(reading.bands or reading.channels)}" * bool(names)
            raise InputError(f"--bands has {band!r}. Give an index from 0 to {count - 1}{known}.")
        channels.append(names.index(name) if name in names else int(name))
    return channels


def _normalise_band_name(name: str) -> str:
    return re.sub(r"^b0", "b", name.casefold())


def denormalise_view(inputs: Tensor, input_spec: InputSpec, bands: Sequence[str] = ()) -> list[Image.Image]:
    """Normalised (N, C, H, W) images."""
    channels = choose_display_channels(input_spec, bands)
    mean, std = torch.tensor([input_spec.mean, input_spec.std])[:, channels]
    # Scientific images mostly lie far below their maximum, so white is a few standard deviations above the mean.
    white = mean + 3 * std if input_spec.levels else 1
    values = (inputs[:, channels].cpu().permute(0, 2, 3, 1) * std + mean) / white
    return [to_display_image(pixels) for pixels in values.numpy()]


def overlay_mask(image: Image.Image, mask: np.ndarray, colours: Sequence[tuple[int, ...]]) -> Image.Image:
    """Tint each pixel with its class's colour. `mask` holds class numbers, and -1 for unlabelled pixels."""
    palette = np.array([*((*colour, _MASK_OPACITY) for colour in colours), (0, 0, 0, 0)], np.uint8)
    tint = Image.fromarray(palette[mask]).resize(image.size, Image.Resampling.NEAREST)
    return Image.alpha_composite(image.convert("RGBA"), tint).convert("RGB")


def render_contact_sheet(
    titles: list[str], rows: list[list[Image.Image]], fractions: list[float], cell: int = _CELL
) -> Image.Image:
    """Each column's images are scaled to its entry of `fractions` times the cell size."""
    step = cell + _GAP
    sheet = Image.new("RGB", (_GAP + len(titles) * step, _HEADER + len(rows) * step), "white")
    for column, (title, fraction) in enumerate(zip(titles, fractions, strict=True)):
        ImageDraw.Draw(sheet).text((_GAP + column * step, 3), title, "black")
        for row, images in enumerate(rows):
            image = images[column]
            zoom = fraction * cell / max(image.size)
            size = max(1, round(image.width * zoom)), max(1, round(image.height * zoom))
            resampling = Image.Resampling.NEAREST if zoom > 1 else Image.Resampling.LANCZOS
            sheet.paste(image.resize(size, resampling), (_GAP + column * step, _HEADER + row * step))
    return sheet


PREVIEW_SAMPLE_COUNT = 8


def transpose_columns(columns: dict[str, list[Image.Image]]) -> list[list[Image.Image]]:
    return [list(row) for row in zip(*columns.values(), strict=True)]
