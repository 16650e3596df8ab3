"""Finds a method by name, by entry point or by import path."""

from sslkit.errors import InputError, format_suggestion
from sslkit.methods.contract import Method
from sslkit.user_code import METHOD_GROUP, import_code, list_entry_points

BUILT_IN = {
    "byol": "sslkit.methods.byol:BYOL",
    "context": "sslkit.methods.context:ContextPrediction",
    "deepcluster": "sslkit.methods.deepcluster:DeepCluster",
    "dino": "sslkit.methods.dino:DINO",
    "dinov2": "sslkit.methods.dinov2:DINOv2",
    "distill": "sslkit.methods.distill:Distill",
    "exemplar": "sslkit.methods.exemplar:Exemplar",
    "ijepa": "sslkit.methods.ijepa:IJEPA",
    "jigsaw": "sslkit.methods.jigsaw:Jigsaw",
    "lejepa": "sslkit.methods.lejepa:LeJEPA",
    "mae": "sslkit.methods.mae:MAE",
    "mocov3": "sslkit.methods.mocov3:MoCoV3",
    "simclr": "sslkit.methods.simclr:SimCLR",
    "swav": "sslkit.methods.swav:SwAV",
    "vicreg": "sslkit.methods.vicreg:VICReg",
}
_SPECIALISED_METHODS = {
    "attribute-masking": "sslkit.methods.attribute_masking:AttributeMasking",
    "descriptors": "sslkit.methods.descriptors:Descriptors",
    "graph-context": "sslkit.methods.graph_context:GraphContext",
    "motif": "sslkit.methods.motif:Motif",
    "finetune": "sslkit.methods.finetune:Finetune",
}
_ALL_BUILT_IN = BUILT_IN | _SPECIALISED_METHODS


def get_import_paths() -> dict[str, str]:
    return list_entry_points(METHOD_GROUP) | _ALL_BUILT_IN


def find_method(name: str) -> type[Method]:
    path = _ALL_BUILT_IN.get(name) or get_import_paths().get(name, name)
    if ":" not in path:
        raise InputError(f"Unknown method {name!r}.{format_suggestion(name, get_import_paths())}")
    method = import_code(path)
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise InputError(f"{path} is not a subclass of sslkit.methods.Method.")
    missing = [part for part in ("views", "couples_samples") if not hasattr(method, part)]
    missing += sorted(method.__abstractmethods__)
    if missing:
        raise InputError(f"The method {path} does not define {', '.join(missing)}.")
    return method
