"""The export of an encoder of molecules, which `sslkit.load_encoder` opens."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from sslkit.encoders.joined_encoder import AnyMoleculeEncoder
from sslkit.errors import InputError
from sslkit.export.contents import Export
from sslkit.export.native_export import serialise_encoder
from sslkit.export.reading import read_export

_SNIPPET = """\
import sslkit
encoder = sslkit.load_encoder(directory)
embed = lambda smiles: encoder(encoder.preprocess(smiles))
"""
_TEST_SMILES = ["CC(=O)Oc1ccccc1C(=O)[O-].[Na+]", "C/C=C/[C@H](N)Cl", "O"]


def build_molecule_export(encoder: AnyMoleculeEncoder) -> Export:
    """Build the export, and verify that it reloads with the same features."""
    files = serialise_encoder(encoder.cpu())
    with TemporaryDirectory() as directory:
        for name, content in files.items():
            Path(directory, name).write_bytes(content)
        graphs = encoder.preprocess(_TEST_SMILES)
        if not torch.allclose(read_export(Path(directory))(graphs), encoder(graphs), atol=1e-5):
            raise InputError("The encoder gives other features once it is reloaded; nothing was exported.")
    return Export("sslkit", files, _SNIPPET)
