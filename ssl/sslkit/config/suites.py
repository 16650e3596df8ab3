"""A YAML file that lists labelled datasets, and how each is probed."""

import os
from pathlib import Path
from typing import NamedTuple

from sslkit.config.evaluation import EvaluationConfig, build_evaluation_config, merge_evaluation_options
from sslkit.config.loader import Overrides, expand_dotted_keys, parse_overrides, read_yaml
from sslkit.config.schema import ConfigTree, overlay_config, validate_settings
from sslkit.data.sources import Data
from sslkit.errors import InputError, format_suggestion
from sslkit.files import PathLike
from sslkit.shipped import get_resource_directory


class SuiteDataset(EvaluationConfig):
    train: Path
    test: Path | None = None


class LabelledDataset(NamedTuple):
    train: Data
    test: Data | None
    config: EvaluationConfig


def resolve_datasets(
    suite: PathLike | None,
    root: PathLike | None,
    train: Data | None,
    test: Data | None,
    options: ConfigTree,
    overrides: Overrides,
) -> dict[str, LabelledDataset]:
    """By title: those of `suite`, or the one of `train` and `test`. `options` and `overrides` apply to all."""
    if suite is not None and train is None and test is None:
        datasets = read_suite(suite, root, merge_evaluation_options(options, overrides))
        return {title: LabelledDataset(dataset.train, dataset.test, dataset) for title, dataset in datasets.items()}
    if suite is not None or root is not None or train is None:
        raise InputError("Give either --suite with any --root, or --train with any --test.")
    tested = train if test is None else test
    title = os.fspath(tested) if isinstance(tested, str | os.PathLike) else "data"
    return {title: LabelledDataset(train, test, build_evaluation_config(options, overrides))}


def read_suite(suite: PathLike, root: PathLike | None, overrides: Overrides) -> dict[str, SuiteDataset]:
    """Entries beside `datasets` apply to all. A shipped suite's paths start from the working directory."""
    name = os.fspath(suite)
    shipped = {path.stem: path for path in get_resource_directory("evaluation/suites").glob("*.yaml")}
    path = shipped.get(name, Path(name).expanduser())
    if not path.is_file():
        raise InputError(
            f"The suite {path} is not a file, or the name of a shipped one.{format_suggestion(name, shipped)}"
        )
    tree = read_yaml(path)
    base_directory = Path(root or ("." if name in shipped else path.parent)).expanduser()
    listed = tree.pop("datasets", None) if isinstance(tree, dict) else None
    if not (listed and isinstance(listed, dict) and all(isinstance(entry, dict) for entry in listed.values())):
        raise InputError(f"{path} is not a suite. It needs `datasets:`, and under that `NAME: {{train: PATH}}` lines.")
    datasets = {}
    for title, entry in listed.items():
        settings = overlay_config(
            overlay_config(expand_dotted_keys(tree), expand_dotted_keys(entry)), parse_overrides(overrides)
        )
        if "train" not in settings:
            raise InputError(f"The dataset {title!r} of {path} has no `train: PATH`.")
        for split in ("train", "test"):
            if settings.get(split) is not None:
                settings[split] = base_directory / Path(str(settings[split]).replace("\\", "/")).expanduser()
        try:
            datasets[str(title)] = validate_settings(SuiteDataset, settings)
        except InputError as error:
            raise InputError(f"{path}, dataset {title!r}: {error}") from None
    return datasets
