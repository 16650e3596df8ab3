"""Graphs, identities and scaffolds from SMILES. No result depends on the atom order."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from itertools import chain, compress, repeat
from typing import Any

import numpy as np
from rdkit import Chem, rdBase
from rdkit.Chem import rdCIPLabeler
from rdkit.Chem.MolStandardize import rdMolStandardize
from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles

from sslkit.data.graphs import ATOM, ATOM_VALUES, BOND, MAX_ATOMS, MAX_RINGS, Standardisation
from sslkit.data.images.decode_options import DecodeError

MAX_CHARACTERS = 10_000
_MAX_UNCHECKED_CHARACTERS = 130  # a shorter SMILES cannot exceed the atom and ring limits
_HYBRIDISATIONS = {
    Chem.HybridizationType.names[name]: index for index, name in enumerate(["SP", "SP2", "SP3", "SP3D"], 1)
}
_HYBRIDISATIONS[Chem.HybridizationType.SP3D2] = 5
_ORDERS = {Chem.BondType.names[name]: index for index, name in enumerate(["SINGLE", "DOUBLE", "TRIPLE", "AROMATIC"], 1)}
_STEREO = {Chem.BondStereo.STEREOZ: 1, Chem.BondStereo.STEREOE: 2}
# By the Cahn-Ingold-Prelog rules. RDKit's chiral tags, clockwise or not, change with the order of the atoms.
_HANDEDNESS = {"R": 1, "S": 2}
_MAX_CIP_ITERATIONS = 1_000_000
_MAX_ATOM_FEATURES = np.array(list(ATOM_VALUES.values())) - 1
_MAX_TAUTOMERS = 200
_CHARGED_ATOM = Chem.MolFromSmarts("[!+0]")


@cache
def _build_parser_parameters(sanitise: bool) -> Any:
    parameters: Any = Chem.SmilesParserParams()
    parameters.parseName = False  # or "CC CO" would be ethane, named CO
    parameters.sanitize = parameters.removeHs = sanitise
    return parameters


def parse_smiles(smiles: str) -> Any:
    """An RDKit molecule, or `DecodeError`."""
    if len(smiles) > MAX_CHARACTERS:
        raise DecodeError(f"its SMILES is past the limit of {MAX_CHARACTERS:,} characters")
    if not (smiles and smiles.isascii() and smiles.isprintable()):  # RDKit would stop at the odd character
        raise DecodeError(f"{smiles[:60]!a} is not SMILES" if smiles else "it has no SMILES")
    with rdBase.BlockLogs():
        if len(smiles) > _MAX_UNCHECKED_CHARACTERS and (
            unchecked := Chem.MolFromSmiles(smiles, _build_parser_parameters(False))
        ):
            check_molecule_size(unchecked)
        molecule = Chem.MolFromSmiles(smiles, _build_parser_parameters(True))
        if molecule is None or not molecule.GetNumAtoms():
            unchecked = Chem.MolFromSmiles(smiles, _build_parser_parameters(False))
            problems = Chem.DetectChemistryProblems(unchecked) if unchecked else []
            raise DecodeError(problems[0].Message().strip(" .\n") if problems else f"{smiles[:60]!r} is not SMILES")
    if ":" in smiles and any(atom.GetAtomMapNum() for atom in molecule.GetAtoms()):
        # RDKit ranks substituents by their map numbers, which changes R, S, E and Z.
        for atom in molecule.GetAtoms():
            atom.SetAtomMapNum(0)
        Chem.AssignStereochemistry(molecule, cleanIt=True, force=True)
    return molecule


def is_smiles(text: str) -> bool:
    with suppress(DecodeError):
        return bool(parse_smiles(text))
    return False


def _get_handedness(molecule: Any, atom: Any) -> int:
    """1 for R and 2 for S. A ring's cis or trans centre that is not chiral gets its pseudo-asymmetric r or s."""
    if atom.HasProp("_CIPCode"):
        return _HANDEDNESS.get(atom.GetProp("_CIPCode").upper(), 0)
    labelled = Chem.Mol(molecule)  # a copy, because the labeller also replaces the bonds' E and Z
    with suppress(RuntimeError):  # past the iteration limit
        rdCIPLabeler.AssignCIPLabels(labelled, [atom.GetIdx()], [], _MAX_CIP_ITERATIONS)
    code = (
        labelled.GetAtomWithIdx(atom.GetIdx())
        .GetPropsAsDict(includePrivate=True, includeComputed=True)
        .get("_CIPCode", "")
    )
    return _HANDEDNESS.get(code.upper(), 0)


def check_molecule_size(molecule: Any) -> None:
    """Check the limits before ring perception, which can take very long."""
    atoms = molecule.GetNumAtoms()
    if atoms > MAX_ATOMS or molecule.GetNumBonds() - atoms + len(Chem.GetMolFrags(molecule)) > MAX_RINGS:
        raise DecodeError(f"it is past the limit of {MAX_ATOMS:,} atoms and {MAX_RINGS} rings")


def build_graph(molecule: Any) -> tuple[bytes, bytes]:
    """Its ATOM and BOND records."""
    rings = molecule.GetRingInfo().AtomRings()
    if len(rings) > MAX_RINGS:
        raise DecodeError(f"it is past the limit of {MAX_RINGS} rings")
    atoms = _build_atom_records(molecule, rings)
    return atoms.tobytes(), _build_bond_records(molecule, atoms["rings"]).tobytes()


def _build_atom_records(molecule: Any, rings: Sequence[Sequence[int]]) -> np.ndarray:
    atoms = list(map(molecule.GetAtomWithIdx, range(molecule.GetNumAtoms())))  # GetAtoms() is far slower
    ring_bits = [0] * len(atoms)
    smallest_ring = [0] * len(atoms)
    for number, ring in enumerate(sorted(rings, key=len, reverse=True)):
        for index in ring:
            ring_bits[index] |= 1 << number
            smallest_ring[index] = len(ring) - 2
    handedness = [0] * len(atoms)
    for index in compress(range(len(atoms)), map(Chem.Atom.GetChiralTag, atoms)):
        handedness[index] = _get_handedness(molecule, atoms[index])
    columns = chain(
        map(Chem.Atom.GetAtomicNum, atoms),
        map(Chem.Atom.GetDegree, atoms),
        (charge + 3 for charge in map(Chem.Atom.GetFormalCharge, atoms)),
        map(Chem.Atom.GetTotalNumHs, atoms),
        map(_HYBRIDISATIONS.get, map(Chem.Atom.GetHybridization, atoms), repeat(0)),
        map(Chem.Atom.GetIsAromatic, atoms),
        handedness,
        smallest_ring,
    )
    records = np.empty(len(atoms), ATOM)
    features = np.fromiter(columns, np.int64).reshape(len(ATOM_VALUES), -1).T
    records["features"] = features.clip(0, _MAX_ATOM_FEATURES)
    records["rings"] = ring_bits
    return records


def _build_bond_records(molecule: Any, ring_bits: np.ndarray) -> np.ndarray:
    bonds = list(map(molecule.GetBondWithIdx, range(molecule.GetNumBonds())))
    columns = chain(
        map(Chem.Bond.GetBeginAtomIdx, bonds),
        map(Chem.Bond.GetEndAtomIdx, bonds),
        map(_ORDERS.get, map(Chem.Bond.GetBondType, bonds), repeat(0)),
        map(Chem.Bond.GetIsConjugated, bonds),
        map(_STEREO.get, map(Chem.Bond.GetStereo, bonds), repeat(0)),
    )
    values = np.fromiter(columns, np.int64).reshape(5, -1)
    records = np.empty(len(bonds), BOND)
    records["ends"] = values[:2].T
    records["features"][:, :-1] = values[2:].T
    records["features"][:, -1] = (ring_bits[values[0]] & ring_bits[values[1]]) != 0
    return records


def compute_identity(molecule: Any) -> int:
    """A hash that is equal for every SMILES of one molecule."""
    return int.from_bytes(blake2b(Chem.MolToSmiles(molecule).encode(), digest_size=8).digest(), signed=True)


def compute_scaffold(molecule: Any) -> str:
    """The Bemis-Murcko scaffold: the rings and their linkers. All acyclic molecules share one."""
    Chem.RemoveStereochemistry(molecule)
    return MurckoScaffoldSmiles(mol=molecule) or "no ring"


@cache
def _build_salt_strippers() -> list[Callable[[Any], Any]]:
    return [
        rdMolStandardize.FragmentRemover().remove,  # known counter-ions and solvents, which may be the larger part
        rdMolStandardize.LargestFragmentChooser(preferOrganic=True).choose,
        rdMolStandardize.Uncharger().uncharge,
    ]


def find_parent(molecule: Any) -> Any:
    """Without counter-ions, solvents and protonation."""
    if len(Chem.GetMolFrags(molecule)) == 1 and not molecule.HasSubstructMatch(_CHARGED_ATOM):
        return molecule
    with rdBase.BlockLogs():
        for strip in _build_salt_strippers():
            molecule = strip(molecule)
        Chem.SanitizeMol(molecule, catchErrors=True)
        Chem.GetSymmSSSR(molecule)  # a sanitisation that fails leaves the rings unknown
    return molecule


def compute_parent_scaffold(molecule: Any) -> str:
    """A salt shares it with its free base or acid."""
    return compute_scaffold(find_parent(molecule))


def compute_parent_identity(molecule: Any) -> np.ndarray:
    return np.array(compute_identity(find_parent(molecule)))


def standardise_smiles(smiles: str, standardisation: Standardisation) -> str:
    """`salts` gives the parent. `full` also normalises functional groups, and picks one canonical tautomer."""
    if standardisation == "none":
        return smiles
    molecule = parse_smiles(smiles)
    try:
        with rdBase.BlockLogs():
            molecule = find_parent(rdMolStandardize.Cleanup(molecule) if standardisation == "full" else molecule)
            if standardisation == "full":
                molecule = _get_tautomer_enumerator().Canonicalize(molecule)
    except (RuntimeError, ValueError) as error:
        raise DecodeError(f"it cannot be standardised: {error}") from error
    return Chem.MolToSmiles(molecule)


@cache
def _get_tautomer_enumerator() -> Any:
    enumerator = rdMolStandardize.TautomerEnumerator()
    enumerator.SetRemoveSp3Stereo(False)  # or the enantiomers of every amino acid would become one molecule
    enumerator.SetMaxTautomers(_MAX_TAUTOMERS)
    return enumerator
