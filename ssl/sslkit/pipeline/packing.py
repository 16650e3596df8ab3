"""Checks a request to pack images."""

from sslkit.config.loader import Overrides, parse_overrides
from sslkit.config.schema import validate_settings
from sslkit.data.formats.packing import PackOptions
from sslkit.data.images.decode_options import DecodeOptions
from sslkit.data.images.statistics import compute_dataset_statistics
from sslkit.data.opening import open_source
from sslkit.data.sources import Data, Source
from sslkit.errors import InputError
from sslkit.settings import Settings

_MIN_SIZE = 8


class _DataOverrides(Settings):
    data: DecodeOptions = DecodeOptions()


def prepare_packing(
    data: Data, size: int | None, keep_encoded: bool, overrides: Overrides
) -> tuple[Source, PackOptions]:
    if size is not None and keep_encoded:
        raise InputError("--side changes the pixels, and --keep-encoded keeps the files as they are. Give one of them.")
    if size is not None and size < _MIN_SIZE:
        raise InputError(f"--side must be at least {_MIN_SIZE} pixels, not {size}.")
    decode_options = validate_settings(_DataOverrides, parse_overrides(overrides)).data
    source = open_source(data, decode_options)
    compute_dataset_statistics(source)
    return source, PackOptions(side=size, keep_encoded=keep_encoded, reading=source.decode_options)
