"""Expands `--sweep NAME=VALUE,VALUE` into the settings of each run."""

import math
import re
from collections.abc import Iterable, Mapping
from itertools import product
from json import dumps
from typing import Any

from sslkit.config.loader import Overrides, RecipeLike, expand_dotted_keys, load_user_config, parse_overrides
from sslkit.config.schema import ConfigTree
from sslkit.errors import InputError
from sslkit.settings import flatten_config

MAX_SWEEP_RUNS = 1000
_MAX_NAME_LENGTH = 200
Sweep = Mapping[str, Any] | Iterable[str]


def load_sweep_configs(
    recipe: RecipeLike, options: ConfigTree, overrides: Overrides, sweep: Sweep
) -> dict[str, ConfigTree]:
    """A config for each combination of values, by the name of its run directory."""
    axes = parse_sweep_axes(sweep)
    if math.prod(map(len, axes.values())) > MAX_SWEEP_RUNS:
        raise InputError(f"--sweep gives more than the limit of {MAX_SWEEP_RUNS:,} runs.")
    fixed = parse_overrides(overrides)
    provided = expand_dotted_keys({name: value for name, value in options.items() if value is not None})
    swept = flatten_config(expand_dotted_keys({name: values[0] for name, values in axes.items()}))
    for name in swept.keys() & (flatten_config(fixed) | flatten_config(provided)).keys():
        raise InputError(f"{name} is both swept and set. Leave one out.")
    configs: dict[str, ConfigTree] = {}
    for values in product(*axes.values()):
        combination = dict(zip(axes, values, strict=True))
        name = ",".join(f"{setting}={_format_value(value)}" for setting, value in combination.items())
        name = name[:_MAX_NAME_LENGTH]
        if name.lower() in map(str.lower, configs):
            raise InputError(f"--sweep gives two runs the name {name}. List each value once.")
        configs[name] = load_user_config(recipe, options, fixed, combination)
    return configs


def parse_sweep_axes(sweep: Sweep) -> dict[str, list[Any]]:
    axes = {}
    entries: Any = [sweep] if isinstance(sweep, str) else sweep
    for name, values in entries.items() if isinstance(entries, Mapping) else map(_parse_axis, entries):
        if not (re.fullmatch(r"[\w.-]+", str(name)) and isinstance(values, list | tuple | range) and values):
            raise InputError(f"--sweep takes a name and values, as in optimizer.lr=1e-3,3e-3, not {name}={values}.")
        if name in axes:
            raise InputError(f"--sweep names {name} twice.")
        axes[name] = list(values)
    return axes


def _parse_axis(entry: str) -> tuple[str, Any]:
    name, _, values = entry.partition("=")
    return name.strip(), parse_overrides(f"values=[{values}]")["values"]


def _format_value(value: Any) -> str:
    """For a directory's name."""
    text = value if isinstance(value, str) else dumps(value, separators=(",", "="), default=repr)
    return re.sub(r"[^\w.,=+-]+", "_", text).strip("_")
