import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cltoolkit.sampling.quotas import MAX_TOTAL_WEIGHT, Quotas, floor_sum, whole_weights

WEIGHTS = st.lists(st.integers(0, 40), min_size=1, max_size=8).filter(any)


@given(st.integers(0, 200), st.integers(1, 10**12), st.integers(0, 10**12), st.integers(0, 10**12))
def test_floor_sum_is_the_plain_sum(count, divisor, slope, offset):
    expected = sum((slope * i + offset) // divisor for i in range(count))
    assert floor_sum(count, divisor, slope, offset) == expected


@given(WEIGHTS, st.integers(1, 300))
def test_each_step_is_within_one_of_the_share_and_a_period_is_exact(weights, batch_size):
    counts = Quotas(weights, batch_size).counts(7, 7 + sum(weights))
    assert (counts.sum(1) == batch_size).all()
    assert (abs(counts - batch_size * np.array(weights) / sum(weights)) < 1).all()
    assert counts.sum(0).tolist() == [batch_size * weight for weight in weights]


@given(WEIGHTS, st.integers(1, 300), st.integers(0, 500))
def test_positions_are_the_counts_added_up(weights, batch_size, step):
    quotas = Quotas(weights, batch_size)
    assert np.array_equal(quotas.positions(step), quotas.counts(0, step).sum(0))


@given(WEIGHTS, st.integers(1, 64), st.integers(1, 100))
def test_steps_for_is_the_first_step_that_reaches_the_rows(weights, batch_size, rows):
    quotas, group = Quotas(weights, batch_size), int(np.argmax(weights))
    totals = quotas.counts(0, 1500)[:, group].cumsum()
    assert quotas.steps_for(group, rows) == 1 + np.argmax(totals >= rows)


@pytest.mark.parametrize(
    ("ratios", "weights"),
    [
        ([0.99, 0.01], [99, 1]),
        ([1 / 3, 2 / 3], [1, 2]),
        ([0.1, 0.2, 0.7, 0], [1, 2, 7, 0]),
        ([48, 16], [3, 1]),
        (list(np.array([6, 9])), [2, 3]),
        ([1e300, 2e300], [1, 2]),
    ],
)
def test_ratios_become_the_fractions_that_were_meant(ratios, weights):
    assert whole_weights(ratios) == weights


@given(st.lists(st.floats(1e-30, 1e30), min_size=2, max_size=20), st.integers(0, 10**12))
def test_awkward_ratios_neither_overflow_nor_drop_a_group(ratios, step):
    weights = whole_weights(ratios)
    assert min(weights) > 0
    assert sum(weights) <= MAX_TOTAL_WEIGHT + len(weights)
    quotas = Quotas(weights, 65_536)
    counts = quotas.counts(step, step + 50)
    assert (abs(counts - 65_536 * np.array(ratios) / sum(ratios)) < 1.001).all()
    assert np.array_equal(quotas.positions(step + 50) - quotas.positions(step), counts.sum(0))
