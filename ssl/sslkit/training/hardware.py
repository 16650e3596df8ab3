"""Precision and memory settings that suit the machine."""

import ctypes
import platform
from typing import Literal

import torch
from timm.layers import Attention
from torch import nn

Precision = Literal["auto", "bf16", "fp16", "fp32", "fp64"]

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3  # from glibc's malloc.h


def choose_precision(device: torch.device) -> Precision:
    """bf16 where the hardware has it. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_available() and torch.cuda.is_bf16_supported(False) else "fp32"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def get_weight_dtype(precision: Precision) -> torch.dtype:
    return torch.float64 if precision == "fp64" else torch.float32


def get_compute_dtype(precision: Precision) -> torch.dtype:
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, get_weight_dtype(precision))


def enable_autocast(device: torch.device, precision: Precision) -> torch.autocast:
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device.type, dtype, enabled=precision in ("bf16", "fp16"))


def choose_attention(model: nn.Module, device: torch.device, precision: Precision) -> None:
    """On a CPU in bf16, the fused kernel's backward pass is several times slower than two plain matrix products."""
    if device.type == "cpu" and precision == "bf16":
        for module in model.modules():
            if isinstance(module, Attention):
                module.fused_attn = False  # type: ignore[misc]


def configure_allocator() -> None:
    """glibc returns large blocks to the system, so each step would fault in all its activations anew."""
    if platform.libc_ver()[0] == "glibc":
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**30)


def release_free_memory() -> None:
    """Return the blocks that `configure_allocator` retains. Arrow has its own allocator, and cannot reuse them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
