"""Resolves the recipe `auto` to the method that is best for the data, the device and the run's length."""

from typing import NamedTuple

from sslkit.config.loader import AUTO
from sslkit.config.schema import ConfigTree, merge_configs
from sslkit.data.sources import Data
from sslkit.distributed.context import Hardware
from sslkit.errors import InputError
from sslkit.methods.registry import get_import_paths
from sslkit.pipeline.modalities import detect_modality
from sslkit.pipeline.modality import AnyEncoder


class MethodChoice(NamedTuple):
    user_config: ConfigTree
    reason: str = ""
    initial_encoder: AnyEncoder | None = None  # if the choice had to load it


def choose_method(user_config: ConfigTree, data: Data, saved: ConfigTree | None, hardware: Hardware) -> MethodChoice:
    """`saved` is the config of the run that is resumed or extended, whose choice stands."""
    if user_config["method"]["name"] != AUTO:
        return MethodChoice(user_config)
    if len(user_config["method"]) > 1:
        raise InputError("method.* settings belong to one method, and auto may choose any. Name the method instead.")
    if saved:
        name = saved["method"]["name"]
        if name not in get_import_paths():  # a stored run must not choose what is imported
            raise InputError(f"That run has the method {name}, which auto does not choose. Name it instead.")
        return MethodChoice(_set_method(user_config, name))
    neutral = _set_method(user_config, "simclr")  # it takes every kind of sample and backbone
    modality = detect_modality(neutral, data)
    requested = modality.validate_config(neutral)
    start = modality.load_initial_encoder(neutral) if requested.init else None
    settings, reason = modality.recommend_method(requested, user_config, start, hardware)
    user_config = merge_configs(settings, _set_method(user_config, settings["method"]["name"]))
    return MethodChoice(user_config, f"Method: {settings['method']['name']}, because {reason}.", start)


def _set_method(user_config: ConfigTree, name: str) -> ConfigTree:
    return user_config | {"method": {"name": name}}
