"""Features on disk, under a key that changes with the weights, the preprocessing and the files."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from hashlib import sha256
from pathlib import Path

import numpy as np
import timm
import torch

from sslkit import __version__
from sslkit.console import logger
from sslkit.data.cache import get_cache_directory
from sslkit.data.skipping import SkippedSamples
from sslkit.data.sources import Source
from sslkit.distributed.context import DistributedContext
from sslkit.encoders.encoder import Encoder, EncoderSpec
from sslkit.encoders.readout import Readout
from sslkit.evaluation.baseline import build_random_init_baseline
from sslkit.evaluation.features import Features, extract_features
from sslkit.files import atomic_write

MAX_BYTES = 30 * 2**30  # above this, the least recently used entries are evicted
_VERSION = 2


def compute_cache_key(*parts: object) -> str | None:
    """None if any part is None, because changes to that part could not be detected."""
    if any(part is None for part in parts):
        return None
    return sha256(ascii([_VERSION, __version__, timm.__version__, *parts]).encode()).hexdigest()[:32]


def _describe_spec(spec: EncoderSpec) -> str | None:
    """None for a user's own network, whose code may have changed."""
    return None if spec.architecture.is_custom else spec.model_dump_json()


@dataclass(frozen=True)
class Candidate:
    """An encoder to be scored. It is built only if the cache lacks its features."""

    spec: EncoderSpec
    key: str | None
    build: Callable[[], Encoder]

    @staticmethod
    def from_encoder(encoder: Encoder) -> "Candidate":
        digest = sha256(repr(encoder).encode())  # its layers too, which a caller may have replaced
        for name, value in encoder.state_dict().items():
            digest.update(name.encode())
            digest.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return Candidate(
            encoder.spec, compute_cache_key(_describe_spec(encoder.spec), digest.hexdigest()), lambda: encoder
        )

    @staticmethod
    def from_random_init(spec: EncoderSpec, source: Source, stamp: str | None, device: torch.device) -> "Candidate":
        key = compute_cache_key("untrained", _describe_spec(spec), stamp, torch.__version__)
        return Candidate(spec, key, cache(partial(build_random_init_baseline, spec, source, device)))


def load_or_extract_features(
    candidates: list[Candidate], readout: Readout, source: Source, stamp: str | None, context: DistributedContext
) -> list[Features]:
    """Of each candidate, on the first process alone. Those not yet in the cache share one pass over the images."""
    keys = [compute_cache_key(candidate.key, readout.model_dump_json(), stamp) for candidate in candidates]

    def read_entries() -> dict[int, Features]:
        return {position: entry for position, key in enumerate(keys) if (entry := _read_entry(key))}

    found = context.run_on_main(read_entries) or {}
    missing = context.run_and_broadcast(lambda: [position for position in range(len(keys)) if position not in found])
    if missing:
        encoders = [candidates[position].build() for position in missing]
        extracted = extract_features(encoders, readout, source, context, hashed=True)
        if extracted:
            for index in missing:
                found[index] = _write_entry(
                    keys[index], Features(extracted.origins, [extracted.values.pop(0)], extracted.unreadable)
                )
    elif context.is_main:
        logger.info(f"Using the cached features of {source.location}")
        SkippedSamples(source, len(source)).add(found[0].unreadable)
    return [found[position] for position in sorted(found)]


def _get_entry_paths(key: str) -> tuple[Path, Path]:
    return get_cache_directory() / "features" / f"{key}.npy", get_cache_directory() / "features" / f"{key}.json"


def _read_entry(key: str | None) -> Features | None:
    """Mapped, so that the system can drop and reload the features when memory is short."""
    if key is None:
        return None
    values, rows = _get_entry_paths(key)
    with suppress(OSError, ValueError, KeyError, EOFError):  # a damaged entry is recomputed
        record = json.loads(rows.read_bytes())
        origins = np.zeros((len(record["indices"]), 4), np.int64)
        origins[:, 0] = record["indices"]
        origins[:, 3] = record["hashes"]
        matrix = torch.from_numpy(np.load(values, mmap_mode="c"))
        with suppress(OSError):
            os.utime(values)
        return Features(origins, [matrix], dict(record["unreadable"]))
    return None


def _write_entry(key: str | None, features: Features) -> Features:
    if key is None:
        return features
    values, rows = _get_entry_paths(key)
    hashes = features.origins[:, 3].tolist()
    unreadable = list(features.unreadable.items())
    try:
        get_cache_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        _evict_entries(values.parent, features.values[0].nbytes)
        with atomic_write(values) as partial_values, partial_values.open("wb") as file:
            np.save(file, features.values[0].numpy())
        with atomic_write(rows) as partial_rows:
            partial_rows.write_text(
                json.dumps({"indices": features.indices, "hashes": hashes, "unreadable": unreadable})
            )
    except OSError as error:
        advice = "Set SSLKIT_CACHE to another directory."
        logger.warning(f"The features are not cached in {get_cache_directory()}: {error}. {advice}")
    return _read_entry(key) or features


def _evict_entries(directory: Path, needed: int) -> None:
    for _, size, path in sorted(
        ((path.stat().st_mtime, path.stat().st_size, path) for path in directory.glob("*.npy")), reverse=True
    ):
        needed = needed + size
        if needed > MAX_BYTES:
            path.with_suffix(".json").unlink(missing_ok=True)
            path.unlink(missing_ok=True)
