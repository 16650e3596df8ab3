"""Estimates a dataset's sizes, pixel format and intensity range from a sample of its images."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from sslkit.data.images import standalone
from sslkit.data.images.decode_options import DecodeError
from sslkit.data.images.input_spec import InputSpec, IntensityRange, PixelKind, format_channel_count, get_pixel_kind
from sslkit.data.sampler import sample_indices
from sslkit.data.skipping import SkippedSamples, build_unreadable_error
from sslkit.data.sources import DatasetSource, Source
from sslkit.errors import InputError

Scaling = Literal["auto", "dataset", "image"]
SAMPLED_IMAGE_COUNT = 256
_MIN_SAMPLED_IMAGES = 16
_MAX_DECODED_VALUES = 2**29  # large images end the sampling early
_KEPT_VALUES = 3 * SAMPLED_IMAGE_COUNT * 64**2
_REDUCED_SIZE = 512  # sizes above this decide nothing, so large JPEGs need not be decoded whole


@dataclass(frozen=True)
class DatasetStatistics:
    sizes: np.ndarray  # (images, 2): heights and widths
    input_spec: InputSpec
    is_8_bit: bool = True  # 8-bit grey or RGB
    dtype: str = "uint8"
    extremes: tuple[float, float] = (0, 255)
    unreadable: dict[int, str] = field(default_factory=dict)

    @property
    def median_size(self) -> int:
        """The median of the shorter sides."""
        return int(np.median(self.sizes.min(1)))

    @property
    def max_size(self) -> int:
        return int(self.sizes.max())

    @property
    def pixels(self) -> str:
        return (
            "8-bit grey or RGB"
            if self.is_8_bit
            else f"{format_channel_count(self.input_spec.channels)} of {self.dtype}"
        )


def compute_dataset_statistics(
    source: Source, scaling: Scaling = "auto", *, full_size: bool = False, maximum: int = SAMPLED_IMAGE_COUNT
) -> DatasetStatistics:
    indices = sample_indices(len(source), maximum)
    samples = dict[int, np.ndarray]()
    sizes = []
    extreme_values = []
    unreadable = {}
    decoded = 0
    for index in indices:
        if decoded > _MAX_DECODED_VALUES * maximum / SAMPLED_IMAGE_COUNT and len(samples) >= _MIN_SAMPLED_IMAGES:
            break
        try:
            raster = source.open_raster(index, None if full_size else _REDUCED_SIZE)
            image = raster.read_sample()
        except DecodeError as error:
            unreadable[index] = str(error)
            continue
        sizes.append(raster.shape)
        values = standalone.fill_invalid(image)
        extreme_values += [np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)]
        decoded += max(image.size, _MAX_DECODED_VALUES // _MIN_SAMPLED_IMAGES * (image.shape[:2] != raster.shape))
        stride = max(1, int((image.size * len(indices) / _KEPT_VALUES) ** 0.5))
        samples[index] = image[::stride, ::stride].copy()
    SkippedSamples(source, len(samples) + len(unreadable), quiet=True).add(unreadable)

    formats = {index: _get_pixel_format(sample) for index, sample in samples.items()}
    votes = [formats[index] for index, sample in samples.items() if np.any(sample)]  # zeros fit every format
    (kind, channels), _ = Counter(votes or formats.values()).most_common(1)[0]
    most_common = next(i for i in formats if formats[i] == (kind, channels))
    is_8_bit = (kind, channels) == ("8-bit", 3)
    levels = (
        None
        if is_8_bit and scaling == "auto"
        else IntensityRange(scaling="image", kind=get_pixel_kind(samples[most_common]))
    )
    unit_spec = InputSpec(mean=(0.5,) * channels, std=(1,) * channels, levels=levels)
    checked = [_check_sample(source, unit_spec, index, sample, most_common) for index, sample in samples.items()]
    values = np.concatenate([sample.reshape(-1, channels) for sample in checked])
    if not np.isfinite(values).any():
        raise InputError(f"The images in {source.location} hold no finite value.")
    if levels and scaling == "image":
        levels = IntensityRange(scaling="image")
    elif levels:
        low, high = standalone.compute_percentiles(values)
        levels = IntensityRange(scaling="dataset", kind=levels.kind, low=tuple(low), high=tuple(high))
    extremes = float(np.nanmin(extreme_values)), float(np.nanmax(extreme_values))
    return DatasetStatistics(
        np.array(sizes),
        _compute_input_spec(checked, levels),
        is_8_bit,
        str(samples[most_common].dtype),
        extremes,
        unreadable,
    )


def _get_pixel_format(sample: np.ndarray) -> tuple[PixelKind, int]:
    """Grey and RGB images count as one format, also when they are saved as 16-bit integers or as floats."""
    is_8_bit = standalone.to_exact_8_bits(np.ma.filled(sample, 0)) is not None
    return ("8-bit", 3) if is_8_bit and sample.shape[2] in (1, 3) else (get_pixel_kind(sample), sample.shape[2])


def _check_sample(
    source: Source, input_spec: InputSpec, index: int, sample: np.ndarray, most_common: int
) -> np.ndarray:
    try:
        return input_spec.validate_image(sample)
    except DecodeError as error:
        names = f"{source.get_name(index)} is unlike {source.get_name(most_common)}"
        message = f"{source.location} mixes kinds of image. {names}: {error}."
        if {sample.shape[2], input_spec.channels} == {3, 4}:
            message += " If the fourth channel is data, set data.alpha_is_data=true."
        raise InputError(message) from None


def _compute_input_spec(samples: list[np.ndarray], levels: IntensityRange | None) -> InputSpec:
    """Each image counts equally, whatever its size."""
    moments = []
    plain = levels.model_dump() if levels else None
    for sample in samples:
        scaled = standalone.scale_intensities(sample, *standalone.compute_bounds(sample, plain), np.nan)
        values = scaled.reshape(-1, sample.shape[2]).T
        known = np.isfinite(values)
        values = np.where(known, values, 0).astype(np.float64, order="C")
        moments.append([known.mean(1), values.mean(1), np.square(values).mean(1)])
    weight, total, squares = np.sum(moments, axis=0)
    mean = total / np.maximum(weight, 1e-9)
    square = squares / np.maximum(weight, 1e-9)
    std = np.sqrt(np.maximum(square - mean**2, 1e-6))
    return InputSpec(mean=tuple(mean.round(5).tolist()), std=tuple(std.round(5).tolist()), levels=levels)


def check_source_matches_spec(source: Source, input_spec: InputSpec, *, strict: bool = True) -> None:
    """Refuse data of which an encoder can take none of the first few images. `strict` is for training."""
    reasons = {}
    for index in sample_indices(len(source), _MIN_SAMPLED_IMAGES):
        try:
            raster = source.open_raster(index, _REDUCED_SIZE)
            pixels = raster.read_sample() if input_spec.tile else raster.read_all()
            (input_spec.validate_image if strict else input_spec.convert)(pixels)
            return
        except DecodeError as error:
            reasons[index] = str(error)
    raise build_unreadable_error(source, reasons, f"all {len(reasons)} that were tried")


def count_raster_channels(source: Source) -> int | None:
    """The commonest channel count, or None if most images are grey or RGB."""
    counts = Counter[int | None]()
    for index in sample_indices(len(source), _MIN_SAMPLED_IMAGES):
        with suppress(DecodeError):
            pixels = source.open_raster(index, _REDUCED_SIZE).read_sample()
            counts[pixels.shape[2] if standalone.to_8_bit_image(pixels) is None else None] += 1
    return counts.most_common(1)[0][0] if counts else None


def check_same_kind(sources: Sequence[Source]) -> None:
    """For an RGB encoder, which takes any image: refuse data whose features would not be comparable."""
    examples: dict[str, str] = {}
    for source in sources:
        kinds = dict[str, list[int]]()
        for index in sample_indices(len(source), _MIN_SAMPLED_IMAGES):
            with suppress(DecodeError):
                pixels = source.open_raster(index, _REDUCED_SIZE).read_sample()
                if isinstance(source, DatasetSource) and pixels.shape[2] == 3 and np.nanmin(pixels) < -0.1:
                    advice = "Leave out any normalisation: the encoder does that."
                    raise InputError(f"{source.location} gives negative pixels. {advice}")
                is_8_bit = standalone.to_8_bit_image(pixels) is not None
                kind = "grey or RGB image" if is_8_bit else f"{pixels.shape[2]}-channel raster"
                kinds.setdefault(kind, []).append(index)
                if pixels.dtype == np.uint8 and is_8_bit:  # one read is enough for ordinary photos
                    break
        if kinds:
            kind = max(kinds, key=lambda name: len(kinds[name]))
            examples.setdefault(kind, source.get_name(kinds[kind][0]))
    if len(examples) > 1:
        (first_kind, first), (second_kind, second), *_ = examples.items()
        raise InputError(f"{first} is a {first_kind} and {second} is a {second_kind}. Give data of one kind.")
