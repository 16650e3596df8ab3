"""Seeded folds that keep groups whole, and classes as even as those allow."""

import torch
from torch import Tensor

from sslkit.data.labels.targets import Targets

FOLD_COUNT = 5
NEVER_HELD_OUT = -1


def build_permutation(count: int, seed: int = 0) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def order_by_stratum(strata: Tensor, seed: int = 0) -> Tensor:
    """The rows in the order of their strata, and shuffled within each."""
    order = build_permutation(len(strata), seed)
    return order[strata[order].argsort(stable=True)]


def _assign_round_robin(strata: Tensor, seed: int) -> Tensor:
    folds = torch.empty_like(strata)
    folds[order_by_stratum(strata, seed)] = torch.arange(len(strata)) % FOLD_COUNT
    return folds


def assign_stratified_folds(labels: Tensor) -> Tensor:
    """A fold index per sample, assigned round-robin within each class. A class's only sample is never held out."""
    by_class = order_by_stratum(labels)
    assigned = by_class[labels.bincount()[labels[by_class]] > 1]
    folds = torch.full_like(labels, NEVER_HELD_OUT)
    folds[assigned] = torch.arange(len(assigned)) % FOLD_COUNT
    return folds


def compute_strata(targets: Targets) -> Tensor:
    """The stratum of each sample: its class, its rarest positive label, or a quantile bin of its first value."""
    values = targets.values
    if targets.task == "classification":
        return values
    if targets.task == "segmentation":
        return torch.zeros(len(values), dtype=torch.int64)
    if targets.task == "regression":
        return values[:, 0].argsort(stable=True).argsort() // FOLD_COUNT
    positive = values > 0
    rarity = positive.sum(0).argsort(descending=True, stable=True).argsort() + 1
    return (positive * rarity.int()).amax(1).long()


def assign_folds(targets: Targets, groups: Tensor | None = None, seed: int = 0) -> Tensor:
    """A fold index per sample. A class that only one fold has cannot be predicted, so it is never held out."""
    strata = compute_strata(targets)
    if groups is None:
        folds = _assign_round_robin(strata, seed)
    else:
        numbers = groups.unique(return_inverse=True)[1]
        span = int(strata.max()) + 1
        pairs, counts = (numbers * span + strata).unique(return_counts=True)
        commonest = dict(divmod(pair, span) for pair in pairs[counts.argsort(stable=True)].tolist())
        folds = _assign_round_robin(torch.tensor([commonest[number] for number in range(len(commonest))]), seed)[
            numbers
        ]
    classes = targets.values if targets.task == "classification" else torch.zeros_like(folds)
    spread = ((classes * FOLD_COUNT + folds).unique() // FOLD_COUNT).bincount()
    return folds.where(spread[classes] > 1, NEVER_HELD_OUT)


def split_largest_groups_first(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The training and the test rows of MoleculeNet's 80/10/10 split, so the test set gets the rarest groups."""
    members: dict[int, list[int]] = {}
    for row, group in enumerate(groups.tolist()):
        members.setdefault(group, []).append(row)
    train = list[int]()
    validation = list[int]()
    test = list[int]()
    for rows in sorted(members.values(), key=lambda rows: (len(rows), rows[0]), reverse=True):
        if len(train) + len(rows) <= 0.8 * len(groups):
            train += rows
        elif len(train) + len(validation) + len(rows) <= 0.9 * len(groups):
            validation += rows
        else:
            test += rows
    return torch.tensor(sorted(train), dtype=torch.int64), torch.tensor(sorted(test), dtype=torch.int64)


def list_folds(folds: Tensor) -> list[int]:
    return [fold for fold in folds.unique().tolist() if fold != NEVER_HELD_OUT]
