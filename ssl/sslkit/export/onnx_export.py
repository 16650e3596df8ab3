"""One ONNX file, from a batch of raw pixels of any size to features, and to any head's predictions."""

import json
import logging
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sslkit.data.images.standalone import HEADROOM
from sslkit.data.labels.targets import Task
from sslkit.encoders.encoder import Encoder, Preprocessing
from sslkit.errors import InputError, import_optional
from sslkit.export.contents import STANDALONE, Export, build_export_metadata
from sslkit.prediction.calibration import to_values
from sslkit.prediction.head import Head
from sslkit.prediction.models import LayerStack

MODEL = "model.onnx"
_OPSET = 18  # the first whose Resize antialiases
_MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph
_SESSION = f'import onnxruntime\nsession = onnxruntime.InferenceSession(f"{{directory}}/{MODEL}")\n'
_RAW = """\
prepare = lambda pixels: pixels.reshape(1, *pixels.shape[:2], -1).astype("{dtype}")  # any batch of one size will do
{function} = lambda pixels: session.run(["{output}"], {{"pixels": prepare(pixels)}})[0][0]
"""
_PREPARED = '{function} = lambda pixels: session.run(["{output}"], {{"inputs": prepare(pixels).numpy()}})[0].mean(0)\n'


class _PredictingNetwork(nn.Module):
    """Gives features and predictions. For an encoder of tiles, it also predicts from the batch's mean features."""

    def __init__(self, encoder: Encoder, layers: LayerStack, task: Task) -> None:
        super().__init__()
        self.encoder = encoder
        self.layers = layers
        self.task = task
        self.output_names = ["features", "predictions"] + ["image_predictions"] * bool(encoder.spec.preprocessing.tile)

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        features = self.encoder(inputs)
        parts = [features, features.mean(0, keepdim=True)][: len(self.output_names) - 1]
        return features, *(to_values(self.task, self.layers.compute_logits(part)) for part in parts)


def build_onnx_export(encoder: Encoder, head: Head | None = None) -> Export:
    """Tiling, band selection and per-image scaling stay outside the graph."""
    import_optional("onnx", "onnx", "onnxruntime", "onnxscript")
    import onnx

    settings = encoder.spec.preprocessing
    properties = {"sslkit": json.dumps(build_export_metadata(encoder.spec))}
    if head:
        layers = head.to_layers()
        if not layers:
            raise InputError(
                "ONNX takes a linear probe on pooled features, or a fine-tuned head without masks. Add --no-head."
            )
        network = _PredictingNetwork(encoder, layers, head.task).eval()
        model = _export_network(encoder, network, network.output_names)
        properties["names"] = json.dumps(head.names)
        names = {"function": "predict", "output": network.output_names[-1]}
    else:
        model = _export_network(encoder, encoder, ["features"])
        names = {"function": "embed", "output": "features"}
    snippet = STANDALONE + _PREPARED.format(**names)
    if not (settings.tile or settings.reading.bands or (settings.levels and settings.levels.scaling == "image")):
        _prepend_preprocessing(model.graph, settings)
        snippet = _RAW.format(dtype="float32" if settings.levels else "uint8", **names)
    onnx.helper.set_model_props(model, properties)
    return Export("onnxruntime", {MODEL: model.SerializeToString()}, _SESSION + snippet, has_head=bool(head))


def _export_network(encoder: Encoder, network: nn.Module, output_names: list[str]) -> Any:
    name = encoder.spec.architecture.name
    settings = encoder.spec.preprocessing
    if sum(value.nbytes for value in encoder.state_dict().values()) > _MAX_BYTES:
        raise InputError(f"{name} is larger than the 2 GB that one ONNX file holds. Use --format timm.")
    example = torch.zeros(2, settings.channels, settings.size, settings.size)
    log = logging.getLogger("torch.onnx")
    level = log.level
    try:
        log.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):  # about torch's own internals
            program = torch.onnx.export(
                network,
                (example,),
                input_names=["inputs"],
                output_names=output_names,
                dynamic_shapes=({0: "batch"},),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(
            f"torch cannot export {name} to ONNX: {str(error.__cause__ or error).splitlines()[0]}"
        ) from error
    finally:
        log.setLevel(level)
    assert program is not None
    model = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.value_info, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")  # stack traces, with this machine's paths
    return model


def _prepend_preprocessing(graph: Any, settings: Preprocessing) -> None:
    from onnx import TensorProto, helper, numpy_helper

    nodes = list[Any]()
    size = settings.size
    levels = settings.levels

    def add_node(kind: str, *inputs: Any, **attributes: Any) -> str:
        """An input is an earlier node's name, or a constant."""
        names = [
            tensor
            if isinstance(tensor, str)
            else add_node("Constant", value=numpy_helper.from_array(_to_constant_array(tensor)))
            for tensor in inputs
        ]
        output = f"preprocessing_{len(nodes)}"
        nodes.append(helper.make_node(kind, names, [output], **attributes))
        return output

    values = add_node("Cast", "pixels", to=TensorProto.FLOAT)
    if levels:
        is_missing = add_node("Or", add_node("IsNaN", values), add_node("IsInf", values))
        values = add_node("Div", add_node("Sub", values, levels.low), np.subtract(levels.high, levels.low))
        values = add_node(
            "Where", is_missing, settings.mean, add_node("Clip", values, -float(HEADROOM), 1.0 + HEADROOM)
        )
    sizes = add_node("Shape", "pixels", start=1, end=3)
    shorter = int(size / settings.crop_pct)
    divisor = sizes if settings.crop_mode == "squash" and not levels else add_node("ReduceMin", sizes)
    sizes = add_node("Max", add_node("Div", add_node("Mul", sizes, shorter), divisor), size)
    values = add_node("Transpose", values, perm=[0, 3, 1, 2])
    mode = "linear" if settings.interpolation == "bilinear" and not levels else "cubic"
    for axis in (3, 2):  # as Pillow does: across, then down, with 8 bits after each
        target_shape = add_node(
            "Concat",
            *(
                add_node("Gather", sizes, [index - 2])
                if index == axis
                else add_node("Shape", values, start=index, end=index + 1)
                for index in range(4)
            ),
            axis=0,
        )
        values = add_node(
            "Resize", values, "", "", target_shape, mode=mode, antialias=1, cubic_coeff_a=-0.5, exclude_outside=1
        )
        values = values if levels else add_node("Clip", add_node("Floor", add_node("Add", values, 0.5)), 0.0, 255.0)
    margin = add_node("Mul", add_node("Cast", add_node("Sub", sizes, size), to=TensorProto.FLOAT), 0.5)
    corner = add_node("Cast", add_node("Round" if settings.matches_timm else "Floor", margin), to=TensorProto.INT64)
    values = add_node("Slice", values, corner, add_node("Add", corner, size), [2, 3])
    mean, std = np.array([settings.mean, settings.std])[..., None, None] * (1 if levels else 255)
    nodes.append(helper.make_node("Identity", [add_node("Div", add_node("Sub", values, mean), std)], ["inputs"]))

    nodes += graph.node
    graph.ClearField("node")
    graph.node.extend(nodes)
    kind = TensorProto.FLOAT if levels else TensorProto.UINT8
    shape: list[str | int] = ["batch", "height", "width", settings.channels]
    graph.input[0].CopyFrom(helper.make_tensor_value_info("pixels", kind, shape))


def _to_constant_array(value: Any) -> np.ndarray:
    array = np.asarray(value)
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
