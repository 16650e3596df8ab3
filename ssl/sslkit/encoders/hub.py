"""Gets a model's files from the Hugging Face hub or from a directory."""

import json
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from sslkit.errors import InputError

_WEIGHTS = "model.safetensors"


class _MissingFileError(InputError):
    pass


def describe_download_error(error: BaseException) -> str:
    from huggingface_hub.errors import GatedRepoError

    if isinstance(error, GatedRepoError):
        return (
            "the model is gated. Request access on its page at huggingface.co, and once that is granted, "
            "run `hf auth login` or set HF_TOKEN."
        )
    return str(error).partition("\n")[0]


def get_model_file(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    directory = Path(repository).expanduser()
    if directory.is_dir():
        if not (directory / name).is_file():
            raise _MissingFileError(f"{directory} has no {name}.")
        return directory / name
    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # the hub client raises many kinds
        error_type = _MissingFileError if isinstance(error, EntryNotFoundError) else InputError
        raise error_type(f"Cannot get {name} of hf:{repository}: {describe_download_error(error)}") from error


def read_model_weights(repository: str) -> dict[str, Tensor]:
    """From one safetensors file, or from the shards that an index lists."""
    try:
        return load_file(get_model_file(repository, _WEIGHTS))
    except _MissingFileError as error:
        try:
            index = json.loads(get_model_file(repository, f"{_WEIGHTS}.index.json").read_bytes())
        except _MissingFileError:
            raise error from None
    weights: dict[str, Tensor] = {}
    for shard in sorted(set(index["weight_map"].values())):
        weights |= load_file(get_model_file(repository, Path(shard).name))
    return weights
