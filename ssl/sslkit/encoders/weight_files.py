"""Reads the tensors of a checkpoint from another library, without running code in it."""

import os
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from sslkit.errors import InputError

WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".ckpt", ".bin", ".tar")
_MAX_DEPTH = 4
_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
}


class _InertObject:
    """Replaces a pickled object, such as a script's arguments, and drops its state."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _InertMapping:
    """Replaces a subclass of dict, to which pickle adds items."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def _get_replacement(class_name: str) -> type:
    return _InertMapping if class_name.lower().endswith("dict") else _InertObject


class _LegacyUnpickler(pickle.Unpickler):
    """Reads the format before torch 1.6, in which SwAV and MoCo were published. torch can only do that unsafely.

    The file is four pickles (a magic number, a version, platform details and the object), a pickled list of storage
    keys, and then each storage's element count and bytes.
    """

    def __init__(self, file: BinaryIO, storages: dict[str, Tensor]) -> None:
        super().__init__(file)
        self._storages = storages
        self._available_bytes = os.fstat(file.fileno()).st_size

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, size, stride, *flags: torch.as_strided(storage, size, stride, offset)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *flags: tensor
        return _STORAGE_DTYPES[name] if module == "torch" and name.endswith("Storage") else _get_replacement(name)

    def persistent_load(self, record: Any) -> Tensor:
        _, dtype, key, _, count, _ = record
        if key not in self._storages:
            self._available_bytes -= count * dtype.itemsize
            if self._available_bytes < 0:
                raise EOFError("its tensors are larger than the file")
            self._storages[key] = torch.empty(count, dtype=dtype)
        return self._storages[key]


def _read_legacy_pickle(path: Path) -> Any:
    storages: dict[str, Tensor] = {}
    with path.open("rb") as file:
        if _LegacyUnpickler(file, storages).load() != _LEGACY_MAGIC_NUMBER:
            raise ValueError("torch.save did not write it")
        _, _, root, keys = (_LegacyUnpickler(file, storages).load() for _ in range(4))
        for key in keys:
            file.seek(8, os.SEEK_CUR)
            buffer: Any = storages.pop(key).view(torch.uint8).numpy()
            if file.readinto(buffer) != len(buffer):
                raise EOFError("it ends early")
    if storages:
        raise EOFError("it lacks the values of some tensors")
    return root


def read_weight_file(path: Path) -> dict[str, Tensor]:
    """Every tensor, under the keys that lead to it joined by dots."""
    try:
        tensors = load_file(path) if path.suffix.lower() == ".safetensors" else _flatten_tensors(_read_pickle(path))
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is damaged, or does not load without running code. If you trust it, save its state dict "
            f"again with safetensors.torch.save_file."
        ) from error
    except (
        SafetensorError,
        RuntimeError,
        ValueError,
        EOFError,
        KeyError,
        IndexError,
        TypeError,
        AttributeError,
    ) as error:
        raise InputError(f"{path} is damaged, or is not a checkpoint: {str(error).partition('. ')[0]}") from error
    if not tensors:
        raise InputError(f"{path} holds no state dict. If it is a pickled model, save model.state_dict() instead.")
    return tensors


def _read_pickle(path: Path) -> Any:
    if not zipfile.is_zipfile(path):
        return _read_legacy_pickle(path)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(_get_replacement(name), name) for name in names]):
        # Mapped, because a training checkpoint is mostly optimizer state.
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def _flatten_tensors(root: Any) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    seen = set()  # a pickle can refer to one dictionary many times, or to itself
    level = [("", root)] if isinstance(root, dict) else []
    for _ in range(_MAX_DEPTH):
        children = [(f"{prefix}{key}", value) for prefix, parent in level for key, value in parent.items()]
        tensors |= {name: value.detach() for name, value in children if isinstance(value, Tensor)}
        level = []
        for name, value in children:
            if isinstance(value, dict) and id(value) not in seen:
                seen.add(id(value))
                level.append((f"{name}.", value))
    return tensors
