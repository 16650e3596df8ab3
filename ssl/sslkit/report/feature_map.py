"""Features laid out in a plane by t-SNE (van der Maaten and Hinton, 2008).

Every run ends with one. For a few hundred points, the exact form takes less time than importing a library's.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_PERPLEXITY = 20
_STEPS = 250
_EXAGGERATED_STEPS = 60


def _compute_affinities(features: Tensor) -> Tensor:
    distances = (1 - features @ features.T).fill_diagonal_(torch.inf)
    distances -= distances.amin(1, keepdim=True)
    entropy = torch.tensor(min(_PERPLEXITY, max(1, len(features) / 3))).log()
    log_precision = torch.full((len(features), 1), 5.0)
    for halving in range(12):
        probabilities = (-log_precision.exp() * distances).clamp_min(-60).softmax(1)
        log_precision += 8 / 2**halving * (torch.special.entr(probabilities).sum(1, keepdim=True) - entropy).sign()
    return (probabilities + probabilities.T) / (2 * len(features))


def compute_tsne(features: Tensor) -> Tensor:
    """(N, 2) in [0, 1], by cosine distance. N is at least 2."""
    features = F.normalize(features.float(), dim=1)
    affinities = _compute_affinities(features)
    generator = torch.Generator().manual_seed(0)
    points = (features - features.mean(0)) @ torch.randn(features.shape[1], 2, generator=generator)
    points, velocity = 0.01 * points / points.std().clamp_min(1e-12), torch.zeros_like(points)
    for step in range(_STEPS):
        squares = points.square().sum(1) + 0.5
        similarities = (
            torch.addmm(squares, points, points.T, alpha=-2).add_(squares[:, None]).reciprocal_().fill_diagonal_(0)
        )
        exaggeration, momentum = (4, 0.5) if step < _EXAGGERATED_STEPS else (1, 0.85)
        forces = torch.add(affinities, similarities, alpha=-1 / (exaggeration * float(similarities.sum()))).mul_(
            similarities
        )
        velocity = momentum * velocity + len(points) * (forces @ points - forces.sum(1, keepdim=True) * points)
        points = points + velocity
    return (points - points.amin(0)) / (points.amax(0) - points.amin(0)).clamp_min(1e-12)
