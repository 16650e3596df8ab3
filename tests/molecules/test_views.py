import torch
from hypothesis import given
from hypothesis import strategies as st

from sslkit.data.molecules.source import build_graphs
from sslkit.randomness import Keys
from sslkit.views.graph_views import GraphView, augment_graphs
from support import assert_identical, build_molecule_rows

GRAPHS = build_graphs([row[0] for row in build_molecule_rows()] + ["C"])


def build_keys(seed=0):
    return Keys.at(seed, 0, range(len(GRAPHS)))


@given(st.integers(0, 1000), st.floats(0.01, 1))
def test_a_crop_is_a_connected_piece_of_the_size_asked_for(seed, fraction):
    crops = augment_graphs(GRAPHS, GraphView(scale=(fraction, fraction)), build_keys(seed))
    assert ((crops.sizes - (fraction * GRAPHS.sizes).clamp_min(1)).abs() <= 0.5001).all()
    assert (crops.count_hops_from(crops.first_atoms, 50) <= 50).all()
    assert torch.equal(*crops.owners[crops.ends])


@given(st.integers(0, 1000), st.integers(0, len(GRAPHS) - 1), st.integers(1, 9))
def test_a_view_does_not_depend_on_its_batch_composition(seed, start, count):
    view = GraphView(scale=(0.3, 0.9), mask_atoms=0.3, drop_bonds=0.3)
    rows = slice(start, start + count)
    assert_identical(
        vars(augment_graphs(GRAPHS, view, build_keys(seed))[rows]),
        vars(augment_graphs(GRAPHS[rows], view, build_keys(seed)[rows])),
    )


def test_atoms_are_masked_and_bonds_dropped_at_their_rates():
    views = [augment_graphs(GRAPHS, GraphView(mask_atoms=0.15, drop_bonds=0.4), build_keys(seed)) for seed in range(40)]
    assert abs(torch.stack([view.masked for view in views]).float().mean() - 0.15) < 0.01
    assert abs(sum(len(view.bonds) for view in views) / 40 / len(GRAPHS.bonds) - 0.6) < 0.01
    assert not torch.equal(views[0].masked, views[1].masked)
