"""Builds the user's config from a recipe, command options and `--set` overrides."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from sslkit.config.encoder_references import parse_encoder_reference
from sslkit.config.schema import ConfigTree, merge_configs, overlay_config, validate_settings
from sslkit.encoders.architectures import Architecture
from sslkit.errors import InputError, format_suggestion
from sslkit.files import PathLike
from sslkit.methods import Method
from sslkit.methods.registry import get_import_paths
from sslkit.shipped import get_resource_directory
from sslkit.user_code import register_code

AUTO = "auto"  # in place of a method's name
MAX_YAML_BYTES = 64_000
MAX_ENTRIES = 5_000  # counted with YAML aliases expanded
MAX_DEPTH = 16
_SETTING_OF_OPTION = {"wandb": "runtime.wandb", "tensorboard": "runtime.tensorboard"}
RecipeLike = PathLike | type[Method]
BackboneLike = str | Mapping[str, Any] | Callable[..., Any]  # a name, a recipe's section, a module or a factory
Overrides = Mapping[str, Any] | Iterable[str]


def list_shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(get_resource_directory("recipes").glob("*.yaml"))}


def load_user_config(recipe: RecipeLike, options: ConfigTree, *overrides: Overrides) -> ConfigTree:
    """Merge into one nested dictionary. `options` override `recipe`, and `overrides` override both.

    The code that these name may be imported from now on.
    """
    provided = {
        _SETTING_OF_OPTION.get(name, name): os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in options.items()
        if value is not None
    }
    tree = {"method": recipe, "fit_to_data": True} if isinstance(recipe, type) else _read_recipe(recipe)
    layers = [layer for entries in overrides for layer in _parse_override_layers(entries)]
    user_config = merge_configs(expand_dotted_keys(tree), expand_dotted_keys(provided), *layers)
    _register_named_code(user_config)
    if not isinstance(user_config.get("method"), dict) or not isinstance(user_config["method"].get("name"), str):
        raise InputError(f"The recipe {recipe} names no method. Add a line such as `method: simclr`.")
    return user_config


def parse_backbone(backbone: BackboneLike) -> Architecture:
    """A `--backbone` option on its own. Code that it names may be imported from now on."""
    tree = expand_dotted_keys({"backbone": backbone})
    _register_named_code(tree)
    return validate_settings(Architecture, tree["backbone"])


def _register_named_code(config: ConfigTree) -> None:
    """Allow the import paths in `config`, and replace its Python objects by names."""

    def register(entry: Any, setting: str) -> Any:
        section = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
        return section | {"name": register_code(section["name"], setting)} if "name" in section else section

    for section in {"method", "backbone"} & config.keys():
        config[section] = register(config[section], section)
    for role in ("init", "teacher"):
        backbone = parse_encoder_reference(config[role]).backbone if isinstance(config.get(role), str) else None
        if backbone:
            register_code(backbone.name, "backbone")
    groups = config["views"] if isinstance(config.get("views"), dict) else {}
    for name, view in groups.items():
        if isinstance(view, dict) and view.get("transform") is not None:
            view["transform"] = register(view["transform"], f"views.{name}.transform")
        if isinstance(view, dict) and view.get("operations") is not None:
            entries = view["operations"] if isinstance(view["operations"], list | tuple) else [view["operations"]]
            view["operations"] = [
                register(entry, f"views.{name}.operations.{index}") for index, entry in enumerate(entries)
            ]


def parse_overrides(overrides: Overrides) -> ConfigTree:
    return merge_configs(*_parse_override_layers(overrides))


def _parse_override_layers(overrides: Overrides) -> list[ConfigTree]:
    if isinstance(overrides, str):
        overrides = [overrides]
    entries = overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides)
    return [expand_dotted_keys({name: value}) for name, value in entries]


def _read_recipe(recipe: PathLike) -> ConfigTree:
    name = os.fspath(recipe)
    methods = [AUTO, *get_import_paths()]
    shipped = list_shipped_recipes()
    path = shipped.get(name, Path(name).expanduser())
    if name in methods or (":" in name and not path.suffix.lower().startswith(".y") and not path.is_file()):
        return {"method": name, "fit_to_data": True}
    if not path.is_file():
        if path.suffix or os.sep in name:
            raise InputError(f"The recipe file {path} does not exist.")
        raise InputError(f"Unknown method or recipe {name!r}.{format_suggestion(name, [*methods, *shipped])}")
    tree = read_yaml(path)
    if not isinstance(tree, dict):
        raise InputError(f"{path} is not a recipe: it should hold `name: value` lines, such as `method: simclr`.")
    tree.pop("run", None)  # a run's config.yaml is a recipe with this record added
    return tree


def read_yaml(path: Path) -> Any:
    if path.stat().st_size > MAX_YAML_BYTES:
        raise InputError(f"{path} is too large for a recipe or a suite: the limit is {MAX_YAML_BYTES:,} bytes.")
    return _parse_yaml(path.read_bytes(), str(path))


def _parse_override(entry: str) -> tuple[str, Any]:
    name, equals, value = entry.partition("=")
    if not equals or not name.strip():
        raise InputError(f"--set takes name=value, such as optimizer.lr=0.001, not {entry!r}.")
    if name.strip() == "data.channel_pattern" and value[:1] not in "'\"" and value != "null":
        return name.strip(), value  # YAML would read a regular expression's brackets as a list
    return name.strip(), _parse_yaml(value, f"--set {entry}")


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            name = str(key.value)
            if name in seen:
                raise yaml.MarkedYAMLError(problem=f"{name} is set twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-3 as text and 010 as octal, and turns 1:30 into 90.
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith((":int", ":float", ":timestamp"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver("!int", re.compile(r"[-+]?\d+(_\d+)*$"), list("-+0123456789"))
_Loader.add_implicit_resolver("!float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"), list("-+.0123456789"))
_Loader.add_constructor("!int", lambda _, node: int(node.value))
_Loader.add_constructor("!float", lambda _, node: float(node.value))


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        _check_size(yaml.compose(text, _Loader), origin)
        return yaml.load(text, _Loader)
    except RecursionError:
        raise InputError(f"{origin} is nested deeper than the limit of {MAX_DEPTH}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line} is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise InputError(f"{origin} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None


def _check_size(root: Any, origin: str) -> None:
    level = [root] if root else []
    entries = 0
    for _ in range(MAX_DEPTH):
        entries = entries + sum(len(node.value) for node in level if node.id != "scalar")
        if entries > MAX_ENTRIES:
            raise InputError(f"{origin} has more than the limit of {MAX_ENTRIES:,} entries.")
        branches = [node for node in level if node.id != "scalar"]
        level = [child[1] if node.id == "mapping" else child for node in branches for child in node.value]
    if level:
        raise RecursionError


def expand_dotted_keys(layer: Mapping[Any, Any], top: bool = True) -> ConfigTree:
    """Nest dotted keys, and expand the shorthands `method: simclr` and `backbone: resnet18`."""
    tree: ConfigTree = {}
    for key, value in layer.items():
        name, dot, rest = str(key).partition(".")
        if dot:
            value = {rest: value}
        elif top and name == "backbone" and isinstance(value, str) and value.lstrip().startswith("{"):
            value = _parse_yaml(value, "--backbone")
        elif top and name in ("method", "backbone") and (isinstance(value, str) or callable(value)):
            value = {"name": value}
        entry = {name.replace("-", "_"): expand_dotted_keys(value, top=False) if isinstance(value, Mapping) else value}
        tree = overlay_config(tree, entry)
    return tree
