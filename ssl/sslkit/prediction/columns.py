"""The columns that `predict` writes."""

from typing import Any

import torch
from torch import Tensor

from sslkit.prediction.head import Head

_LABEL_SETS = ("", "yes", "no", "yes|no")


def compute_outputs(head: Head, features: Tensor, device: torch.device) -> Tensor:
    """The predictions, any ensemble's spread, then the novelty. This is all that is kept of each batch of features."""
    features = features.to(device)
    novelty = head.novelty.compute_novelty(features) if head.novelty else features.new_zeros(len(features))
    parts = [head.predict(features), head.compute_spread(features), novelty.double()]
    return torch.column_stack([part for part in parts if part is not None]).cpu()


def build_prediction_columns(head: Head, outputs: Tensor, coverage: float) -> dict[str, list[Any]]:
    values, *spread = outputs[:, :-1].split(len(head.names), dim=1)
    columns: dict[str, list[Any]] = {}
    if head.task == "classification":
        columns["predicted"] = [head.names[index] for index in values.argmax(1).tolist()]
    columns |= _name_columns("predicted", head.names, _to_own_units(head, values))
    if spread:
        columns |= _name_columns("spread", head.names, spread[0].T.tolist())
    if head.calibration:
        scale = head.calibration.compute_error_scale(spread[0] if spread else None)
        columns |= _build_conformal_columns(head, values, scale * head.calibration.compute_error_bound(coverage))
        columns["coverage"] = [coverage] * len(values)
    if head.novelty:
        columns["novelty"] = outputs[:, -1].tolist()
        columns["is_novel"] = (outputs[:, -1] > 1).tolist()
    return columns


def _to_own_units(head: Head, values: Tensor) -> list[list[float]]:
    """By column."""
    return (10**values if head.is_log else values).T.tolist()


def _name_columns(prefix: str, names: list[str], columns: list[list[Any]]) -> dict[str, list[Any]]:
    return {f"{prefix} {name}": column for name, column in zip(names, columns, strict=True)}


def _build_conformal_columns(head: Head, values: Tensor, bound: Tensor) -> dict[str, list[Any]]:
    if head.task == "regression":
        lows = _name_columns("low", head.names, _to_own_units(head, values - bound))
        return lows | _name_columns("high", head.names, _to_own_units(head, values + bound))
    if head.task == "multi-label":
        codes = (1 - values <= bound) + 2 * (values <= bound)
        return _name_columns("set", head.names, [[_LABEL_SETS[code] for code in row] for row in codes.T.tolist()])
    ranked = values.argsort(dim=1, descending=True)
    sizes = (1 - values <= bound).sum(1).tolist()
    sets = [row[:size].tolist() for row, size in zip(ranked, sizes, strict=True)]
    return {"set": ["|".join(head.names[index] for index in members) for members in sets]}
