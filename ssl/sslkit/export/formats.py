"""The formats in which an image encoder is exported."""

from sslkit.export.onnx_export import build_onnx_export
from sslkit.export.timm_export import build_timm_export
from sslkit.export.transformers_export import build_transformers_export

EXPORT_FORMATS = {"timm": build_timm_export, "transformers": build_transformers_export, "onnx": build_onnx_export}
