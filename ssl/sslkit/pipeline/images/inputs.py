"""Opens the data that a frozen encoder is given, the way its own was opened."""

import os

from sslkit.config.loader import Overrides, parse_overrides
from sslkit.config.schema import FileSettings, validate_settings
from sslkit.data.images.decode_options import DecodeOptions
from sslkit.data.images.statistics import check_same_kind
from sslkit.data.opening import open_source
from sslkit.data.sources import Data, Source
from sslkit.distributed.context import DistributedContext
from sslkit.encoders.adaptation import fit_scaling
from sslkit.encoders.encoder import Encoder, Preprocessing
from sslkit.errors import InputError
from sslkit.pipeline.encoder_loading import EncoderLike, load_image_encoder
from sslkit.settings import Settings


class _DataOverrides(Settings):
    data: FileSettings


def open_once(data: Data, decode_options: DecodeOptions, context: DistributedContext) -> Source:
    """Rank 0 lists the data and broadcasts it, which reduces load on a shared file system and keeps the ranks equal."""
    if isinstance(data, str | os.PathLike):
        return context.run_and_broadcast(lambda: open_source(data, decode_options))
    return open_source(data, decode_options)


def open_inputs(
    encoder: EncoderLike, data: list[Data], overrides: Overrides, context: DistributedContext
) -> tuple[Encoder, list[Source]]:
    """The encoder with the user's `data.*` settings, and the sources of `data` as it reads them.

    Nothing about the encoder depends on the data, unless `data.scaling` asks to fit it to the first source.
    """
    loaded = load_image_encoder(encoder)
    tree = parse_overrides(overrides)
    saved = loaded.spec.preprocessing
    user_settings = tree.get("data", {})
    if isinstance(user_settings, dict):
        tree["data"] = saved.get_data_settings(user_settings)
    settings = validate_settings(_DataOverrides, tree).data
    decode_options = settings.decode_options
    sources = []
    for location in data:
        sources.append(open_once(location, decode_options, context))
        decode_options = sources[-1].decode_options  # so that a test set's channels come in the same order
    # Without data to resolve them against, `channels` are bands.
    if not decode_options.is_resolved and not decode_options.channel_pattern:
        decode_options = decode_options.model_copy(update={"channels": (), "bands": decode_options.channels})
    preprocessing = Preprocessing(**dict(saved) | {"reading": decode_options, "tile": settings.tile})
    spec = loaded.spec.model_copy(update={"preprocessing": preprocessing})
    changed = Encoder(spec, loaded.model).copy_selection_from(loaded)
    if settings.scaling != "auto":
        if not sources:
            raise InputError("data.scaling needs images to fit the encoder to. Give --data.")
        changed = fit_scaling(changed, sources[0], settings.scaling, context)
    elif not preprocessing.levels:
        context.run_and_broadcast(lambda: check_same_kind(sources))
    return changed, sources
