"""The order in which samples are trained on."""

import numpy as np

from sslkit.randomness import derive_seed


def sample_indices(samples: int, maximum: int) -> list[int]:
    """A fixed random sample of up to `maximum` indices."""
    return np.random.default_rng(0).permutation(samples)[:maximum].tolist()


def clamp_batch_size(requested: int, samples: int) -> int:
    """Limit `requested` to the dataset's size. A reduced batch stays divisible among 2, 4 or 8 processes."""
    return requested if requested <= samples else samples - samples % 8 or samples


class SampleOrder:
    """A new permutation each epoch, split into whole global batches. The remainder is dropped for that epoch."""

    def __init__(self, samples: int, batch_size: int, seed: int) -> None:
        self.samples = samples
        self.batch_size = batch_size
        self.seed = seed
        self.steps_per_epoch = samples // batch_size
        self._cached = -1, np.empty(0, np.int64)  # an epoch and its permutation, replaced together for thread safety

    def get_indices(self, step: int, positions: range) -> np.ndarray:
        epoch, batch = divmod(step, self.steps_per_epoch)
        cached_epoch, permutation = self._cached
        if epoch != cached_epoch:
            generator = np.random.default_rng(derive_seed(self.seed, "order", epoch))
            permutation = generator.permutation(self.samples)
            self._cached = epoch, permutation
        start = batch * self.batch_size
        return permutation[start + positions.start : start + positions.stop].copy()
