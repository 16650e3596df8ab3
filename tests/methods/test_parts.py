"""The parts that the methods are built from."""

from itertools import combinations, permutations

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import label

from sslkit.methods import large_sums
from sslkit.methods.jigsaw import build_distant_permutations
from sslkit.methods.kmeans import spherical_kmeans
from sslkit.methods.losses import koleo
from sslkit.methods.sinkhorn import sinkhorn, sinkhorn_offsets
from sslkit.randomness import Keys
from sslkit.views.masks import compute_block_distances, sample_block_order
from support import (
    assemble_training,
    assert_identical,
    build_tiny_settings,
    compute_gradients_and_state,
    load_first_samples,
)

seeds = st.integers(0, 2**16)


def directions(seed, *counts):
    generator = torch.Generator().manual_seed(seed)
    return [F.normalize(torch.randn(count, 5, generator=generator, dtype=torch.float64)) for count in counts]


@given(seeds, st.integers(1, 30), st.integers(1, 8))
def test_kmeans_follows_its_formula(seed, count, clusters):
    points, start = directions(seed, count, clusters)
    expected = start.numpy().copy()
    for _ in range(3):
        nearest = np.linalg.norm(points.numpy()[:, None] - expected, axis=2).argmin(1)
        for cluster in set(nearest):
            centre = points.numpy()[nearest == cluster].mean(0)
            expected[cluster] = centre / np.linalg.norm(centre)
    centroids, labels = spherical_kmeans(points, start, 3)
    np.testing.assert_allclose(centroids, expected, atol=1e-12)
    assert_identical(labels, torch.cdist(points, centroids).argmin(1))


def test_deepcluster_labels_each_sample_by_its_stored_embedding(images):
    trainer, loader = assemble_training("deepcluster", images, build_tiny_settings("deepcluster", steps=6))
    method = trainer.method
    stored = torch.zeros(24, 2, 8)
    for step in range(6):
        before = method.labels.clone()
        samples = load_first_samples(trainer, loader, step)
        stored[samples.indices] = trainer.train_step(samples)["embeddings"]
        if step in (3, 4):  # within the second epoch
            assert_identical(method.labels, before)
    for number, centroids in enumerate(method.centroids):
        assert_identical(method.labels[:, number], (stored[:, number % 2] @ centroids.T).argmax(1))


@given(seeds, st.integers(1, 20), st.sampled_from([0.04, 0.5]))
def test_sinkhorns_offsets_give_its_codes_for_the_rows_that_count(seed, count, epsilon):
    rows, prototypes = directions(seed, count + 3, 7)
    offsets = sinkhorn_offsets(rows, (torch.arange(count + 3) < count).double(), prototypes, epsilon, 3, None)
    scores = rows[:count] @ prototypes.T
    torch.testing.assert_close((scores / epsilon + offsets).softmax(1), sinkhorn(scores, epsilon, 3))


def test_sinkhorns_offsets_and_koleo_are_finite_on_identical_rows():
    rows, prototypes = (direction.float() for direction in directions(0, 1, 7))
    assert sinkhorn_offsets(rows.expand(6, -1), torch.ones(6), prototypes, 0.005, 3, None).isfinite().all()
    same = torch.ones(4, 5, requires_grad=True)
    loss = koleo(same)
    loss.backward()
    assert loss.isfinite() and same.grad.isfinite().all()


def test_dinov2s_patch_loss_is_the_same_in_pieces(images, monkeypatch):
    expected = compute_gradients_and_state("dinov2", images, method__balancing="sinkhorn")
    monkeypatch.setattr(large_sums, "VALUES_PER_CHUNK", 12 * 25)
    torch.testing.assert_close(compute_gradients_and_state("dinov2", images, method__balancing="sinkhorn"), expected)


def test_dinov2s_patch_centre_follows_the_masked_patches(images):
    trainer, loader = assemble_training("dinov2", images, build_tiny_settings("dinov2", precision="fp64"))
    samples = load_first_samples(trainer, loader)
    outputs = trainer.method.encode(samples.build_views(slice(None)))
    logits = outputs["teacher_patches"][outputs["filled"].bool()] @ trainer.method.teacher["head"].unit_prototypes().T
    trainer.train_step(samples)
    torch.testing.assert_close(trainer.method.patch_centre, 0.1 * logits.mean(0))


@given(seeds, st.integers(1, 16))
def test_a_block_order_holds_each_patch_once(seed, grid):
    order = sample_block_order(Keys.at(seed, 0, range(4)), grid, 0.5)
    assert_identical(order.sort(1).values, torch.arange(grid * grid).expand(4, -1))


def test_masks_are_a_few_blocks_that_reach_every_patch():
    masks = torch.zeros(200, 196).scatter(1, sample_block_order(Keys.at(0, 0, range(200)), 14, 0.5)[:, :60], 1)
    assert np.mean([label(mask.view(14, 14))[1] for mask in masks]) < 3  # 60 scattered patches make about 28 islands
    assert masks.sum(0).min() > 0


@pytest.mark.parametrize(("count", "minimum"), [(9, 7), (100, 5), (1000, 4)])
def test_jigsaws_orders_lie_far_apart(count, minimum):
    orders = build_distant_permutations(9, count)
    assert_identical(orders.sort(1).values, torch.arange(9).expand(count, -1))
    first, second = torch.tensor(list(combinations(range(count), 2))).T
    assert (orders[first] != orders[second]).sum(1).min() >= minimum


def test_a_small_jigsaw_has_every_order_once():
    assert sorted(map(tuple, build_distant_permutations(4, 1000).tolist())) == list(permutations(range(4)))


def test_ijepas_targets_are_compact_blocks_that_reach_every_patch():
    nearest = compute_block_distances(Keys.at(0, 0, range(300)), 14, 0.175, (0.75, 1.5)).argsort(1)[:, :34]
    masks = torch.zeros(300, 196).scatter(1, nearest, 1).view(-1, 14, 14)
    bounding_areas = masks.amax(1).sum(1) * masks.amax(2).sum(1)
    assert bounding_areas.max() <= 42 and masks.amax(0).all()
