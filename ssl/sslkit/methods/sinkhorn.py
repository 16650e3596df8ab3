"""Soft assignments of samples to prototypes that use every prototype equally."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sslkit.methods.large_sums import Processes, large_sum
from sslkit.methods.losses import precise


@torch.no_grad()
def sinkhorn(scores: Tensor, epsilon: float | Tensor, iterations: int) -> Tensor:
    """(..., N, K) scores to codes whose rows sum to 1. In the log domain, so nothing overflows."""
    log_codes = scores / epsilon
    for _ in range(iterations):
        log_codes = log_codes.log_softmax(-2).log_softmax(-1)
    return log_codes.exp()


@torch.no_grad()
def sinkhorn_offsets(
    embeddings: Tensor,
    counted: Tensor,
    prototypes: Tensor,
    epsilon: float | Tensor,
    iterations: int,
    processes: Processes | None,
) -> Tensor:
    """The same for unit vectors whose scores do not fit in memory. The codes are `softmax(scores / epsilon + offsets)`.

    Rows whose `counted` is 0 take no part.
    """

    def sum_masses(rows: Tensor, weights: Tensor, prototypes: Tensor) -> Tensor:
        logits = precise(F.linear(rows, prototypes)).sub_(1).div_(epsilon).add_(offsets)
        return (logits.softmax(1) if iteration else logits.exp_()).mul_(weights[:, None]).sum(0)

    offsets = prototypes.new_zeros(len(prototypes))
    for iteration in range(iterations):  # noqa: B007
        offsets = offsets - large_sum(sum_masses, (embeddings, counted), prototypes, processes).clamp_min(1e-36).log()
    return offsets


@torch.no_grad()
def converged_sinkhorn(scores: Tensor, epsilon: float) -> Tensor:
    """The same from POT, run to convergence. It waits for the device at each check."""
    from ot.bregman import sinkhorn_log

    samples, prototypes = scores.shape[-2:]
    rows = scores.new_full((samples,), 1 / samples)
    columns = scores.new_full((prototypes,), 1 / prototypes)
    plans = [
        sinkhorn_log(rows, columns, -matrix, epsilon, stopThr=1e-6, warn=False)
        for matrix in scores.reshape(-1, samples, prototypes)
    ]
    return torch.stack(plans).view_as(scores) * samples
