"""Adapts an encoder to another input size, bit depth or channel count."""

from contextlib import suppress
from statistics import fmean
from typing import Any, Literal

import torch
from timm.models import adapt_input_conv

from sslkit.console import logger
from sslkit.data.images.decode_options import DecodeError
from sslkit.data.images.statistics import Scaling, compute_dataset_statistics
from sslkit.data.sampler import sample_indices
from sslkit.data.sources import DatasetSource, Source
from sslkit.distributed.context import DistributedContext
from sslkit.encoders.encoder import Encoder, EncoderSpec, Preprocessing
from sslkit.errors import InputError


def resize_encoder(encoder: Encoder, size: int) -> Encoder:
    """Return an encoder for `size` px inputs. A transformer's position table is resampled in `encoder` itself."""
    model: Any = encoder.model
    preprocessing = encoder.spec.preprocessing.model_copy(update={"size": size})
    try:
        if hasattr(model, "set_input_size"):
            model.set_input_size(img_size=(size, size))
        resized = Encoder.create(encoder.spec.model_copy(update={"preprocessing": preprocessing}), model.state_dict())
        resized(torch.zeros(1, preprocessing.channels, size, size))
    except (AssertionError, RuntimeError, ValueError) as error:
        raise InputError(f"{encoder.spec.architecture.name} cannot take {size} px images: {error}") from error
    return resized.copy_selection_from(encoder)


def adapt_input_channels(
    encoder: Encoder, source: Source, scaling: Literal["dataset", "image"], context: DistributedContext
) -> Encoder:
    """A new encoder whose input convolution, levels and normalisation are fitted to `source`.

    Returns `encoder` unchanged if it already has levels, or if `source` is 8-bit grey or RGB.
    """
    original = encoder.spec.preprocessing
    if original.levels or original.channels != 3:
        return encoder
    statistics = context.run_and_broadcast(
        lambda: None if _is_first_image_8_bit(source) else compute_dataset_statistics(source, scaling)
    )
    if not statistics or statistics.is_8_bit:
        return encoder
    lowest = statistics.extremes[0]
    channels = statistics.input_spec.channels
    input_spec = statistics.input_spec
    if isinstance(source, DatasetSource) and channels == 3 and lowest < 0:
        raise InputError(
            f"{source.location} gives negative pixels. Leave out any normalisation: the encoder does that."
        )
    mean = input_spec.mean
    std = input_spec.std
    if scaling == "image":
        mean = (fmean(original.mean),) * channels
        std = (fmean(original.std),) * channels
    preprocessing = Preprocessing(**dict(original) | {"mean": mean, "std": std, "levels": input_spec.levels})
    spec = EncoderSpec(architecture=encoder.spec.architecture, preprocessing=preprocessing)
    shapes = {name: value.shape for name, value in Encoder.create(spec).model.state_dict().items()}
    weights = {
        name: adapt_input_conv(channels, value.clone()) if value.ndim == 4 and value.shape != shapes[name] else value
        for name, value in encoder.model.state_dict().items()
    }
    description = f"by the range measured on {source.location}" if scaling == "dataset" else "each by its own range"
    logger.info(
        f"This encoder was made for 8-bit RGB. It now takes {statistics.pixels}, and scales the images {description}."
    )
    return Encoder.create(spec, weights).copy_selection_from(encoder)


def _is_first_image_8_bit(source: Source) -> bool:
    """Whether a sampled image is 8-bit grey or RGB, which avoids computing statistics for ordinary photos."""
    with suppress(DecodeError):
        pixels = source.open_raster(sample_indices(len(source), 1)[0], 1).read_sample()
        return pixels.dtype == "uint8" and pixels.shape[2] in (1, 3)
    return False


def fit_scaling(
    encoder: Encoder, source: Source, scaling: Scaling, context: DistributedContext, name: str | None = "This encoder"
) -> Encoder:
    """`adapt_input_channels`, which must end with the requested `scaling` unless that is `auto`."""
    encoder = adapt_input_channels(encoder, source, "image" if scaling == "image" else "dataset", context)
    levels = encoder.spec.preprocessing.levels
    if scaling not in ("auto", levels and levels.scaling):
        raise InputError(f"{name} keeps its own scaling, so data.scaling cannot be {scaling}.")
    return encoder
