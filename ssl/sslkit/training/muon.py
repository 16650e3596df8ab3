"""Muon (Jordan et al., 2024): momentum, orthogonalised, for weight matrices and convolution kernels.

timm's always orthogonalises in bf16, which takes longer than the rest of a step on a CPU that has to emulate it.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from sslkit.distributed.shards import get_full, select_local_rows, wrap_local_rows

_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Push every singular value of (N, rows, columns) close to 1 by Newton-Schulz iterations."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, dtype).mT
    x = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)).to(dtype)
    x, add_product = (x[0], torch.addmm) if len(x) == 1 else (x, torch.baddbmm)  # on a CPU, a batch of one is slower
    if dtype.itemsize >= 4 and x.shape[-1] >= 2 * x.shape[-2]:
        return (_compute_left_factor(x @ x.mT, add_product) @ x).view(matrices.shape)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = add_product(x, add_product(gram, gram, gram, beta=_QUINTIC[1], alpha=_QUINTIC[2]), x, beta=_QUINTIC[0])
    return x.view(matrices.shape)


def _compute_left_factor(gram: Tensor, add_product: Any) -> Tensor:
    """The same iterations on the Gram matrix alone: cheaper for a wide matrix, but unstable in half precision."""
    factor = None
    for remaining in reversed(range(_ITERATIONS)):
        polynomial = add_product(gram, gram, gram, beta=_QUINTIC[1], alpha=_QUINTIC[2])
        polynomial.diagonal(dim1=-2, dim2=-1).add_(_QUINTIC[0])
        factor = polynomial if factor is None else polynomial @ factor
        if remaining:
            gram = polynomial @ gram @ polynomial
    assert factor is not None
    return factor


class Muon(torch.optim.Optimizer):
    """Updates are scaled to AdamW's typical size, so that both share one learning rate.

    Each group's `lr` is a 0-d tensor. Weight decay is the caller's.
    """

    def __init__(
        self, groups: list[dict[str, Any]], momentum: float, dtype: torch.dtype, owners: dict[Tensor, Tensor]
    ) -> None:
        """`owners` maps each weight in `groups` to its parameter, of which it may be only this process's rows."""
        super().__init__(groups, {})
        self.momentum = momentum
        self.dtype = dtype
        self.owners = owners

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict[torch.Size, list[Tensor]](list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[self.owners[weight].shape].append(weight)
            for weights in by_shape.values():  # a transformer's blocks then share each matrix product
                self._update(weights, group["lr"])

    def _update(self, weights: list[Any], lr: Tensor) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        gradients = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - self.momentum)
        torch._foreach_lerp_(gradients, momenta, self.momentum)  # Nesterov's look ahead
        owners = [self.owners[weight] for weight in weights]
        gradients = [get_full(wrap_local_rows(*pair)) for pair in zip(gradients, owners, strict=True)]
        # With channels last, a kernel flattens without a copy. The order of the columns does not matter.
        directions = torch.stack([gradient.movedim(1, -1) for gradient in gradients])
        updates = orthogonalise(directions.flatten(2), self.dtype)
        size = 0.2 * max(updates.shape[1:]) ** 0.5
        for weight, owner, update in zip(weights, owners, updates.view_as(directions), strict=True):
            weight.movedim(1, -1).addcmul_(select_local_rows(update, owner), lr, value=-size)
