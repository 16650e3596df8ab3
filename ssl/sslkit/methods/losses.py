"""Losses that several methods share. They compute in float32 or better under any mixed precision."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sslkit.methods.contract import Batch


def precise(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def cosine_similarities(left: Tensor, right: Tensor) -> Tensor:
    """(..., D) and (K, D) to (..., K)."""
    return project(F.normalize(precise(left), dim=-1), F.normalize(precise(right), dim=-1))


def project(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.mT`, exempt from mixed precision: low temperatures would magnify its rounding."""
    with torch.autocast("cuda" if left.is_cuda else "cpu", enabled=False):
        return precise(left) @ precise(right).mT


def info_nce(embeddings: Tensor, temperature: float) -> Tensor:
    """Each of (N, V, D) embeddings picks each other view of its sample from among that and all other samples' views."""
    count, view_count, _ = embeddings.shape
    flat = embeddings.flatten(0, 1)
    logits = cosine_similarities(flat, flat).div_(temperature).view(count, view_count, count, view_count)
    own_views = logits.diagonal(dim1=0, dim2=2)  # (V, V, N)
    positives = own_views.clone()
    own_views.fill_(-torch.inf)
    losses = F.softplus(logits.flatten(2).logsumexp(2).T[:, None] - positives, threshold=50)
    return (losses.sum() - losses.diagonal().sum()) / (len(flat) * (view_count - 1))


def cross_view_entropy(targets: Tensor, logits: Tensor, temperature: float = 1.0) -> Tensor:
    """The mean cross-entropy from each of (N, G, K) targets to each of (N, V, K) logits of another view.

    The first G of the V views are the targets' own. Going view by view, against the sum of its targets, holds one
    full-precision copy of the logits.
    """
    sources = targets.shape[1]
    views = logits.unbind(1)
    target_sum = targets.sum(1)
    losses = [
        F.cross_entropy(precise(view) / temperature, target_sum - targets[:, index] if index < sources else target_sum)
        for index, view in enumerate(views)
    ]
    return torch.stack(losses).sum() / (sources * (len(views) - 1))


def classification_loss(logits: Tensor, answers: Tensor, batch: Batch) -> Tensor:
    """The mean cross-entropy of (..., K) logits, over which `answers` broadcast. Logs `pretext_accuracy`."""
    answers = answers.expand(logits.shape[:-1]).flatten()
    logits = logits.flatten(0, -2)
    batch.report("pretext_accuracy", (logits.max(1).indices == answers).to(logits.dtype).mean())
    return F.cross_entropy(logits, answers)


def koleo(features: Tensor) -> Tensor:
    """Minus the mean log distance from each of (N, D) unit features to its nearest. Finite on duplicates too."""
    directions = F.normalize(precise(features), dim=1)
    with torch.no_grad():
        similarities = project(directions, directions)
        similarities.diagonal().fill_(-torch.inf)
    # index_select's gradient adds up in a fixed order on a CPU, which that of indexing does not.
    gaps = directions - directions.index_select(0, similarities.argmax(1))
    return -(gaps.square().sum(1) + 1e-8).log().mean() / 2


def measure_prototype_use(assignments: Tensor) -> tuple[Tensor, Tensor]:
    """Each prototype's mean fraction of (..., K) soft assignments, and their mean entropy."""
    rows = assignments.flatten(0, -2)
    return rows.mean(0), -(rows * rows.clamp_min(1e-30).log_()).sum() / len(rows)


def report_prototype_use(batch: Batch, assignments: Tensor) -> None:
    """Have the trainer log `prototypes_used` from (..., K) soft assignments, and monitor it for collapse."""
    fractions, entropy = measure_prototype_use(assignments)
    batch.report("prototype_shares", fractions)
    batch.report("assignment_entropy", entropy)


def prototypes_used(reports: dict[str, Tensor]) -> Tensor:
    """The effective number of prototypes: exp of the mutual information between samples and assignments.

    It is 1 in both kinds of collapse: all samples on one prototype, or each spread evenly over all.
    """
    return (torch.special.entr(reports["prototype_shares"]).sum() - reports["assignment_entropy"]).exp()
