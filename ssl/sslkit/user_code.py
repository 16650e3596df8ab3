"""Resolves the names of a user's own backbones, methods and augmentations.

A stored run holds such names, and loading it must not run code. So a name resolves only if it is an installed entry
point, or if the caller has given it in this process.
"""

import inspect
import re
import sys
from copy import deepcopy
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from zlib import crc32

from torch import nn

from sslkit.errors import InputError

BACKBONE_GROUP = "sslkit.backbones"
METHOD_GROUP = "sslkit.methods"
AUGMENTATION_GROUP = "sslkit.augmentations"

_allowed_paths: set[str] = set()
_objects: dict[str, Any] = {}


def list_entry_points(group: str) -> dict[str, str]:
    return {point.name: point.value for point in entry_points(group=group)}


def register_code(code: Any, setting: str) -> str:
    """Allow an import path, or keep a Python object. Returns the name that a run stores for `setting`."""
    if isinstance(code, str):
        _allowed_paths.add(code)
        return code
    if not callable(code):
        raise InputError(f"{setting} must be a name or a callable, not {type(code).__name__}.")
    is_definition = inspect.isclass(code) or inspect.isfunction(code)
    definition = code if is_definition else type(code)
    name = f"{definition.__module__}:{definition.__qualname__}"
    if not is_definition or "<" in name:  # no import path leads to it, and others may have the same name
        name += f"#{crc32(_describe_object(code, setting).encode()):08x}"
    _objects[name] = code if is_definition else deepcopy(code)
    return name


def _describe_object(code: Any, setting: str) -> str:
    """Text that is equal in every process for equally constructed objects. It leaves out a module's weights."""
    parts = [setting, repr(code)]
    for part in code.modules() if isinstance(code, nn.Module) else [code]:
        public = {key: value for key, value in getattr(part, "__dict__", {}).items() if key[0] != "_"}
        public.pop("training", None)
        parts += [f"{key}={value}" for key, value in public.items() if isinstance(value, int | float | str)]
    if isinstance(code, nn.Module):
        parts += [f"{key}{list(value.shape)}" for key, value in code.named_parameters()]
    return re.sub(r" at 0x\w+", "", "\n".join(parts))


def is_allowed(name: str, group: str) -> bool:
    return name in _objects or name in _allowed_paths or name in list_entry_points(group)


def resolve_code(name: str, group: str, option: str) -> Any:
    """`option` is how the user gives `name`, for the error message."""
    if not is_allowed(name, group):
        advice = f"pass that object again as {option} in Python" if "#" in name else f"give {option} {name}"
        raise InputError(f"This needs the code {name}, which a stored run cannot import. If you trust it, {advice}.")
    return import_code(name if ":" in name else list_entry_points(group).get(name, name))


def import_code(path: str) -> Any:
    """For a `package.module:name` that the caller has given. The working directory is searched last."""
    if path in _objects:
        return _objects[path]
    if "#" in path:
        raise InputError(f"{path} was a Python object, which has no import path. Pass that object again.")
    if ":" not in path:
        raise InputError(f"{path!r} is not an installed entry point. Write an import path as package.module:name.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import {path!r}: {error}.") from error


def find_unimportable_name(text: str) -> str | None:
    """The name in `text` of an object that exists in this process alone."""
    return next((name for name in _objects if name in text and ("#" in name or name.startswith("__main__:"))), None)
