import json
import tracemalloc
from itertools import islice

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import cltoolkit as cl
from cltoolkit.launchers.processes import on_ranks
from tests.shares import are_shares_of_each, are_the_shares

Sampler = cl.DistributedGroupSampler


def counts(batches, sizes):
    """Rows of each group in each batch, [steps, groups]."""
    ends = np.cumsum(sizes)
    groups = (ends.searchsorted(batch, "right") for batch in batches)
    return np.array([np.bincount(group, minlength=len(sizes)) for group in groups])


def flat(batches):
    return [index for batch in batches for index in batch]


@st.composite
def layouts(draw):
    groups = draw(st.integers(1, 6))
    return {
        "group_sizes": draw(st.lists(st.integers(1, 150), min_size=groups, max_size=groups)),
        "ratios": draw(st.lists(st.integers(1, 9), min_size=groups, max_size=groups)),
        "batch_size": draw(st.integers(1, 70)),
        "seed": draw(st.integers(0, 1000)),
    }


@settings(max_examples=30)
@given(layouts(), st.integers(1, 1024), st.integers(1, 40))
@example({"group_sizes": [300, 7, 90], "ratios": [3, 1, 2], "batch_size": 64}, 1024, 40)
@example({"group_sizes": [5, 7], "ratios": [1, 1], "batch_size": 3}, 1, 1)
def test_global_batches_are_the_same_on_any_world_size(layout, world, scale):
    sizes = [size * scale for size in layout["group_sizes"]]
    layout = layout | {"group_sizes": sizes, "batch_size": layout["batch_size"] * scale}
    whole = list(islice(Sampler(**layout), 30))
    for rank in {0, world // 3, world // 2, world - 1}:
        sampler = Sampler(**layout, num_replicas=world, rank=rank)
        assert len(sampler) == len(Sampler(**layout))
        own = list(islice(sampler, 30))
        assert are_shares_of_each(own, whole, world)
        assert (abs(counts(own, sizes) - counts(whole, sizes) / world) < 1).all()


def test_1024_ranks_together_hold_each_global_batch():
    whole = list(Sampler([5000, 300], 3000, [2, 1]))
    ranks = [Sampler([5000, 300], 3000, [2, 1], num_replicas=1024, rank=n) for n in range(1024)]
    for batch, *parts in zip(whole, *ranks, strict=True):
        assert are_the_shares(parts, batch)


@settings(max_examples=150)
@given(layouts(), st.integers(0, 5), st.integers(0, 3))
def test_an_epoch_is_one_pass_over_its_group_in_batches_of_at_least_half_size(layout, lead, epoch):
    sizes, size, ratios = layout["group_sizes"], layout["batch_size"], np.array(layout["ratios"])
    lead %= len(sizes)
    sampler = Sampler(**layout, epoch_group=lead)
    sampler.set_epoch(epoch)
    steps, batches = len(sampler), list(sampler)
    assert len(batches) == steps
    own = range(sum(sizes[:lead]), sum(sizes[: lead + 1]))
    assert sorted(index for index in flat(batches) if index in own) == list(own)
    assert all(len(batch) == size for batch in batches[:-2])
    assert steps == 1 or all(size / 2 <= len(batch) <= size for batch in batches)
    assert (abs(counts(batches, sizes)[:-2] - size * ratios / ratios.sum()) < 1).all()


@given(layouts())
def test_other_groups_finish_each_pass_before_they_repeat(layout):
    sizes = layout["group_sizes"]
    indices = np.array(flat(Sampler(**layout)))
    for start, size in zip(np.cumsum([0, *sizes]), sizes, strict=False):
        own = indices[(start <= indices) & (indices < start + size)]
        for lap in np.split(own, range(size, len(own), size)):
            assert len(set(lap)) == len(lap)


def test_each_pass_over_a_small_group_is_in_a_fresh_order():
    laps = [tuple(batch[12:]) for batch in Sampler([120, 12], 24)]
    assert len(set(laps)) == 10


@given(layouts())
def test_drop_last_keeps_only_the_full_batches(layout):
    assume(layout["group_sizes"][0] >= layout["batch_size"])
    kept, every = list(Sampler(**layout, drop_last=True)), list(Sampler(**layout))
    assert {len(batch) for batch in kept} == {layout["batch_size"]}
    assert len(every) - len(kept) in (0, 1)
    assert kept[:-1] == every[: len(kept) - 1]


@pytest.mark.parametrize("past_tasks", [1, 5, 50])
def test_half_of_each_batch_is_replayed_however_many_tasks_are_past(past_tasks):
    sizes = [1000, 20 * past_tasks]
    batches = list(Sampler(sizes, 32, [1, 1]))
    assert (counts(batches, sizes)[:-2] == 16).all()
    tasks = {(index - 1000) // 20 for index in flat(batches) if index >= 1000}
    assert tasks == set(range(past_tasks))


def test_a_share_of_less_than_a_row_is_kept_over_time():
    batches = islice(Sampler([10**6, 500], 64, [0.99, 0.01]), 1000)
    totals = counts(batches, [10**6, 500])[:, 1].cumsum()
    assert totals[-1] == 640
    assert abs(totals - 0.64 * np.arange(1, 1001)).max() < 3


def test_ten_equal_groups_get_six_or_seven_of_64():
    found = counts(islice(Sampler([999] * 10, 64), 30), [999] * 10)
    assert set(found.ravel()) == {6, 7}
    assert all((found[start : start + 10].sum(0) == 64).all() for start in range(20))


def test_each_rank_keeps_the_ratio_and_no_two_overlap():
    ranks = [list(Sampler([900, 100], 16, [3, 1], num_replicas=4, rank=r)) for r in range(4)]
    assert all((counts(batches, [900, 100]) == [3, 1]).all() for batches in ranks)
    assert all(len(set(flat(step))) == 16 for step in zip(*ranks, strict=True))
    assert sorted(index for index in flat(flat(ranks)) if index < 900) == list(range(900))


@pytest.mark.parametrize("size", [1, 3, 17])
def test_tiny_groups_give_four_ranks_equal_steps_and_no_padding(size):
    ranks = [list(Sampler([size], 8, num_replicas=4, rank=rank)) for rank in range(4)]
    assert {len(batches) for batches in ranks} == {-(-size // 8)}
    assert sorted(flat(flat(ranks))) == list(range(size))


def test_ratios_that_sum_to_the_batch_are_fixed_sizes():
    assert (counts(Sampler([100, 9, 4], 17, [10, 5, 2]), [100, 9, 4]) == [10, 5, 2]).all()


def test_more_groups_than_slots_take_even_turns():
    found = counts(islice(Sampler([3] * 100, 8, epoch_group=None), 100), [3] * 100)
    assert found.max() == 1
    assert (found.sum(0) == 8).all()
    assert found[:30].sum(0).min() >= 1


def test_short_epochs_give_rare_groups_their_turn():
    sizes = [8] + [5] * 40
    sampler = Sampler(sizes, 8, [40] + [1] * 40)
    assert (counts([batch for _ in range(40) for batch in sampler], sizes).sum(0)[1:] == 8).all()


@settings(max_examples=100)
@given(layouts(), st.integers(0, 2))
@example({"group_sizes": [10, 10, 10], "batch_size": 4}, 0)
def test_the_longest_epoch_shows_every_sample_of_every_group(layout, epoch):
    sampler = Sampler(**layout, epoch_group="longest")
    sampler.set_epoch(epoch)
    batches = list(sampler)
    assert max(map(len, batches)) <= layout["batch_size"]
    assert set(flat(batches)) == set(range(sum(layout["group_sizes"])))


@given(layouts())
def test_groups_that_run_out_show_each_sample_exactly_once(layout):
    layout["batch_size"] += sum(layout["ratios"])
    batches = list(Sampler(**layout, epoch_group="longest", oversample=False))
    assert all(batches)
    assert sorted(flat(batches)) == list(range(sum(layout["group_sizes"])))


def test_batches_shrink_when_a_group_runs_out():
    batches = Sampler([8, 3], 4, oversample=False, shuffle=False)
    assert list(batches) == [[0, 1, 8, 9], [2, 3, 10], [4, 5], [6, 7]]


def test_a_never_ending_sampler_has_full_batches_and_no_length():
    sampler = Sampler([3, 5], 7, epoch_group=None)
    assert {len(batch) for batch in islice(sampler, 3000)} == {7}
    with pytest.raises(TypeError, match="never ends"):
        len(sampler)


def test_a_group_with_a_ratio_of_zero_is_left_out_and_may_be_empty():
    batches = Sampler([range(2), [], "abc", 2], 4, [1, 0, 0, 1], shuffle=False)
    assert list(batches) == [[0, 1, 5, 6]]


def test_iterating_twice_gives_two_orders_and_a_rerun_repeats_both():
    sampler, rerun = Sampler([40, 9], 8), Sampler([40, 9], 8)
    first, second = list(sampler), list(sampler)
    assert first != second
    assert [list(rerun), list(rerun)] == [first, second]
    for _ in range(2):
        sampler.set_epoch(1)
        assert list(sampler) == second


def test_the_order_never_changes_between_releases():
    """Saved runs resume by position, so another order would repeat or skip their samples."""
    assert list(Sampler([7, 3], 5, [2, 1], seed=1)) == [[2, 5, 3, 7, 9], [4, 0, 1, 6, 8]]


@given(layouts(), st.integers(0, 200), st.integers(1, 9), st.booleans())
def test_saved_state_resumes_on_any_world_size(layout, stop, world, sets_epoch):
    unbroken, stopped = Sampler(**layout), Sampler(**layout, num_replicas=2, rank=1)
    _, second, third = (list(unbroken) for _ in range(3))
    stopped.set_epoch(1)
    stop = len(list(islice(stopped, min(stop, len(second)))))
    resumed = Sampler(**layout, num_replicas=world, rank=world - 1)
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    if sets_epoch:
        resumed.set_epoch(1)
    assert are_shares_of_each(list(resumed), second[stop:], world)
    assert are_shares_of_each(list(resumed), third, world)


def test_a_late_step_of_a_billion_samples_needs_no_table():
    sampler = Sampler([10**9, 10**9 + 7], 128, [0.7, 0.3])
    next(iter(sampler))
    sampler.load_state_dict(sampler.state_dict() | {"step": len(sampler) - 3})
    tracemalloc.start()
    batches = list(islice(sampler, 9))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [len(batch) > 63 for batch in batches] == [True] * 3
    assert peak < 200_000


def test_the_rank_and_world_come_from_the_process_group():
    whole = list(Sampler([20, 6], 7))
    ranks = on_ranks(3, lambda: list(cl.DistributedGroupSampler([20, 6], 7)))
    assert all(are_the_shares(parts, batch) for batch, *parts in zip(whole, *ranks, strict=True))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"group_sizes": []}, "group_sizes must be a list"),
        ({"group_sizes": 10}, "group_sizes must be a list"),
        ({"group_sizes": "10"}, "group_sizes must be a list"),
        ({"group_sizes": [10, -1]}, "size of group 1 is -1"),
        ({"group_sizes": [10, 2.5]}, "size of group 1 is 2.5"),
        ({"group_sizes": [10, 0]}, "Group 1 is empty"),
        ({"group_sizes": [2**49]}, "limit"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"batch_size": 4.0}, "batch_size is 4.0"),
        ({"ratios": 0.5}, "ratios is 0.5"),
        ({"ratios": {1: 0.9, 2: 0.1}}, "ratios is"),
        ({"ratios": [1]}, "1 ratios for 2 groups"),
        ({"ratios": [1, -1]}, "ratio of group 1"),
        ({"ratios": [1, float("nan")]}, "ratio of group 1"),
        ({"ratios": [1, float("inf")]}, "ratio of group 1"),
        ({"ratios": [1, "1"]}, "ratio of group 1"),
        ({"ratios": [0, 0]}, "All ratios are 0"),
        ({"ratios": [0, 1]}, "Group 0 sets the epoch"),
        ({"epoch_group": 2}, "epoch_group is 2"),
        ({"epoch_group": "shortest"}, "epoch_group is 'shortest'"),
        ({"epoch_group": None, "oversample": False}, "must cycle"),
        ({"ratios": [1, 9], "oversample": False}, "would be empty.*batch_size to 10"),
        ({"batch_size": 64, "drop_last": True}, "leaves nothing"),
        ({"seed": None}, "seed is None"),
        ({"num_replicas": 0}, "num_replicas is 0"),
        ({"num_replicas": 2}, "Pass rank"),
        ({"num_replicas": 2, "rank": 2}, "rank is 2"),
        ({"num_replicas": 2, "rank": -1}, "rank is -1"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(cl.InputError, match=message):
        Sampler(**{"group_sizes": [10, 5], "batch_size": 4} | arguments)


def test_a_rank_that_has_not_joined_its_group_is_told_so(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(cl.InputError, match="init_process_group"):
        Sampler([10], 4)


@pytest.mark.parametrize("other", [{"seed": 1}, {"batch_size": 5}, {"ratios": [2, 1]}, None])
def test_state_from_another_sampler_is_refused(other):
    layout = {"group_sizes": [10, 5], "batch_size": 4}
    state = Sampler(**layout | other).state_dict() if other else {"epoch": 1}
    with pytest.raises(cl.InputError, match="only the number of ranks may change"):
        Sampler(**layout).load_state_dict(state)
