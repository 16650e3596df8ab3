"""Runs frozen encoders over a source, once per image."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from sslkit.console import show_progress
from sslkit.data.skipping import SkippedSamples
from sslkit.data.sources import Source
from sslkit.distributed.context import DistributedContext
from sslkit.encoders.batching import iterate_input_batches
from sslkit.encoders.encoder import Encoder, Preprocessing
from sslkit.encoders.readout import Readout
from sslkit.errors import InputError
from sslkit.evaluation.image_loading import load_images
from sslkit.training.hardware import configure_allocator, release_free_memory

Network = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Features:
    # (rows, 4): each row's sample, its tile's top and left, and a hash of its pixels. Unreadable samples have no row.
    origins: np.ndarray
    values: list[Tensor]  # per encoder, (rows, D) on the host
    unreadable: dict[int, str] = field(default_factory=dict)

    @property
    def indices(self) -> list[int]:
        return self.origins[:, 0].tolist()

    @staticmethod
    def concatenate(parts: Iterable["Features"], dtype: torch.dtype = torch.float32) -> "Features":
        """Parts are appended as they come, so that the features are never held twice."""
        origins = [np.zeros((0, 4), np.int64)]
        unreadable = dict[int, str]()
        stores = defaultdict[int, bytearray](bytearray)
        for part in parts:
            origins.append(part.origins)
            unreadable |= part.unreadable
            for number, values in enumerate(part.values):
                stores[number] += values.to(dtype).contiguous().numpy().data.cast("B")
        joined = np.concatenate(origins)
        stored = [torch.frombuffer(store, dtype=dtype).view(len(joined), -1) for store in stores.values()]
        return Features(joined, stored, unreadable)


@torch.no_grad()
def compute_features(
    networks: Sequence[Network], images: Tensor, origins: np.ndarray, preprocessing: Preprocessing, device: torch.device
) -> Features:
    """A row for each image or tile of one batch from `load_images`."""
    # A copy, because a class token is a view that would keep all its patch tokens alive.
    batches = iterate_input_batches(images, preprocessing, device)
    outputs = [[network(inputs).to("cpu", copy=True) for network in networks] for inputs in batches]
    return Features(origins, [torch.cat(chunks) for chunks in zip(*outputs, strict=True)])


def average_tiles(batches: Iterable[Features]) -> Iterator[Features]:
    """One row per image, from consecutive batches of its tiles."""
    for _, parts in groupby(batches, lambda part: int(part.origins[0, 0])):
        totals = [(part.origins[:1], len(part.origins), [values.sum(0) for values in part.values]) for part in parts]
        origins, counts, sums = zip(*totals, strict=True)
        means = [torch.stack(values).sum(0, keepdim=True) / sum(counts) for values in zip(*sums, strict=True)]
        yield Features(origins[0], means)


def collect_features(
    batches: Iterable[Features], source: Source, context: DistributedContext, reduce: Network | None = None
) -> list[Features]:
    """Gather each process's `batches` on the first. With `reduce`, only its float64 result is kept of each."""
    shard = context.get_shard_range(len(source))

    def iterate_checked_batches() -> Iterator[Features]:
        with show_progress("embedding") as show:
            for batch in batches:
                if not all(values.isfinite().all() for values in batch.values):
                    raise InputError(f"The encoder gives features that are not finite on {source.location}.")
                yield replace(batch, values=list(map(reduce, batch.values))) if reduce else batch
                if len(batch.origins):
                    done = batch.origins[-1, 0] + 1 - shard.start
                    show(min(done / len(shard), 0.99), f"{done:,} {source.noun} from {source.location}")
            show(1, f"{len(shard):,} {source.noun} from {source.location}")

    dtype = torch.float64 if reduce else torch.float32
    parts = context.gather_objects(lambda: Features.concatenate(iterate_checked_batches(), dtype))
    return [Features.concatenate((parts.pop(0) for _ in range(len(parts))), dtype)] if len(parts) > 1 else parts


def extract_features(
    encoders: list[Encoder],
    readout: Readout,
    source: Source,
    context: DistributedContext,
    *,
    per_tile: bool = False,
    hashed: bool = False,
    reduce: Network | None = None,
) -> Features | None:
    """Features from encoders that share one preprocessing. Each process embeds a part, and the first gets the whole."""
    configure_allocator()
    preprocessing = encoders[0].spec.preprocessing
    networks = [partial(readout.read, encoder) for encoder in encoders]
    for encoder in encoders:
        encoder.to(context.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def iterate_local_batches() -> Iterator[Features]:
        skipped = SkippedSamples(source, len(source))
        shard = context.get_shard_range(len(source))
        loaded = load_images(source, shard, preprocessing, context.device, skipped, hashed)
        batches = (compute_features(networks, *batch, preprocessing, context.device) for batch in loaded)
        yield from average_tiles(batches) if preprocessing.tile and not per_tile else batches
        yield Features(np.zeros((0, 4), np.int64), [], skipped.reasons)

    parts = collect_features(iterate_local_batches(), source, context, reduce)
    release_free_memory()

    def check_and_sort() -> Features:
        (features,) = parts
        # The limit on unreadable images applies to the sum over all processes.
        SkippedSamples(source, len(source), quiet=True).add(features.unreadable)
        if not per_tile:
            return features
        order = np.lexsort(features.origins.T[2::-1])  # a large image's tiles come window by window
        return replace(features, origins=features.origins[order], values=[values[order] for values in features.values])

    return context.run_on_main(check_and_sort)
