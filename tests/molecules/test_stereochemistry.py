import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rdkit import Chem

from sslkit.data.molecules.chemistry import compute_identity, compute_parent_scaffold, parse_smiles
from sslkit.data.molecules.source import build_graphs
from sslkit.data.opening import open_molecules
from sslkit.encoders.graph_networks.architecture import GraphArchitecture
from sslkit.encoders.molecule_encoder import MoleculeEncoder

ENCODER = MoleculeEncoder(GraphArchitecture(width=16, depth=2))
CIS = "NC[C@H]1CC[C@@H](C(=O)O)CC1"
TRANS = "NC[C@H]1CC[C@H](C(=O)O)CC1"


@given(
    st.sampled_from(["C[C@H](CC)CO", "CC/C(C)=C/CO", CIS, TRANS, "CC(C)[C@H](C)CC", "C[C@H]1C[C@@H](O)C1"]),
    st.integers(0, 999),
)
def test_atom_maps_and_atom_order_change_nothing(smiles, seed):
    molecule = Chem.MolFromSmiles(smiles)
    generator = random.Random(seed)
    numbers = generator.sample(range(molecule.GetNumAtoms()), molecule.GetNumAtoms())
    reordered = Chem.RenumberAtoms(molecule, numbers)
    for atom, number in zip(molecule.GetAtoms(), numbers, strict=True):
        atom.SetAtomMapNum(number + 1)
    for spelling in (Chem.MolToSmiles(molecule), Chem.MolToSmiles(reordered, canonical=False)):
        torch.testing.assert_close(*ENCODER(build_graphs([smiles, spelling])))
        assert compute_identity(parse_smiles(spelling)) == compute_identity(parse_smiles(smiles))


def test_ring_cis_and_trans_isomers_differ():
    cis, trans = ENCODER(build_graphs([CIS, TRANS]))
    assert (cis - trans).abs().max() > 1e-3


@pytest.mark.parametrize(
    "salt", ["CC1CCNCC1.Cl", "CC1CC[NH2+]CC1.[Cl-]", "CC1CCNCC1.Cc1ccc(cc1)S(=O)(=O)O", "CC1CCNCC1.O.O"]
)
def test_a_salt_has_its_free_bases_scaffold(salt):
    assert (
        compute_parent_scaffold(parse_smiles(salt)) == compute_parent_scaffold(parse_smiles("CC1CCNCC1")) == "C1CCNCC1"
    )


@pytest.mark.parametrize("header", ["", "smiles name\n", "smiles\tname\n"])
def test_a_cxsmiles_extension_is_not_part_of_the_name(header, tmp_path):
    path = tmp_path / "a.smi"
    path.write_text(f"{header}C[C@H](N)CO |&1:1|\tID0\nCCO\tID 1\n")
    assert open_molecules(path).table["name"].to_pylist() == ["ID0", "ID 1"]
