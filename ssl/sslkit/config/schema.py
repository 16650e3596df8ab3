"""The schema of a run's settings, and its validation errors."""

from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache
from typing import Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    create_model,
    model_validator,
)

from sslkit.data.graphs import Standardisation
from sslkit.data.images.decode_options import DecodeOptions, NameList
from sslkit.data.images.statistics import Scaling
from sslkit.distributed.parallelism import Mode
from sslkit.distributed.watchdog import STALL_TIMEOUT
from sslkit.encoders.architectures import Architecture
from sslkit.encoders.graph_networks.architecture import GraphArchitecture
from sslkit.errors import InputError
from sslkit.methods import Lesson, Method
from sslkit.methods.registry import find_method
from sslkit.settings import Seconds, Settings, flatten_config
from sslkit.training.hardware import Precision
from sslkit.training.optimizers import OptimizerSettings
from sslkit.training.trainer import TrainerSettings
from sslkit.user_code import register_code

ConfigTree = dict[str, Any]
LENGTH_SETTINGS = ("epochs", "steps", "duration")


class Runtime(TrainerSettings):
    """Settings that may change when a run resumes."""

    micro_batch: PositiveInt | None = None  # samples per process and forward pass
    parallelism: Mode = "auto"  # on several processes
    activation_checkpointing: bool = False
    compile: bool | None = None  # by default, if the run is long enough to amortise it
    cuda_graphs: bool = False
    join_crops: bool = False  # whether a transformer's linear layers take all crop sizes at once
    pin_memory: bool = False  # whether the loader's ring of crops is page-locked
    workers: NonNegativeInt | None = None  # loader processes per rank
    stall_timeout: Seconds | None = STALL_TIMEOUT
    stop_on_collapse: bool = True
    report: bool = True
    wandb: str | None = None  # a project name
    tensorboard: bool = False


class FileSettings(DecodeOptions):
    """The `data.*` settings that an encoder stores, and that `probe`, `embed` and `export` may override."""

    tile: int | None = Field(None, ge=8, le=4096)
    scaling: Scaling = "auto"

    @property
    def decode_options(self) -> DecodeOptions:
        return DecodeOptions(**{name: getattr(self, name) for name in DecodeOptions.model_fields})


class LabelSettings(Settings):
    target: str | None = None  # the column that holds --val's labels
    group: NameList = ()  # the columns that hold --val's groups


class DataSettings(LabelSettings, FileSettings):
    blank: NonNegativeFloat = 0.03  # tiles with less contrast, as a fraction of the intensity range, are skipped


class MoleculeFileSettings(Settings):
    standardise: Standardisation = "none"


class MoleculeDataSettings(LabelSettings, MoleculeFileSettings):
    extra: NameList = ()  # further files to pretrain on, such as an assay's own molecules
    extra_share: float = Field(0.25, gt=0, lt=1)  # they are repeated until they make up about this much


class BaseRecipe(Settings):
    """The settings for any kind of sample."""

    method: Any  # the method's own settings, with its `name`
    fit_to_data: bool = True
    init: str | None = None
    # Lowers the backbone's learning rate; the default for an `init` with published or distilled weights.
    gentle: bool = False
    keep: Literal["auto", "best", "last"] = "auto"  # best by --val, which is the default under `init`
    teacher: str | None = None
    subset: int | None = Field(None, ge=2)  # train on this many drawn samples at most
    data: LabelSettings = LabelSettings()
    batch_size: int = Field(256, ge=2)
    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None
    duration: Seconds | None = None
    seed: NonNegativeInt = 0
    precision: Precision = "auto"
    views: Any
    optimizer: OptimizerSettings = OptimizerSettings()
    runtime: Runtime = Runtime()
    wrong_method_message: ClassVar[str]

    @model_validator(mode="after")
    def _check_single_length(self) -> Self:
        provided = [name for name in LENGTH_SETTINGS if getattr(self, name) is not None]
        if len(provided) > 1:
            raise ValueError(f"give only one of {' and '.join(provided)}")
        return self

    @classmethod
    def get_default_views(cls, method: type[Method]) -> dict[str, Any]:
        """Empty if `method` does not take this kind of sample."""
        raise NotImplementedError

    @property
    def method_type(self) -> type[Method]:
        return find_method(self.method.name)

    @property
    def lesson(self) -> Lesson | None:
        return self.method_type.lesson(self.method)

    def count_used_samples(self, samples: int) -> int:
        return min(samples, self.subset or samples)

    @property
    def groups(self) -> dict[str, Any]:
        return {name: view for name, view in self.views if view.count}

    def to_dict(self) -> ConfigTree:
        tree = self.model_dump(mode="json")
        return tree | {"method": {"name": self.method.name} | tree["method"]}


class Recipe(BaseRecipe):
    """For images."""

    data: DataSettings = DataSettings()
    preset: Literal["auto", "photo", "satellite", "microscopy"] = "auto"
    backbone: Architecture = Architecture()
    frozen_batchnorm: bool = False  # the backbone keeps its initial BatchNorm statistics
    image_size: int = Field(224, ge=8, le=4096)
    small_views: bool = False  # SimCLR takes four half-size views, as `auto` chooses for short runs on a CPU
    resident: bool | None = None  # whether the images stay on the device
    resolution_ramp: float = Field(1.0, gt=0, le=1)  # the views' initial size, as a fraction of their final size
    wrong_method_message: ClassVar = "is for molecules, not images."

    @model_validator(mode="after")
    def _check_transforms_have_workers(self) -> Self:
        if self.resident and self.has_transforms:
            raise ValueError("a view's transform runs in the loader's workers, so it needs resident=false")
        return self

    @model_validator(mode="after")
    def _check_small_views(self) -> Self:
        if self.small_views and not (self.method.name == "simclr" and self.fit_to_data):
            raise ValueError("small_views needs the method simclr, and fit_to_data")
        return self

    @property
    def has_transforms(self) -> bool:
        return any(view.transform for view in self.groups.values())

    @classmethod
    def get_default_views(cls, method: type[Method]) -> dict[str, Any]:
        return method.views


class MoleculeRecipe(BaseRecipe):
    samples: Literal["molecules"] = "molecules"
    data: MoleculeDataSettings = MoleculeDataSettings()
    backbone: GraphArchitecture = GraphArchitecture()
    wrong_method_message: ClassVar = (
        "is for images, not molecules. Use descriptors, motif, attribute-masking, graph-context, simclr, swav or dino."
    )

    @classmethod
    def get_default_views(cls, method: type[Method]) -> dict[str, Any]:
        return method.graph_views

    @model_validator(mode="after")
    def _check_eager_runtime(self) -> Self:
        for name in ("compile", "activation_checkpointing", "pin_memory", "join_crops"):
            if getattr(self.runtime, name):
                raise ValueError(f"runtime.{name} is for images")
        return self


@cache
def _get_recipe_type(method: type[Method], base: type[BaseRecipe]) -> Any:
    groups: Any = {name: (type(view), ...) for name, view in base.get_default_views(method).items()}
    return create_model(
        "Recipe",
        __base__=base,
        method=(create_model("MethodSettings", __base__=method.settings_type, name=(str, ...)), ...),
        views=(create_model("Views", __base__=Settings, **groups), ...),
    )


def merge_configs(*layers: ConfigTree) -> ConfigTree:
    """Later layers override earlier ones, key by key. A new length or backbone name replaces the earlier section."""
    merged: ConfigTree = {}
    for layer in layers:
        if any(layer.get(name) is not None for name in LENGTH_SETTINGS):
            merged = {key: value for key, value in merged.items() if key not in LENGTH_SETTINGS}
        before = merged.get("backbone")
        after = layer.get("backbone")
        if isinstance(before, dict) and isinstance(after, dict) and after.get("name") not in (None, before.get("name")):
            merged = merged | {"backbone": {} if "name" in before else before}
        merged = overlay_config(merged, layer)
    return merged


def overlay_config(base: Any, override: Any) -> Any:
    if isinstance(base, dict) and isinstance(override, dict):
        return base | {key: overlay_config(base.get(key), value) for key, value in override.items()}
    return override


def validate_settings[Model: BaseModel](model: type[Model], tree: ConfigTree) -> Model:
    try:
        return model.model_validate(tree)
    except ValidationError as error:
        raise InputError(_format_validation_error(error.errors()[0], model)) from None


def validate_image_recipe(tree: ConfigTree) -> Recipe:
    """Fill in the paper's defaults and check every entry."""
    return validate_recipe(Recipe, tree)


def validate_recipe[AnyRecipe: BaseRecipe](base: type[AnyRecipe], tree: ConfigTree) -> AnyRecipe:
    name = tree["method"]["name"]
    method = find_method(name)
    views = base.get_default_views(method)
    if not views:
        raise InputError(f"{name} {base.wrong_method_message}")
    paper_views = {"views": {name: view.model_dump() for name, view in views.items()}}
    for view in views.values():  # a method's own views are code that has been imported already
        for code in getattr(view, "custom_code", ()):
            register_code(code.name, "views")
    recipe: AnyRecipe = validate_settings(_get_recipe_type(method, base), merge_configs(paper_views, tree))
    for name, view in recipe.views:
        minimum, maximum = method.view_counts.get(name, (views[name].count,) * 2)
        if view.count < minimum or (maximum is not None and view.count > maximum):
            if maximum is None:
                allowed = f"at least {minimum}"
            else:
                allowed = str(minimum) if minimum == maximum else f"{minimum} to {maximum}"
            raise InputError(f"views.{name}.count must be {allowed} for {recipe.method.name}, not {view.count}.")
    return recipe


def check_settings_apply(requested: BaseRecipe, resolved: BaseRecipe) -> None:
    """Refuse a setting that the user changed and that nothing would read, given the resolved others."""
    optimizer = resolved.optimizer
    requirements = {
        "optimizer.betas": (optimizer.name in ("adamw", "muon"), "optimizer.name adamw or muon"),
        "optimizer.momentum": (optimizer.name != "adamw", "optimizer.name larc, lars, muon or sgd"),
        "optimizer.trust": (optimizer.name in ("larc", "lars"), "optimizer.name larc or lars"),
        "optimizer.clip_by": (optimizer.clip, "optimizer.clip"),
        "optimizer.initial_lr": (optimizer.warmup, "optimizer.warmup"),
        "optimizer.lr_batch_size": (optimizer.lr_scaling != "none", "an optimizer.lr_scaling"),
        "runtime.pin_memory": (not getattr(resolved, "resident", False), "resident=false"),
        "data.extra_share": (getattr(resolved.data, "extra", True), "data.extra"),
        "data.blank": (getattr(resolved.data, "tile", True), "data.tile"),
    }
    changed = flatten_config(requested.model_dump(include={"optimizer", "data", "runtime"}, exclude_defaults=True))
    for name, (is_read, requirement) in requirements.items():
        if name in changed and not is_read:
            raise InputError(f"{name} has no effect without {requirement}.")


def _format_validation_error(error: Any, model: type[BaseModel]) -> str:
    path = ".".join(str(part) for part in error["loc"])
    if error["type"] != "extra_forbidden":
        reason = error["msg"].removeprefix("Value error, ")
        if error["type"] == "model_type":
            reason = f"it is a section, so set its entries, as in {path}.NAME=VALUE"
        return f"Bad setting {path} = {error['input']!r}: {reason}." if path else f"Bad settings: {reason}."
    name = next(iter(flatten_config({path: error["input"]})), path)
    if issubclass(model, BaseRecipe) and name in _list_setting_names(Recipe):
        return f"The setting {name} is for images, and these are molecules."
    suggestion = _suggest_setting(name, list(_list_setting_names(model)))
    return f"Unknown setting {name!r}. Did you mean {suggestion!r}?"


def _list_setting_names(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _list_setting_names(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name


def _suggest_setting(unknown_name: str, names: list[str]) -> str:
    """Compare as many trailing components as `unknown_name` has, so that `lr` finds `optimizer.lr`."""
    unknown_name = unknown_name.lower().replace("learning_rate", "lr")
    depth = unknown_name.count(".") + 1
    suffixes = {".".join(name.split(".")[-depth:]): name for name in reversed(names)}
    return suffixes[get_close_matches(unknown_name, suffixes, n=1, cutoff=0)[0]]
