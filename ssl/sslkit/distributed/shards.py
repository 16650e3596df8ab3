"""Tensors that FSDP has split by rows among processes. Every function also takes a plain tensor, as its one shard."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")  # avoids importing DTensor in single-process runs


def get_local(tensor: Any) -> Tensor:
    """This process's rows, in the same memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def get_full(tensor: Any) -> Tensor:
    """All rows. Every process must call it."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor


def get_shard_position(tensor: Any) -> tuple[int, int]:
    """This process's index among those that share the sharded `tensor`, and their count."""
    mesh = tensor.device_mesh
    return mesh.get_local_rank(mesh.ndim - 1), mesh.size(mesh.ndim - 1)


def select_local_rows(full: Tensor, like: Tensor) -> Tensor:
    if not is_sharded(like):
        return full
    index, count = get_shard_position(like)
    row_count = math.ceil(len(full) / count)
    return full[index * row_count : (index + 1) * row_count]


def wrap_local_rows(local: Tensor, like: Any) -> Tensor:
    """The sharded tensor of `like`'s shape in which this process holds `local`."""
    if not is_sharded(like):
        return local
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def compute_norms(local_tensors: list[Tensor], like: Any) -> Tensor:
    """The norm of each whole tensor, from this process's rows. They are sharded among the same processes as `like`."""
    norms = torch.stack(torch._foreach_norm(local_tensors))
    if not is_sharded(like):
        return norms
    squares = norms.square()
    dist.all_reduce(squares, group=like.device_mesh.get_group(like.device_mesh.ndim - 1))
    return squares.sqrt()
