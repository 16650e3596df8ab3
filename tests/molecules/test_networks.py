from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from rdkit import Chem

from sslkit.data.molecules.source import build_graphs
from sslkit.encoders.graph_networks.architecture import GraphArchitecture
from sslkit.encoders.graph_networks.message_passing import BondGCNConv, GINEConv, MessagePassingNetwork
from sslkit.encoders.graph_networks.network import BOND_WIDTH
from sslkit.encoders.graph_networks.transformer import compute_distances, compute_heat_kernel, compute_random_walks
from sslkit.encoders.molecule_encoder import MoleculeEncoder
from sslkit.evaluation.molecule_features import count_subtrees
from support import GRAPH_BACKBONES

EDGE_CASE_SMILES = [
    "C",
    "[Na+].[Cl-]",
    "C[C@H](N)C(=O)O",
    "F/C=C\\C[C@@](F)(Cl)Br",
    "C[C@H]1CC[C@@H](O)CC1",
    "C12C3C4C1C5C2C3C45",
    "C1C2CC3CC1CC(C2)C3",
    "c1ccc2[nH]ccc2c1.Cl",
    "[2H]OC[N+](=O)[O-]",
    "CN1CC[C@]23c4c5ccc(O)c4O[C@H]2[C@@H](O)C=C[C@H]3[C@H]1C5",
    "C1CCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCCC1",
]


@cache
def build_network(kind):
    if kind == "subtrees":
        return count_subtrees
    return MoleculeEncoder(GraphArchitecture(**GRAPH_BACKBONES[kind], width=16, depth=3)).double()


@pytest.mark.parametrize("kind", [*GRAPH_BACKBONES, "subtrees"])
@settings(max_examples=20)
@given(
    st.sampled_from(EDGE_CASE_SMILES),
    st.lists(st.sampled_from(EDGE_CASE_SMILES), max_size=3),
    st.booleans(),
    st.booleans(),
    st.randoms(),
)
def test_features_ignore_atom_order_spelling_and_batch_composition(
    kind, smiles, batch_neighbours, kekule, hydrogens, random
):
    molecule = Chem.MolFromSmiles(smiles)
    molecule = Chem.AddHs(molecule) if hydrogens else molecule
    molecule = Chem.RenumberAtoms(molecule, random.sample(range(molecule.GetNumAtoms()), molecule.GetNumAtoms()))
    index = random.randint(0, len(batch_neighbours))
    batch = [
        *batch_neighbours[:index],
        Chem.MolToSmiles(molecule, canonical=False, kekuleSmiles=kekule),
        *batch_neighbours[index:],
    ]
    torch.testing.assert_close(
        build_network(kind)(build_graphs(batch))[index], build_network(kind)(build_graphs([smiles]))[0]
    )


@pytest.mark.parametrize("kind", GRAPH_BACKBONES)
@pytest.mark.parametrize("pair", [("C[C@H](N)O", "C[C@@H](N)O"), ("C1CCC1", "C1CCCCCCC1"), ("CCOCC", "COCCC")])
def test_features_tell_mirror_images_sizes_and_isomers_apart(kind, pair):
    first, second = build_network(kind)(build_graphs(pair))
    assert (first - second).norm() > 1e-3


@pytest.mark.parametrize("kind", ["gin", "gcn", "shortest-path", "chromatic"])
def test_bond_features_count(kind):
    first, second = build_network(kind)(build_graphs(["F/C=C/F", "F/C=C\\F"]))
    assert (first - second).norm() > 1e-4


@pytest.mark.parametrize("kind", GRAPH_BACKBONES)
def test_a_masked_atom_shows_none_of_its_features(kind):
    graphs = build_graphs(["CC[O-]", "CCCl"])
    graphs.masked[[2, 5]] = True
    torch.testing.assert_close(*build_network(kind)(graphs))


def test_without_bond_features_the_gcn_layer_equals_the_matrix_formula():
    graphs = build_graphs(EDGE_CASE_SMILES)
    layer = BondGCNConv(4).double().requires_grad_(False)
    layer.atom.bias.zero_()
    layer.atom.weight.abs_()  # positive inputs make the ReLU an identity
    atoms = torch.rand(len(graphs.owners), 4, dtype=torch.float64)
    adjacency = torch.eye(len(atoms), dtype=torch.float64)
    adjacency[*graphs.edges] = 1
    scales = adjacency.sum(1).rsqrt().diag()
    expected = scales @ adjacency @ scales @ atoms @ layer.atom.weight.T
    torch.testing.assert_close(layer(atoms, graphs.edges, atoms.new_zeros(graphs.edges.shape[1], BOND_WIDTH)), expected)


@given(st.lists(st.sampled_from(EDGE_CASE_SMILES), min_size=1, max_size=6), st.integers(0, 1000))
def test_sharing_states_among_equal_atoms_changes_no_feature_or_gradient(smiles, seed):
    torch.manual_seed(seed)
    graphs = build_graphs(smiles)
    graphs = replace(graphs, masked=torch.rand(len(graphs.owners)) < 0.2)
    network = MessagePassingNetwork(GraphArchitecture(width=8, depth=4)).double()
    weights = torch.randn(len(graphs.owners), 8, dtype=torch.float64)
    results = []
    for can_share_states in (True, False):
        network.can_share_states = can_share_states
        atoms = network.encode_atoms(graphs)
        results.append([atoms, *torch.autograd.grad((weights * atoms).sum(), list(network.parameters()))])
    torch.testing.assert_close(*results)


def test_the_gin_layer_equals_a_loop_over_edges():
    edges = build_graphs(EDGE_CASE_SMILES).edges
    layer = GINEConv(4).double()
    atoms = torch.randn(int(edges.max()) + 2, 4, dtype=torch.float64)
    bonds = torch.randn(edges.shape[1], BOND_WIDTH, dtype=torch.float64)
    sums = atoms.clone()
    for (source, target), bond in zip(edges.T.tolist(), bonds, strict=True):
        sums[target] += (atoms[source] + layer.lin(bond)).relu()
    torch.testing.assert_close(layer(atoms, edges, bonds), layer.nn(sums))


@pytest.mark.parametrize("smiles", EDGE_CASE_SMILES)
def test_structure_equals_rdkits_and_scipys(smiles):
    molecule = Chem.MolFromSmiles(smiles)
    adjacency = Chem.GetAdjacencyMatrix(molecule).astype(float)
    batch = torch.from_numpy(adjacency)[None]
    degrees = adjacency.sum(1).clip(1)
    walks = compute_random_walks(batch, 6)
    hops = Chem.GetDistanceMatrix(molecule).clip(max=7)
    np.testing.assert_allclose(walks[0, ..., 4], np.linalg.matrix_power(adjacency / degrees[:, None], 5))
    np.testing.assert_array_equal(compute_distances(walks)[0], hops)
    np.testing.assert_array_equal(build_graphs([smiles]).count_hops_from(torch.tensor([0]), 6), hops[0])
    laplacian = np.eye(len(degrees)) - adjacency / np.sqrt(np.outer(degrees, degrees))
    np.testing.assert_allclose(compute_heat_kernel(batch)[0], scipy.linalg.expm(-laplacian), atol=1e-12)


def test_subtree_counts_give_the_weisfeiler_lehman_kernel():
    def subtrees(smiles):
        atoms = Chem.MolFromSmiles(smiles).GetAtoms()
        rounds = [[atom.GetSymbol() for atom in atoms]]
        for _ in range(3):
            last = rounds[-1]
            around = [
                [(str(b.GetBondType()), last[b.GetOtherAtomIdx(a.GetIdx())]) for b in a.GetBonds()] for a in atoms
            ]
            rounds.append([(own, tuple(sorted(others))) for own, others in zip(last, around, strict=True)])
        return [label for labels in rounds for label in labels]

    smiles = ["CCCO", "CCC=O", "NCCCO"]
    counts = count_subtrees(build_graphs(smiles))
    trees = list(map(subtrees, smiles))
    assert (counts @ counts.T).tolist() == [[sum(map(other.count, one)) for other in trees] for one in trees]
