"""A head as JSON and safetensors. Loading builds only the dataclasses that are listed here, and runs no stored code."""

import json
import math
from dataclasses import fields
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from sslkit.data.labels.targets import Targets
from sslkit.errors import InputError
from sslkit.evaluation.dense.decoders import LinearDecoder, UNetDecoder
from sslkit.evaluation.probes.feature_dataset import FeatureDataset, FeatureScaler, LinearModel
from sslkit.evaluation.probes.fitting import ColumnSubsetModel, FittedProbe, MeanModel, ProbabilityModel, ProbePart
from sslkit.evaluation.probes.forest import Forest
from sslkit.evaluation.probes.kernel_ridge import KernelModel
from sslkit.evaluation.probes.knn import NeighbourVote
from sslkit.files import check_format_version
from sslkit.prediction.calibration import Calibration
from sslkit.prediction.head import Head
from sslkit.prediction.models import Ensemble, LayerStack, ProbeModel
from sslkit.prediction.novelty import NoveltyDetector

FORMAT_VERSION = 1
HEAD_CONFIG = "predictor.json"
HEAD_TENSORS = "predictor.safetensors"
# These keys and the dataclasses' field names are the stored format.
_TYPES: dict[str, Any] = {
    "calibration": Calibration,
    "column_subset_model": ColumnSubsetModel,
    "dataset": FeatureDataset,
    "ensemble": Ensemble,
    "forest": Forest,
    "head": Head,
    "kernel_model": KernelModel,
    "layers": LayerStack,
    "linear_decoder": LinearDecoder,
    "linear_model": LinearModel,
    "mean_model": MeanModel,
    "neighbour_vote": NeighbourVote,
    "novelty": NoveltyDetector,
    "probability_model": ProbabilityModel,
    "probe": FittedProbe,
    "probe_model": ProbeModel,
    "probe_part": ProbePart,
    "scaler": FeatureScaler,
    "targets": Targets,
    "unet_decoder": UNetDecoder,
}
_TYPE_NAMES = {stored_type: name for name, stored_type in _TYPES.items()}


def serialise_head(head: Head) -> dict[str, bytes]:
    """File contents by name. The JSON file comes last, since it marks a complete predictor."""
    tensors: dict[str, Tensor] = {}
    tree = _encode_value(head, "head", tensors)
    content = save(tensors)
    record = {"format_version": FORMAT_VERSION, "tensors_sha256": sha256(content).hexdigest(), "head": tree}
    return {HEAD_TENSORS: content, HEAD_CONFIG: json.dumps(record, indent=1).encode()}


def read_head(directory: Path, device: torch.device) -> Head:
    path = directory / HEAD_CONFIG
    try:
        record = json.loads(path.read_bytes())
        check_format_version(record["format_version"], FORMAT_VERSION, directory)
        content = (directory / HEAD_TENSORS).read_bytes()
        if sha256(content).hexdigest() != record["tensors_sha256"]:
            raise InputError(f"{directory / HEAD_TENSORS} is damaged, or belongs to another predictor.")
        return _decode_value(record["head"], {name: value.to(device) for name, value in load(content).items()})
    except (KeyError, TypeError, ValueError, RecursionError, SafetensorError, OSError) as error:
        raise InputError(f"{path} is damaged or incomplete: {error!r}") from error


def _encode_value(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors[name] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {"type": "tensor", "name": name}
    if isinstance(value, list | tuple):
        return [_encode_value(item, f"{name}.{index}", tensors) for index, item in enumerate(value)]
    if isinstance(value, float) and not math.isfinite(value):
        return {"type": "float", "text": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    is_mapping = isinstance(value, dict)
    entries = value if is_mapping else {field.name: getattr(value, field.name) for field in fields(value)}
    encoded = {key: _encode_value(item, f"{name}.{key}", tensors) for key, item in entries.items()}
    return {"type": "mapping" if is_mapping else _TYPE_NAMES[type(value)], "fields": encoded}


def _decode_value(tree: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(tree, list):
        return [_decode_value(item, tensors) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if tree["type"] == "tensor":
        return tensors[tree["name"]]
    if tree["type"] == "float":
        return float(tree["text"])
    entries = {key: _decode_value(item, tensors) for key, item in dict(tree["fields"]).items()}
    return entries if tree["type"] == "mapping" else _TYPES[tree["type"]](**entries)
