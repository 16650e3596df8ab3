"""Prediction targets: one class, several labels, or numbers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from sslkit.console import logger
from sslkit.data.labels.columns import BOOLEAN, FRACTION, LIST, NUMBER, UNLABELLED, get_column_key, may_be_continuous
from sslkit.data.sources import Source
from sslkit.errors import InputError, format_suggestion

Task = Literal["classification", "multi-label", "regression", "segmentation"]
MAX_TARGETS = 5_000
MAX_VALUES = 200_000_000
_MAX_LIST_CHARACTERS = 100_000
_FORMATTED_NUMBER = re.compile(r"[-+\u2212(]?([$€£]\s?\d[\d.,]*|\d[\d.,]*\s?[%€]|\d{1,3}([,.' \xa0]\d{3})+[.,]\d+)\)?")
_MIN_ADVISED_RATIO = 300
_BOUND = re.compile(r"([<>]=?|[≤≥])\s*")
Columns = dict[str, list[str]]


@dataclass(frozen=True)
class Targets:
    task: Task
    names: list[str]  # of the classes, labels or quantities
    values: Tensor  # (N,) class indices with -1 for missing, or (N, names) float64 with NaN
    censoring: Tensor | None = None  # like `values`: 1 where the true value is above it, -1 where below, and else 0
    is_log: bool = False  # whether `values` are log10 of the table's

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Tensor) -> "Targets":
        return replace(
            self, values=self.values[rows], censoring=None if self.censoring is None else self.censoring[rows]
        )

    def to_log10(self) -> "Targets":
        if self.task != "regression":
            raise InputError(f"--log is for quantities, and the task is {self.task}.")
        for name, column in zip(self.names, self.values.T, strict=True):
            if (column <= 0).any():
                raise InputError(
                    f"--log needs positive values, and the column {name!r} has {float(column[column <= 0][0]):g}."
                )
        return replace(self, values=self.values.log10(), is_log=True)

    @property
    def is_labelled(self) -> Tensor:
        return self.values >= 0 if self.task == "classification" else ~self.values.isnan().all(1)


def respect_bounds(predicted: Tensor, values: Tensor, censoring: Tensor | None) -> Tensor:
    """`predicted`, but equal to a censored value wherever it lies on the true side of it. The error is then 0."""
    return predicted if censoring is None else torch.where(censoring * (predicted - values) > 0, values, predicted)


def advise_on_log_transform(targets: Targets) -> None:
    for name, column in (
        zip(targets.names, targets.values.T, strict=True) if targets.task == "regression" and not targets.is_log else ()
    ):
        known = column[~column.isnan()].numpy()
        low, high = np.quantile(known, (0.05, 0.95))
        if known.min() > 0 and high > _MIN_ADVISED_RATIO * low:
            logger.warning(
                f"{name!r} spans {low:.3g} to {high:.3g}, so its largest values decide the score. Add --log."
            )
            return


def read_targets(sources: Sequence[Source], columns: Sequence[str], task: Task | None) -> list[Targets]:
    """One per source. The first is for training, and the others may hold no class that it lacks."""
    tables = [source.read_annotations(columns) for source in sources]
    location = " or ".join(source.location for source in sources)
    if any(None in table for table in tables) and task is None:
        task = "classification"
    if columns:
        tables = [_align_columns(table, tables[0], location) for table in tables]
    names = [name or "label" for name in tables[0]]
    cells = {
        name: [cell for table in tables for cell in list(table.values())[index]] for index, name in enumerate(names)
    }
    if task != "classification" and len(cells) == 1:
        cells = _unpack_list_column(*next(iter(cells.items())), task, location) or cells
    task = task or _infer_task(cells, location)
    targets = _parse_classes(cells) if task == "classification" else _parse_numbers(cells, task, location)
    parts = [targets[rows] for rows in torch.arange(len(targets)).split([len(source) for source in sources])]
    for part, source in zip(parts, sources, strict=True):
        if not part.is_labelled.any():
            raise InputError(f"No {source.noun[:-1]} in {source.location} has a label.")
    check_learnable(parts[0], parts[-1], sources[0].location)
    return parts


def _align_columns(
    table: dict[str | None, list[str]], reference: dict[str | None, list[str]], location: str
) -> dict[str | None, list[str]]:
    """`table` with its columns in the order of `reference`'s, matched by name."""
    by_key = {get_column_key(str(name)): cells for name, cells in table.items()}
    unmatched = by_key.keys() ^ {get_column_key(str(name)) for name in reference}
    if unmatched:
        raise InputError(f"--target matches the column {min(unmatched)!r} in only one of {location}.")
    return {name: by_key[get_column_key(str(name))] for name in reference}


def check_learnable(train: Targets, test: Targets, location: str) -> None:
    if train.task != "classification":
        varies = train.values.nan_to_num(-torch.inf).amax(0) > train.values.nan_to_num(torch.inf).amin(0)
        if not (varies.all() if train.task == "regression" else varies.any()):
            raise InputError(f"{train.names[int(varies.byte().argmin())]!r} has no two different values in {location}.")
        return
    known, tested = (
        {targets.names[number] for number in targets.values[targets.values >= 0].unique()} for targets in (train, test)
    )
    if len(known) < 2:
        raise InputError(f"A probe needs at least 2 classes, and {location} has only {min(known)!r}.")
    unknown = sorted(tested - known)
    if unknown:
        raise InputError(
            f"The test class {unknown[0]!r} is not among those of {location}.{format_suggestion(unknown[0], known)}"
        )


def _get_distinct_values(cells: list[str]) -> set[str]:
    return set(cells) - {UNLABELLED}


def _unpack_list_column(column: str, cells: list[str], task: Task | None, location: str) -> Columns | None:
    """A column of vectors, or of lists of names, as one column each. None for any other column."""
    distinct = _get_distinct_values(cells)
    if distinct and all(map(LIST.fullmatch, distinct)):
        lists = {cell: _parse_list(cell) for cell in distinct}
        entries = {entry for items in lists.values() for entry in items}
        lengths = set(map(len, lists.values()))
        if len(lengths) == 1 and all(
            not entry or NUMBER.fullmatch(entry) or entry.lower() in BOOLEAN for entry in entries
        ):
            whole = all(map(str.isdigit, entries - {UNLABELLED})) and not entries <= {"0", "1", UNLABELLED}
            if not (whole and task == "multi-label"):  # or else they are the numbers of labels
                lists[UNLABELLED] = [UNLABELLED] * _check_target_count(min(lengths), len(cells), column, location)
                return {f"{column} {index}": [lists[cell][index] for cell in cells] for index in range(min(lengths))}
    elif task == "multi-label" and not {cell.lower() for cell in distinct} <= set(BOOLEAN):
        separator = next((separator for separator in "|;," if any(separator in cell for cell in distinct)), None)
        lists = {cell: [entry.strip() for entry in cell.split(separator)] for cell in distinct}
    else:
        return None
    names = sorted({entry for items in lists.values() for entry in items} - {UNLABELLED})
    _check_target_count(len(names), len(cells), column, location)
    return {name: [cell and "01"[name in lists[cell]] for cell in cells] for name in names}


def _check_target_count(count: int, rows: int, column: str, location: str) -> int:
    if count > MAX_TARGETS or count * rows > MAX_VALUES:
        raise InputError(
            f"The column {column!r} of {location} holds {count:,} targets for {rows:,} images. "
            f"The limit is {MAX_TARGETS:,} targets, and {MAX_VALUES:,} for their product."
        )
    return count


def _parse_list(cell: str) -> list[str]:
    if len(cell) > _MAX_LIST_CHARACTERS:
        raise InputError(f"A list of labels is longer than the limit of {_MAX_LIST_CHARACTERS:,} characters.")
    quoted = re.findall(r"""'([^']*)'|"([^"]*)\"""", cell)
    if quoted:
        return [single or double for single, double in quoted]
    entries = [entry.strip() for entry in cell[1:-1].split("," if "," in cell else None)]
    return [UNLABELLED if entry in ("nan", "None", "null") else re.sub(r"\.0*$", "", entry) for entry in entries]


def _infer_task(cells: Columns, location: str) -> Task:
    distinct = set().union(*map(_get_distinct_values, cells.values()))
    if any(map(FRACTION.fullmatch, distinct)):
        for name, values in cells.items():
            if _get_distinct_values(values) and {cell.lower() for cell in _get_distinct_values(values)} <= set(BOOLEAN):
                raise InputError(
                    f"The column {name!r} of {location} is binary, and other targets are quantities. Score them in "
                    f"separate commands, or add --task regression."
                )
        return "regression"
    column = next(iter(cells))
    are_numbers = all(map(NUMBER.fullmatch, distinct))
    outlier = next((cell for cell in sorted(distinct) if _FORMATTED_NUMBER.fullmatch(cell)), None)
    if outlier:
        raise InputError(
            f"The targets of {location} hold values such as {outlier!r}. Write plain numbers with a decimal point, "
            f"or add --task classification."
        )
    if len(cells) > 1:
        if are_numbers and not distinct <= {"0", "1"}:
            raise InputError(
                f"The targets of {location} hold whole numbers such as {min(distinct - {'0', '1'})}. Add --task "
                f"regression, or for multi-label, write 0, 1 or nothing."
            )
        return "multi-label"
    if may_be_continuous(column, cells[column]):
        text = sorted(cell for cell in distinct if not NUMBER.fullmatch(cell))
        raise InputError(
            f"The column {column!r} of {location} holds {len(distinct) - len(text):,} different whole numbers"
            + (f" and {text[0]!r}. For regression, replace that with a number or leave it empty. " if text else ". ")
            + "Add --task regression or --task classification."
        )
    for cell in sorted(distinct):
        parts = re.split(r"\s*[|;,]\s*|\s+", cell)
        if len(parts) > 1 and set(parts) <= distinct:
            raise InputError(
                f"The column {column!r} of {location} has {cell!r}, and each of its parts alone. "
                f"Add --task multi-label or --task classification."
            )
    return "classification"


def _parse_classes(cells: Columns) -> Targets:
    if len(cells) > 1:
        raise InputError("Classification takes one --target. Several are for multi-label and regression.")
    (column,) = cells.values()
    names = sorted(_get_distinct_values(column))
    numbers = {name: number for number, name in enumerate(names)}
    return Targets("classification", names, torch.tensor([numbers.get(cell, -1) for cell in column]))


def _parse_numbers(cells: Columns, task: Task, location: str) -> Targets:
    def parse_value(cell: str, column: str) -> float:
        if task == "multi-label" and cell.lower() in BOOLEAN:
            return BOOLEAN[cell.lower()]
        number = _BOUND.sub("", cell, 1) if _BOUND.match(cell) else cell
        if task == "regression" and NUMBER.fullmatch(number) and np.isfinite(float(number)):
            return float(number)
        expected = "0 and 1, or yes and no" if task == "multi-label" else "plain numbers with a decimal point"
        raise InputError(f"The column {column!r} of {location} holds {cell!r}, and {task} takes {expected}.")

    columns = []
    for column, texts in cells.items():
        values = {cell: parse_value(cell, column) for cell in sorted(_get_distinct_values(texts))}
        columns.append([values.get(cell, np.nan) for cell in texts])
    signs = {">": 1, "≥": 1, "<": -1, "≤": -1}
    censoring = torch.tensor(
        [[signs.get(cell[:1], 0) for cell in texts] for texts in cells.values()], dtype=torch.int8
    ).T
    return Targets(
        task, list(cells), torch.tensor(columns, dtype=torch.float64).T, censoring if censoring.any() else None
    )
