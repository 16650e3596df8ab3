"""What every export holds, and the check that it gives the encoder's features."""

from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from safetensors.torch import save

from sslkit.data.images import standalone
from sslkit.data.labels.targets import Task
from sslkit.encoders.encoder import Encoder, EncoderSpec, Preprocessing
from sslkit.errors import InputError
from sslkit.prediction.head import Head
from sslkit.prediction.models import LayerStack

FORMAT_VERSION = 2  # adds `bands`, selection.safetensors and heads
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
SELECTION = "selection.safetensors"  # hashes of the samples whose labels selected or trained the encoder
PREPROCESSING = "preprocessing.json"
PREPROCESSING_CODE = "preprocessing.py"
_MAX_RELATIVE_ERROR = 0.014  # relative to the features' length, which keeps their cosine above 0.9999

# Defines `prepare(pixels)` where no stock transform can.
STANDALONE = f"""\
import json, runpy
config = json.loads(open(f"{{directory}}/{PREPROCESSING}").read())
preprocess = runpy.run_path(f"{{directory}}/{PREPROCESSING_CODE}")["preprocess"]
prepare = lambda pixels: preprocess(pixels, config)
"""


@dataclass(frozen=True)
class Export:
    library: str
    files: dict[str, bytes]
    snippet: str  # given `directory`, it defines `embed(pixels)`. It never holds a user's text
    has_head: bool = False  # if so, the snippet defines `predict(pixels)` instead

    def with_preprocessing(self, preprocessing: Preprocessing) -> "Export":
        files = {PREPROCESSING: preprocessing.model_dump_json(indent=2).encode()}
        files[PREPROCESSING_CODE] = Path(standalone.__file__).read_bytes()
        return replace(self, files=self.files | files)

    def with_selection(self, selected_on: frozenset[int]) -> "Export":
        files = {SELECTION: save({"hashes": torch.tensor(sorted(selected_on))})} if selected_on else {}
        return replace(self, files=self.files | files)


def build_head_snippet(task: Task, classifier: str, outputs: str) -> str:
    """For a torch `model` with a linear `classifier`. `outputs` turns the model's result into logits."""
    link = {"classification": ".softmax(0)", "multi-label": ".sigmoid()"}.get(task, "")
    return f"""\
import json, torch
low, high = torch.tensor(json.load(open(f"{{directory}}/{CONFIG}"))["sslkit"]["feature_range"])
# Averages any tiles, and limits features that lie far outside their training range.
{classifier}.register_forward_pre_hook(lambda _, inputs: inputs[0].mean(0, keepdim=True).clamp(low, high))
predict = lambda pixels: model(prepare(pixels)){outputs}[0]{link}
"""


def get_feature_range(layers: LayerStack, padding: int = 0) -> list[list[float]]:
    """Per feature, the lowest and the highest value. `padding` further features are unlimited."""
    limits = torch.tensor([[-1e30], [1e30]])
    bounds = limits.expand(2, len(layers.weights[0])) if layers.feature_range is None else layers.feature_range
    return torch.cat([bounds, limits.expand(2, padding)], dim=1).tolist()


def get_linear_layer(head: Head | None) -> LayerStack | None:
    layers = head.to_layers() if head else None
    return layers if layers and len(layers.weights) == 1 else None


def build_export_metadata(spec: EncoderSpec) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "encoder": spec.model_dump(mode="json")}


@torch.no_grad()
def verify_export(export: Export, encoder: Encoder, head: Head | None = None) -> None:
    """Run the model card's snippet on a synthetic image that has to be resized and cropped."""
    preprocessing = encoder.spec.preprocessing
    pixels = _build_test_image(preprocessing)
    selected = pixels
    indices = standalone.get_band_indices(preprocessing.model_dump())
    if indices:  # the export selects them from all bands
        pixels = np.zeros((*pixels.shape[:2], max(indices) + 1), pixels.dtype)
        pixels[..., indices] = selected
        selected = pixels[..., indices]
    expected = encoder(preprocessing.normalise(preprocessing.split_into_inputs(selected))).mean(0)
    if head and export.has_head:
        expected = head.predict(expected[None])[0].float()
    with TemporaryDirectory() as directory:
        for name, content in export.files.items():
            Path(directory, name).write_bytes(content)
        names: dict[str, Any] = {"directory": directory}
        exec(export.snippet, names)
        found = torch.as_tensor(names["predict" if export.has_head else "embed"](pixels))
    if found.shape != expected.shape or not (found - expected).norm() <= _MAX_RELATIVE_ERROR * expected.norm():
        results = "predictions" if export.has_head else "features"
        raise InputError(
            f"{export.library} gives other {results} from {encoder.spec.architecture.name}; nothing was exported."
        )


def _build_test_image(preprocessing: Preprocessing) -> np.ndarray:
    size = preprocessing.tile or preprocessing.size
    generator = np.random.default_rng(0)
    levels = preprocessing.levels
    rows, columns = np.indices((size * 5 // 4, size * 7 // 4))[..., None] / size
    down, across, phase = generator.uniform(2, 12, (3, preprocessing.channels))
    fractions = 0.5 + 0.35 * np.sin(down * rows + phase) * np.cos(across * columns)
    fractions += generator.uniform(-0.1, 0.1, fractions.shape)
    low, high = (np.array(levels.low), np.array(levels.high)) if levels and levels.low else (0, 255)
    kind = (levels.kind or "float") if levels else "8-bit"
    return (low + fractions * (high - low)).astype({"8-bit": np.uint8, "integer": np.int32, "float": np.float32}[kind])
