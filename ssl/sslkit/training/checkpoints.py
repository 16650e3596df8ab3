"""A run's checkpoints, in safetensors files that are committed atomically and checked when read.

Under FSDP, each process's rows are in a shard file beside the main one.
"""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from sslkit.console import logger
from sslkit.errors import InputError, TrainingError
from sslkit.files import atomic_write, check_format_version, replace_durably

FORMAT_VERSION = 2  # adds shard files
KEPT_CHECKPOINT_COUNT = 2


@dataclass(frozen=True)
class Checkpoint:
    tensors: dict[str, Tensor]
    state: dict[str, Any]  # JSON

    def get_by_prefix(self, prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): value for name, value in self.tensors.items() if name.startswith(prefix)}


class CheckpointStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def write_pending(self, step: int, checkpoint: Checkpoint, shard: tuple[int, int] | None = None) -> None:
        """Write host tensors as the main file, or as `shard` (index, count). Only `commit` makes them a checkpoint."""
        broken = [name for name, value in checkpoint.tensors.items() if not value.isfinite().all()]
        if broken:
            raise TrainingError(f"{broken[0]} is not finite after step {step}, so that step was not saved.")
        state = json.dumps(checkpoint.state)
        metadata = {
            "format_version": str(FORMAT_VERSION),
            "state": state,
            "crc32": _compute_checksum(checkpoint.tensors, state),
        }
        path = _get_shard_path(self._get_path(step), *shard) if shard else self._get_pending_path(step)
        with self._report_failure(step), atomic_write(path) as partial:
            save_file(checkpoint.tensors, partial, metadata)

    def commit(self, step: int) -> None:
        """Call it once every part is on disk. Only then are older checkpoints deleted."""
        with self._report_failure(step):
            replace_durably(self._get_pending_path(step), self._get_path(step))
        for old in self.list_paths()[:-KEPT_CHECKPOINT_COUNT]:
            old.unlink()
        kept_names = tuple(path.stem for path in self.list_paths())
        orphans = [path for path in self.directory.glob("step-*.shard-*") if not path.name.startswith(kept_names)]
        for stale_path in [*orphans, *self.directory.glob(".*")]:  # also from saves that were killed
            stale_path.unlink()

    def _get_pending_path(self, step: int) -> Path:
        return self.directory / f".{self._get_path(step).name}.pending"

    @contextmanager
    def _report_failure(self, step: int) -> Iterator[None]:
        try:
            yield
        except (SafetensorError, OSError) as error:
            raise TrainingError(
                f"Cannot save {self._get_path(step)}: {error}. Earlier checkpoints are intact."
            ) from error

    def list_paths(self) -> list[Path]:
        return sorted(self.directory.glob(f"step-{'[0-9]' * 9}.safetensors"))

    def list_steps(self) -> list[int]:
        return [int(path.stem.removeprefix("step-")) for path in self.list_paths()]

    def read(self, step: int) -> Checkpoint:
        return _read_checkpoint(self._get_path(step))

    def set_aside_after(self, step: int) -> None:
        """Rename damaged checkpoints after `step`, which keeps them for inspection and out of pruning."""
        for path in self.list_paths():
            if path > self._get_path(step):
                path.replace(path.with_suffix(".damaged"))

    def _get_path(self, step: int) -> Path:
        return self.directory / f"step-{step:09d}.safetensors"

    def read_newest(self) -> Checkpoint | None:
        """The newest checkpoint that is intact."""
        paths = self.list_paths()
        for path in reversed(paths):
            try:
                return _read_checkpoint(path)
            except (SafetensorError, KeyError, ValueError) as error:
                logger.warning(f"{path} is damaged ({error}); falling back to the checkpoint before it.")
        if paths:
            raise InputError(f"Every checkpoint in {self.directory} is damaged. Remove them to train from the start.")
        return None


def _compute_checksum(tensors: dict[str, Tensor], state: str) -> str:
    crc = zlib.crc32(state.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(
            tensors[name].reshape(-1).view(torch.uint8).numpy().data if tensors[name].numel() else b"",
            zlib.crc32(name.encode(), crc),
        )
    return str(crc)


def _get_shard_path(main_path: Path, index: int, count: int) -> Path:
    return main_path.with_suffix(f".shard-{index}-of-{count}.safetensors")


def _read_checkpoint(path: Path) -> Checkpoint:
    """With whole tensors, however many processes wrote it."""
    checkpoint = _read_file(path)
    count = checkpoint.state.pop("shard_count", 0)
    paths = [_get_shard_path(path, index, count) for index in range(count)]
    missing = [shard.name for shard in paths if not shard.exists()]
    if missing:
        raise ValueError(f"{missing[0]} is missing")
    shards = [_read_file(shard).tensors for shard in paths]
    for name in list(shards[0]) if shards else ():
        checkpoint.tensors[name] = torch.cat([shard.pop(name) for shard in shards])
    return checkpoint


def _read_file(path: Path) -> Checkpoint:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        check_format_version(int(metadata["format_version"]), FORMAT_VERSION, path)
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if _compute_checksum(tensors, metadata["state"]) != metadata["crc32"]:
        raise ValueError("its checksum does not match")
    return Checkpoint(tensors, json.loads(metadata["state"]))
