"""Fixed chemical features, and several encoders of molecules side by side."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from sslkit.data.graphs import Standardisation
from sslkit.data.images.decode_options import DecodeError
from sslkit.encoders.graph_networks.architecture import GraphArchitecture
from sslkit.encoders.molecule_encoder import MoleculeEncoder
from sslkit.errors import InputError, import_optional
from sslkit.settings import Settings

FINGERPRINT_WIDTH = 2048
FIXED_FEATURE_NAMES = ("morgan", "rdkit-descriptors")


class FixedFeatures(Settings):
    name: Literal["morgan", "rdkit-descriptors"]
    descriptors: tuple[str, ...] = ()  # stored, since RDKit's list changes between its releases

    @classmethod
    def create(cls, name: str) -> Self:
        import_optional("molecules", "rdkit")
        from sslkit.data.molecules.descriptors import list_descriptor_names

        return cls.model_validate({"name": name, "descriptors": () if name == "morgan" else list_descriptor_names()})

    @property
    def width(self) -> int:
        return len(self.descriptors) or FINGERPRINT_WIDTH

    def get_function(self) -> tuple[Any, Any]:
        """A function of an RDKit molecule, and its second argument."""
        from sslkit.data.molecules.descriptors import compute_morgan_counts, compute_named_descriptors

        return (
            (compute_named_descriptors, self.descriptors)
            if self.descriptors
            else (compute_morgan_counts, FINGERPRINT_WIDTH)
        )


class JoinedEncoder(nn.Module):
    """`encoder(encoder.preprocess(smiles))` gives the features of all its parts, one after another."""

    modality = "molecules"

    def __init__(
        self, parts: Sequence[MoleculeEncoder | FixedFeatures], standardisation: Standardisation = "none"
    ) -> None:
        super().__init__()
        self.parts = list(parts)
        self.standardisation = standardisation
        networks = [part for part in parts if isinstance(part, MoleculeEncoder)]
        self.model = nn.ModuleList(network.model for network in networks)
        self.selected_on = frozenset[int]().union(*(network.selected_on for network in networks))
        self.eval()

    @classmethod
    def join(cls, encoders: Sequence["MoleculeEncoder | JoinedEncoder"]) -> Self:
        """Fixed features take the networks' standardisation."""
        standardisations = {encoder.standardisation for encoder in encoders if list(encoder.parameters())}
        if len(standardisations) > 1:
            raise InputError(f"Joined encoders must share data.standardise, and these have {sorted(standardisations)}.")
        joined = cls([part for encoder in encoders for part in encoder.parts], min(standardisations, default="none"))
        joined.selected_on = joined.selected_on.union(*(encoder.selected_on for encoder in encoders))
        return joined

    @classmethod
    def from_record(cls, record: dict[str, Any], weights: dict[str, Tensor]) -> Self:
        parts = [
            FixedFeatures(**part) if part["name"] in FIXED_FEATURE_NAMES else MoleculeEncoder(GraphArchitecture(**part))
            for part in record["parts"]
        ]
        encoder = cls(parts, record["data"]["standardise"])
        try:
            encoder.model.load_state_dict(weights)
        except RuntimeError as error:
            raise InputError(f"The weights do not fit the joined encoders: {error}") from error
        return encoder

    def describe_parts(self) -> list[dict[str, Any]]:
        return [(part.architecture if isinstance(part, MoleculeEncoder) else part).model_dump() for part in self.parts]

    def preprocess(self, smiles: str | Sequence[str]) -> list[Any]:
        """The input of each part."""
        from sslkit.data.molecules.chemistry import parse_smiles, standardise_smiles

        try:
            structures = [
                standardise_smiles(text.strip(), self.standardisation)
                for text in ([smiles] if isinstance(smiles, str) else smiles)
            ]
            molecules = list(map(parse_smiles, structures))
        except DecodeError as error:
            raise InputError(f"Cannot use these molecules: {error}.") from error
        inputs: list[Any] = []
        for part in self.parts:
            if isinstance(part, MoleculeEncoder):
                inputs.append(part.preprocess(structures))
            else:
                compute, argument = part.get_function()
                inputs.append(
                    torch.from_numpy(np.array([compute(molecule, argument) for molecule in molecules], np.float32))
                )
        return inputs

    def forward(self, inputs: list[Any]) -> Tensor:
        device = next(self.parameters(), torch.zeros(())).device
        return torch.cat(
            [
                part(given) if isinstance(part, MoleculeEncoder) else given.to(device)
                for part, given in zip(self.parts, inputs, strict=True)
            ],
            dim=1,
        )


AnyMoleculeEncoder = MoleculeEncoder | JoinedEncoder


def list_count_blocks(encoder: AnyMoleculeEncoder) -> tuple[tuple[int, int], ...]:
    """The start and the end of each run of features that are fingerprint counts."""
    ends = np.cumsum([part.width for part in encoder.parts]).tolist()
    return tuple(
        (end - part.width, end)
        for part, end in zip(encoder.parts, ends, strict=True)
        if getattr(part, "name", "") == "morgan"
    )


def build_untrained_copy(encoder: AnyMoleculeEncoder) -> JoinedEncoder:
    return JoinedEncoder(
        [MoleculeEncoder(part.architecture) if isinstance(part, MoleculeEncoder) else part for part in encoder.parts],
        encoder.standardisation,
    )
