"""Draws molecules and their augmented views."""

from typing import Any

from PIL import Image
from rdkit import Chem, rdBase
from rdkit.Chem import Draw

from sslkit.data.graphs import Graphs
from sslkit.data.molecules.chemistry import parse_smiles

_SIZE = (240, 240)
_ORDERS = [Chem.BondType.names[name] for name in ("OTHER", "SINGLE", "DOUBLE", "TRIPLE", "AROMATIC")]


def draw_molecule(smiles: str) -> Image.Image:
    return Draw.MolToImage(parse_smiles(smiles), _SIZE).convert("RGB")


def draw_graph_view(graph: Graphs) -> Image.Image:
    """A view need not be a valid molecule. Its masked atoms show as `*`."""
    molecule: Any = Chem.RWMol()
    for (element, _, charge, hydrogens, *_), masked in zip(graph.atoms.tolist(), graph.masked.tolist(), strict=True):
        atom = Chem.Atom(0 if masked else element)
        atom.SetNoImplicit(True)
        if not masked:
            atom.SetFormalCharge(charge - 3)
            atom.SetNumExplicitHs(hydrogens)
        molecule.AddAtom(atom)
    for ends, order in zip(graph.ends.T.tolist(), graph.bonds[:, 0].tolist(), strict=True):
        molecule.AddBond(*ends, _ORDERS[order])
    molecule.UpdatePropertyCache(strict=False)
    with rdBase.BlockLogs():
        return Draw.MolToImage(molecule, _SIZE, kekulize=False).convert("RGB")
