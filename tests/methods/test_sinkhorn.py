import ot
import torch
from hypothesis import given
from hypothesis import strategies as st

from sslkit.methods.sinkhorn import converged_sinkhorn, sinkhorn


def build_random_scores(*shape, seed=0):
    return torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)) * 2 - 1


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 6), st.sampled_from([0.02, 0.05, 0.5]))
def test_matches_pot(samples, prototypes, iterations, epsilon):
    scores = build_random_scores(samples, prototypes, seed=iterations)
    step_schedule = ot.bregman.sinkhorn_log(
        ot.unif(samples), ot.unif(prototypes), -scores.numpy(), epsilon, numItermax=iterations, stopThr=0, warn=False
    )
    torch.testing.assert_close(sinkhorn(scores, epsilon, iterations), torch.from_numpy(step_schedule) * samples)


def test_the_pot_solver_balances_the_prototypes():
    scores = build_random_scores(2, 30, 5)
    codes = converged_sinkhorn(scores, 0.1)
    torch.testing.assert_close(codes.sum(1), torch.full((2, 5), 6.0).double(), atol=1e-3, rtol=0)
    torch.testing.assert_close(codes, sinkhorn(scores, 0.1, 2000), atol=1e-4, rtol=0)


def test_stays_finite_on_extreme_and_identical_scores():
    for scores in (50 * build_random_scores(16, 8).sign().float(), torch.full((16, 8), -50.0)):
        torch.testing.assert_close(sinkhorn(scores, 0.05, 3).sum(1), torch.ones(16))
