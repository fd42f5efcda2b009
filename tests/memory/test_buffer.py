import numpy as np
import pytest
from scipy import stats

import cltoolkit as cl
from cltoolkit.memory import buffer, samples
from cltoolkit.memory.slots import EXPERIENCE, LABEL, POSITION, Slots
from tests import toys
from tests.loading.samples import epoch, shown


def filled(capacity, balanced, labels, key=0, pieces=1):
    slots = Slots.empty(capacity, balanced)
    slots.key = key
    slots.make_room_for(labels.max())
    for positions in np.array_split(np.arange(len(labels)), pieces):
        slots.offer(0, positions, labels[positions])
    return slots.held


@pytest.mark.parametrize("balanced", [False, True])
def test_every_sample_is_as_likely_to_be_held(balanced):
    labels = np.repeat(np.arange(5), 12)
    held = np.concatenate([filled(10, balanced, labels, key)[:, POSITION] for key in range(3000)])
    assert stats.chisquare(np.bincount(held, minlength=60)).pvalue > 0.01


@pytest.mark.parametrize("balanced", [False, True])
def test_the_contents_do_not_depend_on_how_the_offers_are_cut(balanced):
    labels = np.random.default_rng(0).integers(0, 7, 500)
    assert (filled(20, balanced, labels) == filled(20, balanced, labels, pieces=37)).all()


def test_a_balanced_buffer_evens_out_uneven_classes():
    labels = np.repeat(np.arange(4), [900, 3, 200, 40])
    assert sorted(np.bincount(filled(33, True, labels)[:, LABEL])) == [3, 10, 10, 10]


def test_with_more_classes_than_slots_each_slot_has_its_own_class():
    assert len(set(filled(8, True, np.repeat(np.arange(50), 4))[:, LABEL])) == 8


@pytest.mark.parametrize("update", ["experience", "step"])
def test_replayed_rows_are_the_samples_that_the_buffer_holds(update):
    x, y = toys.arrays()
    label_of = {pixels.tobytes(): label for pixels, label in zip(x, y, strict=True)}
    replayed = []

    def check(step):
        for pixels, label in zip(step.replayed.x, step.replayed.y.tolist(), strict=True):
            assert label_of[(pixels * 255).round().byte().numpy().tobytes()] == label
            replayed.append(label)

    strategy = cl.strategies.Replay(12, buffer_update=update) + toys.Watch(check)
    toys.weights(toys.trainer(strategy), toys.benchmark(transform=None))
    assert set(replayed) == set(range(4 if update == "experience" else 6))
    assert np.bincount(strategy.buffer.images.targets).tolist() == [2] * 6


def test_an_unknown_policy_is_refused():
    with pytest.raises(cl.InputError, match="Did you mean reservoir"):
        cl.strategies.Replay(buffer="resevoir")


def numbered_stream(experiences, keep_past):
    """Each experience is an array of its own, and a sample's pixels are its place in the stream."""

    def stream():
        for numbers in np.arange(3 * experiences).reshape(-1, 3):
            pixels = np.broadcast_to(numbers[:, None, None], (3, 8, 8)).astype(np.uint8)
            yield cl.data.from_arrays(pixels, numbers % 6)

    return cl.benchmarks.from_stream(stream, toys.images(1), keep_past=keep_past)


@pytest.mark.parametrize("keep_past", [True, False])
@pytest.mark.parametrize("update", ["experience", "step"])
def test_a_buffer_of_many_sources_holds_its_slots_samples_through_a_stop(
    tmp_path, monkeypatch, update, keep_past
):
    for module in buffer, samples:
        monkeypatch.setattr(module, "MAX_SOURCES", 4)

    def train(**settings):
        strategy = cl.strategies.Replay(20, buffer="reservoir", buffer_update=update)
        trainer = toys.trainer(strategy, eval={"every": 0}, log_every=1, **settings)
        weights = toys.weights(trainer, numbered_stream(40, keep_past))
        held = strategy.buffer.slots.held
        numbers = 3 * held[:, EXPERIENCE] + held[:, POSITION]
        (batch,) = epoch(strategy.buffer.images, 20, shuffle=False)
        assert (shown(batch), batch.y.tolist()) == (numbers.tolist(), (numbers % 6).tolist())
        assert len(strategy.buffer.images.sources) <= 9 < len(set(held[:, EXPERIENCE]))
        return weights

    with pytest.raises(cl.Interrupted):
        train(output=tmp_path, loggers=[toys.signal_at(25)])
    assert toys.distance(train(output=tmp_path), train()) == 0
