"""Tracks the encoder that scores best on `--val`, and the hashes of the samples that selected it.

Both live in the run's checkpoints, so that they are saved, checked and rewound with everything else.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from sslkit.training.checkpoints import Checkpoint
from sslkit.training.run_directory import MetricsRecord

_BEST_PREFIX = "kept."
_SELECTION_HASHES_KEY = "selection.images"
INHERITED_HASHES_KEY = "selection.inherited"


class BestCheckpointTracker:
    def __init__(self, model: nn.Module, inherited: Iterable[int]) -> None:
        """`inherited` holds the hashes of the samples that selected the encoders which this run builds on."""
        self._model = model
        self._inherited = set(inherited)
        self._images = set[int]()
        self._weights: dict[str, Tensor] = {}
        self._step = 0
        self._accuracy = -1.0

    @property
    def inherited(self) -> frozenset[int]:
        return frozenset(self._inherited)

    def update(self, step: int, accuracy: float, hashes: list[int]) -> MetricsRecord:
        self._images.update(hashes)
        if accuracy > self._accuracy:
            self._step = step
            self._accuracy = accuracy
            self._weights = {name: value.to("cpu", copy=True) for name, value in self._model.state_dict().items()}
        return {"kept_step": self._step}

    def add_to_checkpoint(self, checkpoint: Checkpoint, last_prefix: str) -> None:
        """The prefixes let the encoders load without their method being imported."""
        checkpoint.state["encoder_prefix"] = _BEST_PREFIX if self._weights else last_prefix
        if self._weights:
            checkpoint.state["kept"] = {"step": self._step, "accuracy": self._accuracy, "last_prefix": last_prefix}
            checkpoint.tensors.update({_BEST_PREFIX + name: value for name, value in self._weights.items()})
        for name, hashes in ((_SELECTION_HASHES_KEY, self._images), (INHERITED_HASHES_KEY, self._inherited)):
            if hashes:
                checkpoint.tensors[name] = torch.tensor(sorted(hashes))

    def restore(self, checkpoint: Checkpoint) -> None:
        self._images = _get_hashes(checkpoint, _SELECTION_HASHES_KEY)
        self._inherited = _get_hashes(checkpoint, INHERITED_HASHES_KEY)
        kept = checkpoint.state.get("kept")
        if kept:
            self._step = kept["step"]
            self._accuracy = kept["accuracy"]
            self._weights = checkpoint.get_by_prefix(_BEST_PREFIX)


def get_stored_encoder(checkpoint: Checkpoint, *, last: bool) -> tuple[dict[str, Tensor], int, frozenset[int]]:
    """The weights of the best or of the last encoder, their step, and the hashes of the samples that selected them."""
    state = checkpoint.state
    inherited = frozenset(_get_hashes(checkpoint, INHERITED_HASHES_KEY))
    kept = state.get("kept")
    if kept and not last:
        return (
            checkpoint.get_by_prefix(_BEST_PREFIX),
            kept["step"],
            inherited | _get_hashes(checkpoint, _SELECTION_HASHES_KEY),
        )
    return checkpoint.get_by_prefix(kept["last_prefix"] if kept else state["encoder_prefix"]), state["step"], inherited


def _get_hashes(checkpoint: Checkpoint, name: str) -> set[int]:
    return set(checkpoint.tensors[name].tolist()) if name in checkpoint.tensors else set()
