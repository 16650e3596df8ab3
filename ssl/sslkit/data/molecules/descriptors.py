"""Fingerprints and computed descriptors of an RDKit molecule."""

from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from rdkit import Chem, rdBase
from rdkit.Chem import Fragments, rdFingerprintGenerator, rdMolDescriptors, rdPartialCharges

from sslkit.errors import InputError

_MAX_DESCRIPTOR = 1e9
_AUTOCORRELATION_COLUMNS = slice(48)  # Moreau-Broto's, of 6 atomic properties at 1 to 8 bonds
_PRETRAINING_FINGERPRINT_WIDTH = 1024
_PROPERTIES = """amw CrippenClogP CrippenMR tpsa labuteASA NumHBD NumHBA lipinskiHBD lipinskiHBA NumRotatableBonds
NumHeteroatoms NumAmideBonds FractionCSP3 NumRings NumAromaticRings NumSaturatedRings NumHeterocycles
NumAromaticHeterocycles chi0v chi1v hallKierAlpha kappa1"""


@cache
def _get_morgan_generator(width: int) -> Any:
    return rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=width)


def compute_morgan_counts(molecule: Any, width: int) -> np.ndarray:
    return _get_morgan_generator(width).GetCountFingerprintAsNumPy(molecule).astype(np.uint16)


@cache
def _get_group_counters() -> list[Any]:
    return [getattr(Fragments, name) for name in sorted(vars(Fragments)) if name.startswith("fr_")]


def count_motifs(molecule: Any) -> np.ndarray:
    """How often it has each of RDKit's 85 functional groups."""
    return np.array([min(count(molecule), 255) for count in _get_group_counters()], np.uint8)


@cache
def _get_property_calculator() -> Any:
    return rdMolDescriptors.Properties(_PROPERTIES.split())


def compute_properties(molecule: Any) -> np.ndarray:
    """RDKit's descriptors, followed by the SlogP and SMR surface area bins."""
    bands = rdMolDescriptors.SlogP_VSA_(molecule), rdMolDescriptors.SMR_VSA_(molecule)
    return np.concatenate([list(_get_property_calculator().ComputeProperties(molecule)), *bands], dtype=np.float32)


def compute_pretraining_descriptors(molecule: Any) -> np.ndarray:
    """Descriptors that RDKit computes in C++, which take a small part of the time of its whole list."""
    with rdBase.BlockLogs():
        rdPartialCharges.ComputeGasteigerCharges(molecule)
        charges = np.nan_to_num(
            [
                atom.GetDoubleProp("_GasteigerCharge")
                for atom in map(molecule.GetAtomWithIdx, range(molecule.GetNumAtoms()))
            ],
            posinf=0,
            neginf=0,
        )
        parts = [
            compute_properties(molecule),
            np.log1p(count_motifs(molecule), dtype=np.float32),
            np.log1p(rdMolDescriptors.MQNs_(molecule)),
            rdMolDescriptors.PEOE_VSA_(molecule),
            rdMolDescriptors.CalcAUTOCORR2D(molecule)[_AUTOCORRELATION_COLUMNS],
            [charges.min(), charges.max(), np.abs(charges).mean(), np.abs(charges).sum()],
        ]
    return _to_finite(np.concatenate(parts))


def compute_packed_bits(molecule: Any) -> np.ndarray:
    """Morgan bits of radius 2, eight to a byte."""
    return np.packbits(_get_morgan_generator(_PRETRAINING_FINGERPRINT_WIDTH).GetFingerprintAsNumPy(molecule))


@cache
def _get_descriptor_functions() -> dict[str, Any]:
    from rdkit.Chem import Descriptors

    return dict(Descriptors.descList)


def list_descriptor_names() -> tuple[str, ...]:
    """All that the installed RDKit has. Ipc grows exponentially with a molecule's size, and AvgIpc stands for it."""
    return tuple(name for name in _get_descriptor_functions() if name != "Ipc")


def compute_named_descriptors(molecule: Any, names: tuple[str, ...]) -> np.ndarray:
    """One that is undefined for the molecule is 0."""
    functions = _get_descriptor_functions()
    molecule = Chem.RenumberAtoms(molecule, np.argsort(list(Chem.CanonicalRankAtoms(molecule))).tolist())
    values = np.zeros(len(names))
    with rdBase.BlockLogs(), np.errstate(all="ignore"):
        for index, name in enumerate(names):
            if name not in functions:
                raise InputError(f"RDKit {rdBase.rdkitVersion} has no descriptor {name}, which this encoder needs.")
            with suppress(ArithmeticError, RuntimeError, ValueError):
                values[index] = functions[name](molecule)
    return _to_finite(values)


def _to_finite(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values).clip(-_MAX_DESCRIPTOR, _MAX_DESCRIPTOR).astype(np.float32)
