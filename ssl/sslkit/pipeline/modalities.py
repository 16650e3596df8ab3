"""Selects the modality of a command."""

from typing import get_args

from sslkit.config.schema import ConfigTree
from sslkit.data.opening import contains_molecules
from sslkit.data.sources import Data
from sslkit.encoders.graph_networks.architecture import NetworkName
from sslkit.methods.registry import find_method
from sslkit.pipeline.images.modality import ImageModality
from sslkit.pipeline.modality import AnyEncoder, Modality
from sslkit.pipeline.molecules.modality import MoleculeModality
from sslkit.training.run_directory import get_modality_name

MODALITIES: dict[str, Modality] = {modality.name: modality for modality in (ImageModality(), MoleculeModality())}


def get_encoder_modality(encoder: AnyEncoder) -> Modality:
    return MODALITIES[encoder.modality]


def get_run_modality(config: ConfigTree) -> Modality:
    return MODALITIES[get_modality_name(config)]


def detect_modality(user_config: ConfigTree, data: Data) -> Modality:
    """From the recipe where it decides, and else from the data."""
    backbone = user_config.get("backbone")
    has_graph_backbone = isinstance(backbone, dict) and backbone.get("name") in get_args(NetworkName)
    is_molecules = (
        "samples" in user_config or has_graph_backbone or not find_method(user_config["method"]["name"]).views
    )
    return MODALITIES["molecules" if is_molecules or contains_molecules(data) else "images"]
