import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sslkit.data.sampler import SampleOrder


@given(st.integers(20, 200), st.integers(2, 20), st.integers(0, 99))
def test_each_epoch_is_a_new_shuffle_without_repeats(samples, batch_size, seed):
    order = SampleOrder(samples, batch_size, seed)
    steps = samples // batch_size
    epochs = [np.hstack([order.get_indices(e * steps + s, range(batch_size)) for s in range(steps)]) for e in (1, 0, 1)]
    assert len(set(epochs[0])) == steps * batch_size
    assert not np.array_equal(epochs[0], epochs[1])
    assert np.array_equal(epochs[0], epochs[2])
