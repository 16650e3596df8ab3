"""Translates torch's generic out-of-memory, device and network errors into sslkit's error types."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from sslkit.distributed.launch import abandon_process_group
from sslkit.errors import InfrastructureError, PeerLostError, TrainingError

_MEMORY_ERROR_PATTERN = re.compile(
    r"out of memory|can't allocate memory|ALLOC_FAILED|worker .* killed by signal: Killed", re.I
)
_PEER_ERROR_PATTERN = re.compile(r"(closed|reset) by peer|broken pipe|remote process exit|ncclRemoteError", re.I)
_HARDWARE_ERROR_PATTERN = re.compile(r"CUDA (driver )?error|NCCL|CUBLAS_STATUS|CUDNN_STATUS|gloo/transport")


@contextmanager
def translate_runtime_errors() -> Iterator[None]:
    try:
        try:
            yield
        except BaseException as error:
            if not getattr(error, "on_every_process", False):
                abandon_process_group()
            raise
    except (MemoryError, RuntimeError) as error:
        text = str(error)
        first_line = text.strip().partition("\n")[0]
        if isinstance(error, MemoryError) or _MEMORY_ERROR_PATTERN.search(text):
            raise TrainingError(
                f"Out of memory. To pretrain with the same global batch in less, lower runtime.micro_batch or set "
                f"runtime.activation_checkpointing=true. {first_line}"
            ) from error
        if _PEER_ERROR_PATTERN.search(text):
            raise PeerLostError("Another process of this command has ended, so this one stops.") from error
        if isinstance(error, dist.DistError) or _HARDWARE_ERROR_PATTERN.search(text):
            raise InfrastructureError(f"A device or the network failed: {first_line}") from error
        raise
