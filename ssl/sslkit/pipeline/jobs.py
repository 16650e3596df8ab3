"""Checks a command as it would run, and turns it into the command line of a batch job."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from json import dumps
from pathlib import Path
from typing import Any

import torch
import yaml
from pydantic_core import to_jsonable_python

from sslkit.cluster.resources import Resources
from sslkit.config.encoder_references import PUBLISHED_PREFIXES, parse_encoder_reference
from sslkit.config.evaluation import build_evaluation_config, merge_evaluation_options
from sslkit.config.loader import Overrides, RecipeLike, load_user_config, parse_backbone, parse_overrides
from sslkit.config.schema import ConfigTree, validate_settings
from sslkit.config.suites import resolve_datasets
from sslkit.config.sweeps import load_sweep_configs, parse_sweep_axes
from sslkit.data.output_guard import check_not_an_input
from sslkit.data.sources import Data
from sslkit.distributed.context import Hardware, get_distributed_context
from sslkit.encoders.joined_encoder import FIXED_FEATURE_NAMES
from sslkit.encoders.readout import Readout
from sslkit.errors import InputError
from sslkit.export.feature_files import check_suffix
from sslkit.files import PathLike, resolve_new_directory, resolve_output_path, resolve_table_path
from sslkit.pipeline.builders import check_batch_divides
from sslkit.pipeline.collections import Collection
from sslkit.pipeline.comparison import check_result_suffix, open_comparison
from sslkit.pipeline.curating import check_curation
from sslkit.pipeline.embedding import prepare_embedding
from sslkit.pipeline.encoder_loading import build_encoder_references
from sslkit.pipeline.finetuning import get_init_setting, list_member_runs, prepare_finetuning
from sslkit.pipeline.modality import AnyEncoder
from sslkit.pipeline.packing import prepare_packing
from sslkit.pipeline.predicting import prepare_prediction
from sslkit.pipeline.preparation import prepare_run
from sslkit.pipeline.profiles import Pooling
from sslkit.pipeline.runner import check_needs_no_labels
from sslkit.pipeline.sample_queries import find_labelled_rows
from sslkit.pipeline.scoring import open_evaluator
from sslkit.pipeline.sweeps import check_sweep_directory
from sslkit.settings import flatten_config
from sslkit.training.run_directory import RunDirectory
from sslkit.user_code import find_unimportable_name


@dataclass(frozen=True)
class BatchJob:
    """A command that has passed its checks."""

    name: str
    arguments: list[str]
    directory: Path  # for the script and its log
    checkpoints: list[Path] = field(default_factory=list)  # several make it a job array
    files: dict[str, str] = field(default_factory=dict)


def _to_absolute_name(reference: Any) -> str:
    if not isinstance(reference, str | os.PathLike):
        raise InputError(f"A job cannot take a {type(reference).__name__} from this process. Give a path.")
    name = os.fspath(reference)
    is_path = Path(name).expanduser().exists() or not (
        name.startswith(PUBLISHED_PREFIXES) or name in FIXED_FEATURE_NAMES
    )
    return str(Path(name).expanduser().absolute()) if is_path else name


def _to_absolute_encoder(encoder: Any) -> str:
    parts = parse_encoder_reference(encoder).parts if isinstance(encoder, str | os.PathLike) else ()
    return "+".join(map(_to_absolute_name, parts or [encoder]))


def _format_path_options(**paths: Any) -> list[str]:
    return [part for name, path in paths.items() if path is not None for part in (f"--{name}", _to_absolute_name(path))]


def build_pretrain_job(
    resources: Resources,
    recipe: RecipeLike,
    data: Any,
    out: PathLike,
    val: Any = None,
    set: Any = (),
    sweep: Any = (),
    **options: Any,
) -> BatchJob:
    overrides = parse_overrides(set or ())
    user_config = load_user_config(recipe, options, overrides)
    paths = _format_path_options(data=data, out=out, val=val)
    check_needs_no_labels(user_config)
    if not sweep:
        run = _validate_run(resources, user_config, data, val, out)
        return _build_training_job(run, user_config, ["pretrain", str(run.job_recipe), *paths])
    parent = RunDirectory(resolve_output_path(out, directory=True).absolute())
    check_sweep_directory(parent.path)
    configs = load_sweep_configs(recipe, options, overrides, sweep)
    runs = [_validate_run(resources, config, data, val, parent.path / name) for name, config in configs.items()]
    axes = [f"--sweep={name}={dumps(values)[1:-1]}" for name, values in parse_sweep_axes(sweep).items()]
    job = _build_training_job(parent, user_config, ["pretrain", str(parent.job_recipe), *paths, *axes])
    return replace(job, checkpoints=[run.checkpoints.directory for run in runs])


def build_finetune_job(
    resources: Resources,
    recipe: PathLike,
    encoder: PathLike,
    train: Any,
    out: PathLike,
    test: Any = None,
    set: Any = (),
    **options: Any,
) -> BatchJob:
    evaluation_config = build_evaluation_config(
        {name: options.pop(name, None) for name in ("target", "group", "task", "split", "ignore", "log")}
    )
    all_labels = bool(options.pop("all_labels", False))
    member_count = options.pop("ensemble", 1)
    baseline = options.pop("baseline", True)
    user_config = load_user_config(recipe, options | {"init": get_init_setting(encoder)}, set or ())
    paths = _format_path_options(train=train, test=test, out=out)
    parent = RunDirectory(resolve_output_path(out, directory=True).absolute())
    runs = list_member_runs(parent.path, member_count, user_config, train)
    data = prepare_finetuning(
        user_config, train, test, evaluation_config, all_labels, runs[0], get_distributed_context()
    )
    _validate_run(resources, data.user_config, data.train, None, runs[0].path, data.initial_encoder)
    labels = [f"--target={column}" for column in evaluation_config.target]
    labels += [f"--group={column}" for column in evaluation_config.group]
    labels += [f"--ignore={value}" for value in evaluation_config.ignore or ()]
    labels += _format_named_options(
        task=evaluation_config.task,
        split=evaluation_config.split,
        all_labels=all_labels,
        log=evaluation_config.log,
        ensemble=member_count if member_count > 1 else None,
        no_baseline=not baseline,
    )
    job = _build_training_job(
        parent, user_config, ["finetune", os.fspath(encoder), "--recipe", str(parent.job_recipe), *paths, *labels]
    )
    return replace(job, checkpoints=[parent.path]) if member_count > 1 else job  # any member's checkpoint is progress


def _validate_run(
    resources: Resources,
    user_config: ConfigTree,
    data: Data,
    val: Data | None,
    out: PathLike,
    start: AnyEncoder | None = None,
) -> RunDirectory:
    run = RunDirectory(resolve_output_path(out, directory=True).absolute())
    device = "cuda" if resources.gpus_per_node else "cpu"
    hardware = Hardware(torch.device(device), resources.nodes * resources.tasks_per_node)
    setup = prepare_run(user_config, data, val, run, get_distributed_context(), hardware, start)
    check_batch_divides(setup.recipe.batch_size, hardware.process_count)
    setup.build_method()
    return run


def _build_training_job(run: RunDirectory, user_config: ConfigTree, arguments: list[str]) -> BatchJob:
    """The job reads a copy, so that editing the recipe changes no run that is queued or between two jobs."""
    text = yaml.safe_dump(to_jsonable_python(user_config), sort_keys=False)
    _check_importable(text)
    return BatchJob(
        run.path.name, arguments, run.job_directory, [run.checkpoints.directory], {run.job_recipe.name: text}
    )


def _check_importable(settings: str) -> None:
    name = find_unimportable_name(settings)
    if name:
        raise InputError(f"A job cannot take {name} from this process. Put it in a module, and give its import path.")


def _format_backbone_option(backbone: Any) -> list[str]:
    if backbone is None:
        return []
    text = parse_backbone(backbone).model_dump_json(exclude_defaults=True)
    _check_importable(text)
    return [f"--backbone={text}"]


def _format_set_options(overrides: Overrides | None) -> list[str]:
    entries = flatten_config(parse_overrides(overrides or ()))
    return [part for name, value in entries.items() for part in ("--set", f"{name}={dumps(value)}")]


def _format_named_options(**values: Any) -> list[str]:
    provided = {f"--{name.replace('_', '-')}": value for name, value in values.items() if value not in (None, False)}
    return [name if value is True else f"{name}={value}" for name, value in provided.items()]


def build_probe_job(
    encoder: Any,
    train: Any,
    test: Any = None,
    json: PathLike | None = None,
    save: PathLike | None = None,
    baseline: bool = True,
    backbone: Any = None,
    set: Overrides | None = None,
    **options: Any,
) -> BatchJob:
    if json is None:
        raise InputError("A queued probe needs --json FILE, for its scores.")
    arguments = [
        "probe",
        _to_absolute_encoder(encoder),
        *_format_path_options(train=train, test=test, json=json, save=save),
    ]
    if save is not None:
        resolve_new_directory(save)
    arguments += _format_backbone_option(backbone)
    evaluation_config = build_evaluation_config(options, set or ())
    directory = _get_job_directory(resolve_output_path(json, directory=False))
    evaluator = open_evaluator(
        build_encoder_references([encoder], backbone), train, test, evaluation_config, get_distributed_context()
    )
    evaluator.check_readable()
    settings = evaluation_config.model_dump(mode="json", exclude_defaults=True) | evaluation_config.data_overrides
    checkpoints = []
    if "sgd" in evaluation_config.probes:
        checkpoints = [(evaluation_config.sgd.checkpoints or directory / "checkpoints").expanduser().absolute()]
        settings["sgd.checkpoints"] = str(checkpoints[0])
    return BatchJob(
        "probe",
        arguments + _format_named_options(no_baseline=not baseline) + _format_set_options(settings),
        directory,
        checkpoints,
    )


def build_compare_job(
    encoders: Any,
    suite: PathLike | None = None,
    out: PathLike | None = None,
    root: PathLike | None = None,
    train: Any = None,
    test: Any = None,
    baseline: bool = True,
    backbone: Any = None,
    set: Overrides | None = None,
    **options: Any,
) -> BatchJob:
    if out is None:
        raise InputError("A queued compare needs --out FILE, for its scores.")
    encoders = list(encoders) if isinstance(encoders, list | tuple) else [encoders]
    for encoder in encoders:
        _to_absolute_name(encoder)  # refuses an object. The names label the rows, so they stay as typed
    result = resolve_output_path(out, directory=False)
    check_result_suffix(result)
    overrides = parse_overrides(set or ())
    datasets = resolve_datasets(suite, root, train, test, options, overrides)
    comparison = open_comparison(encoders, backbone, datasets, baseline, get_distributed_context())
    for evaluator in comparison.evaluators.values():
        evaluator.check_readable()
    arguments = [
        "compare",
        *map(os.fspath, encoders),
        *_format_path_options(root=root, train=train, test=test, out=out),
    ]
    arguments += _format_named_options(suite=suite and os.fspath(suite), no_baseline=not baseline)
    arguments += _format_backbone_option(backbone) + _format_set_options(merge_evaluation_options(options, overrides))
    return BatchJob("compare", arguments, _get_job_directory(result))


def build_embed_job(
    encoder: Any,
    data: Any,
    out: PathLike | None = None,
    per_tile: bool = False,
    group: Any = None,
    batch: str | None = None,
    control: str | None = None,
    backbone: Any = None,
    set: Overrides | None = None,
    **readout: Any,
) -> BatchJob:
    if out is None:
        raise InputError("A queued embed needs --out FILE, for its features.")
    arguments = [
        "embed",
        _to_absolute_encoder(encoder),
        *_format_path_options(data=data, out=out),
        *_format_backbone_option(backbone),
        *_format_set_options(set),
    ]
    (encoder,) = build_encoder_references([encoder], backbone)
    result = resolve_output_path(out, directory=False)
    check_suffix(result)
    chosen = validate_settings(Readout, readout)
    _, source = prepare_embedding(encoder, data, per_tile, chosen, set or (), get_distributed_context())
    check_not_an_input(result, source, encoder)
    arguments += [f"--group={column}" for column in Pooling.create(source, group, batch, control).group_columns]
    arguments += _format_named_options(
        batch=batch, control=control, per_tile=per_tile, **chosen.model_dump(exclude_defaults=True)
    )
    return BatchJob("embed", arguments, _get_job_directory(result))


def build_predict_job(
    run: Any,
    data: Any,
    out: PathLike | None = None,
    per_tile: bool = False,
    coverage: float | None = None,
    confidence: bool = False,
    backbone: Any = None,
    set: Overrides | None = None,
) -> BatchJob:
    if out is None:
        raise InputError("A queued predict needs --out, for its predictions.")
    arguments = ["predict", _to_absolute_name(run), *_format_path_options(data=data, out=out)]
    arguments += _format_backbone_option(backbone) + _format_set_options(set)
    arguments += _format_named_options(per_tile=per_tile, coverage=coverage, confidence=confidence)
    (reference,) = build_encoder_references([run], backbone)
    prepare_prediction(reference, data, out, per_tile, coverage, confidence, set or (), get_distributed_context())
    return BatchJob("predict", arguments, _get_job_directory(Path(out).expanduser()))


def build_collection_job(
    command: str,
    encoder: Any,
    data: Any,
    out: PathLike | None = None,
    backbone: Any = None,
    set: Overrides | None = None,
    **options: Any,
) -> BatchJob:
    """For `curate`, `select` and `search`."""
    path = resolve_table_path(out)
    if path is None:
        raise InputError(f"A queued {command} needs --out FILE, for its table.")
    labelled = options.pop("labelled", None)
    target = options.pop("target", None) or ()
    targets = [target] if isinstance(target, str) else target
    arguments = [command, _to_absolute_encoder(encoder), *_format_path_options(data=data, out=out, labelled=labelled)]
    arguments += _format_backbone_option(backbone) + _format_set_options(set)
    context = get_distributed_context()
    (reference,) = build_encoder_references([encoder], backbone)
    collection = Collection.open(reference, data, options.get("per_tile", False), set or (), context)
    check_not_an_input(path, collection.source, labelled, options.get("query"))
    if command == "curate":
        check_curation(collection, path, options.get("size"), options.get("threshold"))
    elif command == "select":
        find_labelled_rows(collection.source, targets, options["count"])
    else:
        _to_absolute_name(options["query"])  # refuses an object
        collection.open_queries(options["query"], options.get("count", 1), context)
    arguments += [f"--target={column}" for column in targets] + _format_named_options(**options)
    return BatchJob(command, arguments, _get_job_directory(path))


def build_pack_job(
    data: Any, out: PathLike, side: int | None = None, keep_encoded: bool = False, set: Overrides | None = None
) -> BatchJob:
    arguments = ["pack", _to_absolute_name(data), *_format_path_options(out=out), *_format_set_options(set)]
    result = resolve_output_path(out, directory=True)
    prepare_packing(data, side, keep_encoded, set or ())
    return BatchJob(
        "pack", arguments + _format_named_options(side=side, keep_encoded=keep_encoded), _get_job_directory(result)
    )


def _get_job_directory(result: Path) -> Path:
    return result.absolute().with_name(f"{result.name}.slurm")


# For the commands that do not train a run.
JOB_BUILDERS: dict[str, Callable[..., BatchJob]] = {
    "compare": build_compare_job,
    **{command: partial(build_collection_job, command) for command in ("curate", "search", "select")},
    "embed": build_embed_job,
    "pack": build_pack_job,
    "predict": build_predict_job,
    "probe": build_probe_job,
}
