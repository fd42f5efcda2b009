import itertools
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import cltoolkit as cl
from cltoolkit.base.keys import key_of
from cltoolkit.sampling.permutation import shuffled

RARE = 1e-4  # a fair shuffle's p-value is below this once in 10,000 seeds


@pytest.mark.parametrize("size", [1, 2, 3, 255, 256, 257, 511, 513, 4096, 65_537])
@given(key=st.integers(0, 2**63 - 1))
def test_a_shuffle_holds_each_index_once(size, key):
    assert np.array_equal(np.sort(shuffled(size, key, size)), np.arange(size))


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_every_order_of_a_tiny_group_is_equally_likely(size):
    sampler = cl.DistributedGroupSampler([size], size, epoch_group=None)
    orders = Counter(map(tuple, itertools.islice(sampler, 100 * math.factorial(size))))
    assert len(orders) == math.factorial(size)
    assert stats.chisquare(list(orders.values())).pvalue > RARE


@pytest.mark.parametrize("size", [17, 256, 300])
def test_neither_place_nor_neighbour_tells_an_index(size):
    orders = np.array([shuffled(size, key_of(n), size) for n in range(3000)])
    places = np.bincount((np.arange(size) * size + orders).ravel(), minlength=size**2)
    assert stats.chisquare(places, ddof=size - 1).pvalue > RARE
    gaps = np.bincount((np.diff(orders) % size).ravel())[1:]
    assert stats.chisquare(gaps).pvalue > RARE


def test_the_start_of_a_huge_shuffle_is_spread_over_all_of_it():
    indices = shuffled(2**48, key_of(0), 20_000)
    assert len(set(indices.tolist())) == len(indices)
    assert stats.kstest(indices / 2**48, "uniform").pvalue > RARE
    assert stats.chisquare(np.bincount(indices % 64)).pvalue > RARE


def test_seeds_and_epochs_never_share_an_order():
    orders = set()
    for seed, epoch in itertools.product(range(-2, 6), range(8)):
        sampler = cl.DistributedGroupSampler([30], 30, seed=seed)
        sampler.set_epoch(epoch)
        orders.add(tuple(next(iter(sampler))))
    assert len(orders) == 64
