import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from sslkit.randomness import Keys


@given(st.integers(0, 2**40), st.integers(0, 10**7), st.integers(0, 60), st.integers(1, 20))
def test_a_draw_depends_on_the_position_not_on_the_slice(seed, step, start, length):
    whole = Keys.at(seed, step, range(80)).fork("a").split(3).uniform(4)
    part = Keys.at(seed, step, range(start, start + length)).fork("a").split(3).uniform(4)
    assert torch.equal(part, whole[3 * start : 3 * (start + length)])


def test_draws_are_uniform_and_independent():
    keys = Keys.at(0, 0, range(20_000))
    streams = [keys, keys.fork("a"), keys.fork("b"), Keys.at(0, 1, range(20_000)), Keys.at(1, 0, range(20_000))]
    streams += [Keys.at(0, 0, range(1, 20_001)), Keys(keys.split(2).values[::2]), Keys(keys.split(2).values[1::2])]
    draws = torch.cat([stream.uniform(3) for stream in streams], dim=1).T
    assert min(stats.kstest(row, "uniform").pvalue for row in draws) > 1e-4
    assert (draws.corrcoef() - torch.eye(len(draws))).abs().max() < 0.03


def test_normal_draws_are_standard_normal():
    assert stats.kstest(Keys.at(0, 0, range(100)).normal(100).flatten(), "norm").pvalue > 0.01
