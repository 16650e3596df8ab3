"""Finds near-duplicate images: resized, recompressed or slightly cropped copies.

Neighbours by thumbnail, and by any features, are candidates. Only the pixels confirm one, so the threshold does not
depend on the encoder.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslkit.curation.alignment import compute_similarity
from sslkit.curation.neighbours import find_neighbours
from sslkit.curation.thumbnails import Thumbnails, compute_thumbnails
from sslkit.data.cache import load_or_compute_array
from sslkit.data.sources import Source

DEFAULT_THRESHOLD = 0.92
_CANDIDATE_COUNT = 4  # per image, from each search
_LAYOUT_SIZE = 8
_PAIRS_PER_CHUNK = {"cpu": 512, "cuda": 65536}
_MAX_ROUNDS = 8
_COLOUR_TOLERANCE = 2  # times the noise
_DETAIL_NOISE = 0.5  # the fraction of it that the detail keeps
_CROP_TOLERANCE = 0.5  # of the contrast: a crop changes the mean colour


def _compute_layouts(thumbnails: Thumbnails, device: torch.device) -> Tensor:
    """Unit vectors of coarse brightness."""
    parts = [
        F.adaptive_avg_pool2d(part.to(device).float(), _LAYOUT_SIZE).flatten(1)
        for part in thumbnails.patterns.split(4096)
    ]
    return F.normalize(torch.cat(parts), dim=1)


def _iterate_descriptors(thumbnails: Thumbnails, features: Tensor | None, device: torch.device) -> Iterator[Tensor]:
    yield _compute_layouts(thumbnails, device)
    # Textures without a layout, such as forest and sea, are told apart by their exact colour and contrast.
    means = thumbnails.colours.mean((2, 3))
    colours = torch.cat([3 * means, thumbnails.colours.flatten(1) / 3, 3 * thumbnails.contrasts[:, None]], dim=1)
    yield (colours - colours.mean(0)).to(device)
    if features is not None:
        yield features


def _list_candidates(thumbnails: Thumbnails, features: Tensor | None, device: torch.device) -> Tensor:
    """(pairs, 2) distinct pairs, the lower index first."""
    count = len(thumbnails)
    codes = []
    for points in _iterate_descriptors(thumbnails, features, device):
        distances, neighbours = (values.cpu() for values in find_neighbours(points, _CANDIDATE_COUNT))
        rows = torch.arange(count)[:, None]
        codes.append((rows.minimum(neighbours) * count + rows.maximum(neighbours))[distances.isfinite()])
    distinct = torch.cat(codes).unique()
    return torch.column_stack([distinct // count, distinct % count])


def _have_same_colour(thumbnails: Thumbnails, pairs: Tensor) -> Tensor:
    means = thumbnails.colours.mean((2, 3))[pairs]
    contrasts = thumbnails.contrasts[pairs]
    tolerance = _COLOUR_TOLERANCE * thumbnails.estimate_noise()[pairs].amax(1)
    is_close = (means[:, 0] - means[:, 1]).abs().amax(1) <= tolerance + _CROP_TOLERANCE * contrasts.amax(1)
    return is_close & ((contrasts[:, 0] - contrasts[:, 1]).abs() <= tolerance + contrasts.amax(1) / 4)


def find_duplicate_pairs(
    thumbnails: Thumbnails, features: Tensor | None, device: torch.device, threshold: float = DEFAULT_THRESHOLD
) -> tuple[Tensor, Tensor]:
    """(pairs, 2) indices, and each pair's similarity. An image with many copies is paired with only some of them."""
    readable = thumbnails.contrasts.isfinite().nonzero()[:, 0]
    if len(readable) < 2:
        return torch.zeros(0, 2, dtype=torch.int64), torch.zeros(0)
    if len(readable) < len(thumbnails):
        thumbnails = thumbnails[readable]
        features = None if features is None else features[readable]
    pairs = _list_candidates(thumbnails, features, device)
    pairs = pairs[_have_same_colour(thumbnails, pairs)]
    similarities = [torch.zeros(0)]
    noise = _DETAIL_NOISE * thumbnails.to_pattern_units(thumbnails.estimate_noise())
    for part in pairs.split(_PAIRS_PER_CHUNK[device.type]) if len(pairs) else ():
        first, second = thumbnails.patterns[part.T].to(device).float()
        # Blank images have no detail to compare.
        similarities.append(
            compute_similarity(first, second, noise[part].amax(1).to(device))
            .where((first != second).any((1, 2)), 1)
            .cpu()
        )
    similarity = torch.cat(similarities)
    return readable[pairs[similarity >= threshold]], similarity[similarity >= threshold]


def find_originals(
    thumbnails: Thumbnails, features: Tensor, get_priority: Callable[[list[int]], list[int]], threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """For each image, the kept image that it copies or else itself, and their similarity.

    Of two copies, the one of higher priority is kept. An image is dropped only for one that is kept in that round, so
    a slowly changing sequence is thinned and not reduced to one frame.
    """
    originals = np.arange(len(thumbnails))
    similarities = np.ones(len(thumbnails))
    priorities: dict[int, int] = {}
    rows = torch.arange(len(thumbnails))
    for _ in range(_MAX_ROUNDS):
        pairs, scores = find_duplicate_pairs(thumbnails, features, features.device, threshold)
        if not len(pairs):
            break
        matched = pairs.unique()
        unknown = sorted(set(rows[matched].tolist()) - priorities.keys())
        priorities |= zip(unknown, get_priority(unknown), strict=True)
        ranked = [sorted((-priorities[index], index) for index in pair) for pair in rows[pairs].tolist()]
        for ((_, better), (_, worse)), score in sorted(zip(ranked, scores.tolist(), strict=True)):
            if originals[better] == better and originals[worse] == worse:
                originals[worse] = better
                similarities[worse] = score
        originals = originals[originals]
        # Those that stay may still be copies of each other, if their nearest neighbours were other copies.
        matched = matched[torch.from_numpy(originals)[rows[matched]] == rows[matched]]
        rows, thumbnails, features = rows[matched], thumbnails[matched], features[matched]
    return originals, similarities


def number_copies(sources: Sequence[Source], device: torch.device) -> list[Tensor]:
    """For each image of each source, a number that it shares with its near-duplicates in any of them."""

    def compute() -> np.ndarray:
        from scipy.cluster.hierarchy import DisjointSet

        thumbnails = Thumbnails.concatenate(list(map(compute_thumbnails, sources)))
        numbers = np.arange(len(thumbnails))
        rows = torch.arange(len(thumbnails))
        for _ in range(_MAX_ROUNDS):
            pairs = rows[find_duplicate_pairs(thumbnails, None, device)[0]].tolist()
            sets = DisjointSet(index for pair in pairs for index in pair)
            for pair in pairs:
                sets.merge(*pair)
            for members in sets.subsets():
                numbers[list(members)] = min(members)
            numbers = numbers[numbers]
            # One of each set is searched again, since a set's nearest neighbours may all lie within it.
            kept = torch.isin(rows, torch.tensor([min(members) for members in sets.subsets()], dtype=torch.int64))
            rows, thumbnails = rows[kept], thumbnails[kept]
        return numbers

    identities = [(source.compute_stamp(), source.decode_options.model_dump_json()) for source in sources]
    key = ascii(identities) if all(stamp for stamp, _ in identities) else None
    return list(torch.from_numpy(load_or_compute_array("copies", key, compute)).split(list(map(len, sources))))
