"""Every setting of an evaluation."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, field_validator

from sslkit.config.loader import Overrides, parse_overrides
from sslkit.config.schema import ConfigTree, FileSettings, MoleculeFileSettings, overlay_config, validate_settings
from sslkit.data.images.decode_options import NameList
from sslkit.data.labels.targets import Task
from sslkit.encoders.readout import Readout
from sslkit.errors import InputError, format_suggestion
from sslkit.evaluation.dense.heads import UNetSettings
from sslkit.evaluation.probes.fitting import PROBES
from sslkit.evaluation.sgd_probe import SGDSettings

_ALLOWED_PROBES = {"classification": [*PROBES, "auto", "sgd"], "segmentation": ["linear", "unet"]}


def _to_list(value: Any) -> Any:
    return [str(item) for item in value] if isinstance(value, list | tuple) else [] if value is None else [str(value)]


class _DataOverrides(FileSettings, MoleculeFileSettings):
    """Each kind of sample refuses the other's."""


class EvaluationConfig(Readout):
    target: Annotated[tuple[str, ...], BeforeValidator(_to_list)] = ()
    group: Annotated[tuple[str, ...], BeforeValidator(_to_list)] = ()
    task: Task | None = None
    split: Literal["scaffold", "scaffold-folds", "scaffold-repeats", "random"] | None = None  # of molecules
    probes: NameList = ()
    ignore: NameList | None = None  # values of masks
    curve: bool = True
    sgd: SGDSettings = SGDSettings()
    unet: UNetSettings = UNetSettings()
    log: bool = False  # whether quantities are fitted and scored as their log10
    data: _DataOverrides = _DataOverrides()

    @field_validator("probes")
    @classmethod
    def _check_probe_names(cls, probes: tuple[str, ...]) -> tuple[str, ...]:
        names = [part.strip().lower().replace("_", "-") for probe in probes for part in probe.split(",")]
        for name in names:
            known = [*PROBES, "auto", "sgd", "unet"]
            if name not in known:
                raise ValueError(f"there is no probe {name!r}.{format_suggestion(name, known)}".removesuffix("."))
        return tuple(dict.fromkeys(names))

    @property
    def readout(self) -> Readout:
        return Readout(features=self.features, blocks=self.blocks)

    @property
    def data_overrides(self) -> ConfigTree:
        return {"data": self.data.model_dump(exclude_unset=True)}

    def get_probes(self, task: Task) -> list[str]:
        allowed = _ALLOWED_PROBES.get(task, [*PROBES, "auto"])
        unsupported = [name for name in self.probes if name not in allowed]
        if unsupported:
            raise InputError(f"The probe {unsupported[0]} is not for {task}. Choose from: {', '.join(allowed)}.")
        return list(self.probes) or [name for name in ("linear", "knn") if name in allowed]


def merge_evaluation_options(options: ConfigTree, overrides: Overrides) -> ConfigTree:
    """The `options` that were provided, with `overrides` on top."""
    provided = {
        name: value
        for name, value in options.items()
        if value not in (None, (), []) and (name, value) != ("log", False)
    }
    return overlay_config(provided, parse_overrides(overrides))


def build_evaluation_config(options: ConfigTree, overrides: Overrides = ()) -> EvaluationConfig:
    evaluation_config = validate_settings(EvaluationConfig, merge_evaluation_options(options, overrides))
    for name in {"sgd", "unet"} & evaluation_config.model_fields_set - set(evaluation_config.probes):
        raise InputError(f"The {name}.* settings need --probes {name}.")
    return evaluation_config
