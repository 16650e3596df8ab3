import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import NearestNeighbors

from sslkit.curation.balancing import ClusterTree, divide_evenly
from sslkit.curation.neighbours import find_neighbours
from sslkit.curation.selection import select_representatives


def build_clusters(sizes, width=16):
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    centres = 4 * torch.randn(len(sizes), width, generator=generator)
    return centres[labels] + torch.randn(len(labels), width, generator=generator), labels


def test_a_small_search_is_exact_and_a_large_one_finds_planted_copies():
    points, _ = build_clusters([500] * 20)
    expected = NearestNeighbors(n_neighbors=3).fit(points[:2000]).kneighbors()[1]
    np.testing.assert_array_equal(find_neighbours(points[:2000], 3)[1], expected)
    copies = points[::10] + 0.1 * torch.randn(1000, 16, generator=torch.Generator().manual_seed(1))
    found = find_neighbours(torch.cat([points, copies]), 3)[1][len(points) :, 0]
    assert (found == torch.arange(0, len(points), 10)).double().mean() > 0.99


@given(st.lists(st.integers(0, 40), min_size=1, max_size=12), st.integers(0, 300))
def test_quotas_are_as_even_as_the_capacities_allow(capacities, total):
    capacities = torch.tensor(capacities)
    quotas = divide_evenly(total, capacities)
    assert quotas.sum() == min(total, capacities.sum())
    assert (quotas <= capacities).all()
    assert (quotas[quotas < capacities] >= quotas.max() - 1).all()


def test_a_balanced_sample_raises_the_share_of_rare_clusters():
    points, labels = build_clusters([4000, 1000, 200, 60, 40])
    is_kept = ClusterTree.fit(points).sample(500)
    counts = labels[is_kept].bincount()
    assert counts.sum() == 500
    assert counts[0] < 300 and counts[3:].sum() > 40  # a random sample has 377 and 9


def test_selection_covers_the_clusters_that_have_no_label():
    points, labels = build_clusters([300, 200, 100, 80])
    rows, sizes = select_representatives(points, points[[0, 500]], 2)
    assert (labels[rows].tolist(), sizes) == ([1, 3], [200, 80])
    assert len(set(select_representatives(torch.ones(9, 4), torch.ones(0, 4), 5)[0])) == 5
