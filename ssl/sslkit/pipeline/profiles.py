"""Pools embeddings by group, after standardising each batch by its control samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from sslkit.data.labels.columns import UNLABELLED, find_column, get_column_values, normalise_name
from sslkit.data.sources import Source
from sslkit.errors import InputError, format_suggestion
from sslkit.export.feature_files import Columns
from sslkit.pipeline.embedding import Embeddings

_MIN_CONTROLS = 2
_MIN_RELATIVE_STD = 0.01  # of a feature's deviation over all samples


@dataclass(frozen=True)
class Pooling:
    group_columns: list[str]
    batch_column: str | None
    control: tuple[str, str] | None  # a column, and its value in control samples
    location: str

    @staticmethod
    def create(source: Source, group: str | Sequence[str] | None, batch: str | None, control: str | None) -> "Pooling":
        """Make every check that needs no features."""
        if batch and not control:
            raise InputError("--batch needs --control COLUMN=VALUE, which marks the samples to standardise by.")
        column, has_value, value = (control or "").partition("=")
        if control and not has_value:
            raise InputError(f"Write --control as COLUMN=VALUE, such as compound=DMSO, not {control!r}.")
        groups = [group] if isinstance(group, str) else group or ()
        pooling = Pooling(
            [find_column(source.columns, name, source.location) for name in groups],
            batch and find_column(source.columns, batch, source.location),
            (find_column(source.columns, column, source.location), normalise_name(value)) if control else None,
            source.location,
        )
        if source.table is not None and (groups or control):
            columns = source.table.to_pydict()
            pooling._number_rows(columns, pooling.group_columns)
            pooling._list_batches(columns)
        return pooling

    def apply(self, embeddings: Embeddings) -> Embeddings:
        features = torch.from_numpy(embeddings.features)
        floor = _MIN_RELATIVE_STD * features.std(0) if self.control else 0
        for rows, controls in self._list_batches(embeddings.columns):
            # A feature that is constant among the controls would otherwise outweigh all others.
            std = features[controls].std(0).clamp_min(floor)
            features[rows] = torch.where(std > 0, (features[rows] - features[controls].mean(0)) / std, 0)
        return self._pool(embeddings) if self.group_columns else embeddings

    def _read_column(self, columns: Columns, name: str) -> list[str]:
        return get_column_values(columns[name], name, self.location)

    def _number_rows(self, columns: Columns, names: list[str]) -> tuple[list[tuple[str, ...]], np.ndarray]:
        """The distinct combinations of those columns, in order of appearance, and each row's index among them."""
        cells = {name: self._read_column(columns, name) for name in names}
        for name, values in cells.items():
            if UNLABELLED in values:
                raise InputError(
                    f"The column {name!r} of {self.location} is empty for {values.count(UNLABELLED):,} samples."
                )
        numbers: dict[tuple[str, ...], int] = {}
        rows = [numbers.setdefault(key, len(numbers)) for key in zip(*cells.values(), strict=True)]
        return list(numbers), np.array(rows, np.int64)

    def _list_batches(self, columns: Columns) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each batch's rows, and those of its controls."""
        if not self.control:
            return []
        column, value = self.control
        cells = self._read_column(columns, column)
        if value not in cells:
            raise InputError(
                f"No sample of {self.location} has {column} = {value!r}.{format_suggestion(value, set(cells))}"
            )
        is_control = np.array(cells) == value
        keys, numbers = (
            self._number_rows(columns, [self.batch_column])
            if self.batch_column
            else ([("",)], np.zeros(len(cells), int))
        )
        batches = np.split(numbers.argsort(stable=True), np.bincount(numbers).cumsum()[:-1])
        for (name,), rows in zip(keys, batches, strict=True):
            if is_control[rows].sum() < _MIN_CONTROLS:
                batch = f"The batch {name!r} of " * bool(name)
                raise InputError(
                    f"{batch}{self.location} has fewer than {_MIN_CONTROLS} samples with {column} = {value!r}."
                )
        return [(rows, rows[is_control[rows]]) for rows in batches]

    def _pool(self, embeddings: Embeddings) -> Embeddings:
        """Columns are kept where each group has one value."""
        keys, numbers = self._number_rows(embeddings.columns, self.group_columns)
        features = torch.from_numpy(embeddings.features)
        counts = np.bincount(numbers)
        sums = features.new_zeros(len(keys), features.shape[1]).index_add_(0, torch.from_numpy(numbers), features)
        pooled = Embeddings((sums.numpy() / counts[:, None]).astype(np.float32), ["/".join(key) for key in keys])
        first_rows = np.unique(numbers, return_index=True)[1]
        representatives = first_rows[numbers].tolist()
        pooled.name_column = "group"
        pooled.columns = {
            name: [values[row] for row in first_rows.tolist()]
            for name, values in embeddings.columns.items()
            if name in self.group_columns or values == [values[row] for row in representatives]
        } | {"sample_count": counts.tolist()}
        return pooled
