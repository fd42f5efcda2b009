"""The sampler alone, in loaders that are not ours."""

from collections import namedtuple
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import cltoolkit as cl
from tests.shares import are_shares_of_each

GROUPS = [TensorDataset(torch.arange(60)), TensorDataset(torch.arange(60, 71))]


def loader_of(kind, workers, world=1, rank=0, **options):
    sampler = cl.DistributedGroupSampler(GROUPS, 9, [2, 1], num_replicas=world, rank=rank)
    return kind(ConcatDataset(GROUPS), batch_sampler=sampler, num_workers=workers, **options)


def values(batches):
    return [x.tolist() for (x,) in batches]


def epochs(count):
    sampler = cl.DistributedGroupSampler(GROUPS, 9, [2, 1])
    return [list(sampler) for _ in range(count)]


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_stock_loader_gives_the_samplers_epochs_in_turn(kind, workers, persistent):
    loader = loader_of(kind, workers, persistent_workers=persistent)
    assert len(loader) == 10
    assert [values(loader) for _ in range(3)] == epochs(3)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stop", [7, 10, None], ids=["mid-epoch", "last-step", "between-epochs"])
def test_a_stateful_loader_resumes_what_was_consumed_on_another_world_size(workers, stop):
    loader = loader_of(StatefulDataLoader, workers, world=2)
    loader.batch_sampler.set_epoch(1)
    values(islice(loader, stop))
    resumed = loader_of(StatefulDataLoader, workers, world=3, rank=2)
    resumed.load_state_dict(loader.state_dict())
    _, second, third, fourth = epochs(4)
    for expected in [third, fourth] if stop is None else [second[stop:], third]:
        assert are_shares_of_each(values(resumed), expected, 3)


def test_an_empty_rank_gets_tensors_with_no_rows():
    images = cl.data.from_arrays(np.zeros((2, 5, 6), np.uint8), [0, 1])
    sampler = cl.DistributedGroupSampler([images], 8, num_replicas=4, rank=3)
    ((x, y),) = DataLoader(images, batch_sampler=sampler, collate_fn=cl.EmptySafeCollate(images))
    assert (x.shape, x.dtype, y.shape) == ((0, 1, 5, 6), torch.uint8, (0,))


def test_empty_batches_keep_the_structure_of_full_ones():
    Pair = namedtuple("Pair", "x name")
    dataset = [{"pair": Pair(torch.ones(3), "a"), "y": 1}]
    collate = cl.EmptySafeCollate(dataset)
    assert collate(dataset * 2)["pair"].x.shape == (2, 3)
    empty = collate([])
    assert (empty["pair"].x.shape, len(empty["pair"].name), len(empty["y"])) == ((0, 3), 0, 0)
    assert cl.EmptySafeCollate([np.ones(3)], np.stack)([]).shape == (0, 3)
