"""Splits labelled samples into training and test sets, and checks for leakage between them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from sslkit.console import logger
from sslkit.data.labels.columns import UNLABELLED
from sslkit.data.labels.targets import Targets, check_learnable
from sslkit.errors import InputError
from sslkit.evaluation.probes.feature_dataset import FeatureDataset
from sslkit.evaluation.splits import NEVER_HELD_OUT, assign_folds, list_folds, split_largest_groups_first

_MAX_DUPLICATE_FRACTION = 0.01  # a few blank tiles or duplicates do not invalidate a test set
_REPEAT_COUNT = 3
SplitStrategy = Literal["folds", "repeated folds", "one fold", "largest first"]


@dataclass(frozen=True)
class DatasetSplit:
    """The usable images of `--train` or of `--test`."""

    location: str
    targets: Targets
    hashes: Tensor
    groups: list[str] | None
    noun: str = "images"
    copies: Tensor | None = None  # equal for near-duplicates, in both splits


def collect_selection_hashes(encoders: Iterable[Any]) -> frozenset[int]:
    return frozenset(sample_hash for encoder in encoders for sample_hash in encoder.selected_on)


def _check_no_selection_leakage(count: int, tested: int, test: DatasetSplit) -> None:
    description = f"{count:,} of the {tested:,} {test.noun} in {test.location}"
    description += " were used to select the checkpoint (--val) or to fine-tune the encoder"
    if count > _MAX_DUPLICATE_FRACTION * tested:
        advice = "Pass a disjoint --test set, or after --val, score RUN@last."
        raise InputError(f"Data leakage: {description}. {advice}")
    logger.info(f"{description}. They are left out of the test.")


def _drop_tested_copies(split: DatasetSplit, train_rows: Tensor, test_rows: Tensor) -> tuple[Tensor, Tensor]:
    """Merging groups that share a copy would join them all through their blank images."""
    if split.copies is None:
        return train_rows, test_rows
    classes = split.targets.values if split.targets.task == "classification" else torch.zeros(len(split.targets))
    for identities in (split.copies, split.hashes):
        kept_rows = train_rows[~torch.isin(identities[train_rows], identities[test_rows])]
        if len(kept_rows) > 1 and torch.isin(classes[train_rows], classes[kept_rows]).all():
            return kept_rows, test_rows
    return train_rows, test_rows


def _assign_by_identity(targets: Targets, identities: Tensor, seed: int) -> Tensor:
    _, first, inverse = np.unique(identities.numpy(), return_index=True, return_inverse=True)
    return assign_folds(targets, torch.from_numpy(first[inverse]) if len(first) < len(inverse) else None, seed)


class EvaluationSplits:
    """Pairs of training and test rows. A single dataset is split by `strategy`, by default into five folds.

    Copies then share a fold, as the samples of a group do. Where groups part them, they are not trained on.
    """

    def __init__(
        self,
        splits: list[DatasetSplit],
        selected: frozenset[int],
        allow_selected: bool = False,
        strategy: SplitStrategy = "folds",
    ) -> None:
        """`selected` holds the hashes of the samples whose labels selected or trained an encoder."""
        train = splits[0]
        test = splits[-1]
        self.group_names = sorted({name for split in splits for name in split.groups or ()} - {UNLABELLED})
        self.groups = [self._encode_groups(split.groups) for split in splits]
        if len(splits) == 2:
            self.pairs = [(torch.arange(len(train.targets)), torch.arange(len(test.targets)))]
        else:
            self.pairs = [_drop_tested_copies(train, *pair) for pair in self._split_once(train, strategy)]
        is_selected = torch.isin(test.hashes, torch.tensor(list(selected), dtype=torch.int64))
        tested = torch.cat([test_rows for _, test_rows in self.pairs])
        if is_selected[tested].any() and not allow_selected:
            _check_no_selection_leakage(int(is_selected[tested].sum()), len(tested), test)
            self.pairs = [(train_rows, test_rows[~is_selected[test_rows]]) for train_rows, test_rows in self.pairs]
        self.test_indices = torch.cat([test_rows for _, test_rows in self.pairs])
        self.test_groups = None if self.groups[-1] is None else self.groups[-1][self.test_indices]
        identical = sum(
            int(torch.isin(test.hashes[test_rows], train.hashes[train_rows]).sum())
            for train_rows, test_rows in self.pairs
        )
        shared = set(train.groups or ()) & set(test.groups or ()) - {UNLABELLED} if len(splits) == 2 else set()
        self.metadata: dict[str, Any] = {
            "samples": train.noun,
            "task": train.targets.task,
            "classes": train.targets.names,
            "train_images": len(train.targets if len(self.pairs) > 1 else self.pairs[0][0]),
            "test_images": len(self.test_indices.unique()),
            "test_is_held_out_from_train": len(splits) == 1,
            "held_out_by_group": len(splits) == 1 and train.groups is not None,
            "folds": len(self.pairs),
            "test_groups": 0 if self.test_groups is None else len(self.test_groups.unique()),
            "identical_images": identical,
            "shared_groups": len(shared),
        }
        if train.targets.is_log:
            self.metadata["log"] = True
        selected_count = int(is_selected[self.test_indices].sum())
        if selected_count:
            self.metadata["selected_images"] = selected_count
        if identical:
            count = f"{identical:,} of the {len(self.test_indices):,}"
            logger.warning(f"{count} tested {test.noun} are identical to a training {test.noun[:-1]}.")
        if train.copies is not None and test.copies is not None:
            similar = sum(
                int(torch.isin(test.copies[test_rows], train.copies[train_rows]).sum())
                for train_rows, test_rows in self.pairs
            )
            self.metadata["near_duplicate_images"] = max(0, similar - identical)
            if similar > identical:
                count = f"{similar - identical:,} of the {len(self.test_indices):,}"
                logger.warning(f"{count} tested {test.noun} are near-duplicates of a training {test.noun[:-1]}.")
        if shared:
            logger.warning(
                f"{len(shared):,} groups, such as {min(shared)!r}, are in both {train.location} and {test.location}."
            )

    def apply(self, datasets: list[FeatureDataset]) -> list[tuple[FeatureDataset, FeatureDataset]]:
        """Each fold's training and test part, from the training dataset and any test dataset."""
        return [(datasets[0][train_rows], datasets[-1][test_rows]) for train_rows, test_rows in self.pairs]

    def _encode_groups(self, groups: list[str] | None) -> Tensor | None:
        """An image without a group is one of its own."""
        numbers = {name: number for number, name in enumerate(self.group_names)}
        return (
            torch.tensor([numbers.get(name, len(numbers) + index) for index, name in enumerate(groups)])
            if groups
            else None
        )

    def _split_once(self, split: DatasetSplit, strategy: SplitStrategy) -> list[tuple[Tensor, Tensor]]:
        if strategy == "largest first":
            assert self.groups[0] is not None
            train_rows, test_rows = split_largest_groups_first(self.groups[0])
            if len(train_rows) < 2 or len(test_rows) < 2 or len(test_rows) > len(train_rows):
                raise InputError(f"{split.location} has too few scaffolds to split by. Give --test, or --split random.")
            check_learnable(
                split.targets[train_rows], split.targets[test_rows], f"the training scaffolds of {split.location}"
            )
            return [(train_rows, test_rows)]
        seeds = range(_REPEAT_COUNT if strategy == "repeated folds" else 1)
        pairs = [pair for seed in seeds for pair in self._list_folds(split, seed)]
        return pairs[:1] if strategy == "one fold" else pairs

    def _list_folds(self, split: DatasetSplit, seed: int) -> list[tuple[Tensor, Tensor]]:
        folds = self._split_into_folds(split, seed)
        untested = int((folds == NEVER_HELD_OUT).sum())
        if untested and not seed:
            logger.info(f"{untested:,} {split.noun} are never tested, because no other fold has their class.")
        return [((folds != fold).nonzero()[:, 0], (folds == fold).nonzero()[:, 0]) for fold in list_folds(folds)]

    def _split_into_folds(self, split: DatasetSplit, seed: int) -> Tensor:
        if self.groups[0] is not None:
            folds = assign_folds(split.targets, self.groups[0], seed)
        else:
            # Where a chain of near-duplicates spans a whole class, that class could not be tested.
            options = [
                _assign_by_identity(split.targets, identities, seed)
                for identities in (split.copies, split.hashes)
                if identities is not None
            ]
            folds = min(options, key=lambda option: int((option == NEVER_HELD_OUT).sum()))
        tested = split.targets[folds != NEVER_HELD_OUT]
        if not len(tested) or (tested.task == "classification" and len(tested.values.unique()) < 2):
            units = f"different {split.noun}" if split.groups is None else "groups"
            per_class = " per class" * (tested.task == "classification")
            raise InputError(f"{split.location} has too few {units}{per_class} to hold some out. Give --test.")
        return folds
