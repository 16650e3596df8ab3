"""Random numbers as a function of (seed, step, position in the global batch).

There is no generator state, so a draw is the same on any device, rank or worker, in any micro-batch and after a resume.
"""

from dataclasses import dataclass
from hashlib import blake2s
from typing import Self

import torch
from torch import Tensor

_LOW_32_BITS = 0xFFFFFFFF
_GOLDEN_RATIO_INCREMENT = 0x9E3779B9  # 2**32 over the golden ratio spreads consecutive counters evenly


@torch.compiler.assume_constant_result
def derive_seed(*parts: object) -> int:
    """A 32-bit seed that depends on every part."""
    return int.from_bytes(blake2s(repr(parts).encode(), digest_size=4).digest())


def _mix_bits(x: Tensor) -> Tensor:
    """A bijective 32-bit hash. Both multipliers are below 2**31, so int64 never overflows."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _LOW_32_BITS
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _LOW_32_BITS
    return x ^ (x >> 15)


@dataclass(frozen=True)
class Keys:
    """One random key per row. The same key always gives the same draws: `fork` one for each purpose."""

    values: Tensor  # (rows,) int64

    @classmethod
    def at(cls, seed: int, step: int, positions: range) -> Self:
        return cls(_mix_bits(_mix_bits(torch.arange(positions.start, positions.stop)) ^ derive_seed(seed, step)))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice) -> "Keys":
        return Keys(self.values[rows])

    def to(self, device: torch.device) -> "Keys":
        return Keys(self.values.to(device, non_blocking=True))

    def fork(self, purpose: str) -> "Keys":
        return Keys(_mix_bits(self.values ^ derive_seed(purpose)))

    def split(self, count: int) -> "Keys":
        """`count` consecutive keys in place of each."""
        return Keys(self._bits(count).flatten())

    def uniform(self, count: int) -> Tensor:
        """(rows, count) float32 in [0, 1)."""
        return (self._bits(count) >> 8).float() / 2**24

    def normal(self, count: int) -> Tensor:
        """(rows, count) float32 from the standard normal distribution."""
        return 2**0.5 * torch.erfinv(2 * self.uniform(count) - 1 + 2**-24)  # the offset excludes -1

    def uniform_each(self, owners: Tensor) -> Tensor:
        """A float32 in [0, 1) for each item, from its owner's key and its index within that owner.

        `owners` is sorted.
        """
        counts = owners.bincount(minlength=len(self))
        indices = torch.arange(1, len(owners) + 1, device=owners.device) - (counts.cumsum(0) - counts)[owners]
        bits = _mix_bits((self.values[owners] + indices * _GOLDEN_RATIO_INCREMENT) & _LOW_32_BITS)
        return (bits >> 8).float() / 2**24

    def _bits(self, count: int) -> Tensor:
        # The mask changes nothing, but without it torch.compile folds the product into a GPU's 32-bit indices.
        counters = (torch.arange(1, count + 1, device=self.values.device) & _LOW_32_BITS) * _GOLDEN_RATIO_INCREMENT
        return _mix_bits((self.values[:, None] + counters) & _LOW_32_BITS)
