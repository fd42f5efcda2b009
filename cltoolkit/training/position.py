"""A run's place in its stream, and walking there in step with the other ranks."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from cltoolkit import distributed
from cltoolkit.base import heartbeat
from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.base.stopping import StopRequested
from cltoolkit.benchmarks.stream import Experience, Stream
from cltoolkit.data.dataset import Dataset
from cltoolkit.recording import preemption

MAX_PHASES = 1000


@dataclass
class Position:
    """How far the run is. With the seed, it decides every batch to come."""

    experience: int = -1
    stage: str = "done"  # of that experience: "train", "evaluate" or "done"
    phase: int = 0
    epoch: int = 0
    phase_step: int = 0
    is_ending: bool = False  # a hook has ended the phase early
    step: int = 0
    contents: int = 0  # a key of all data up to here
    legacy_data: int | None = None  # in its place, until a run of 0.1 has been checked by it
    legacy_nested: int | None = None  # 0.1's second key. Format 1 and results.json have none
    plan: int | None = None  # a key of the phase that is under way

    def begin_experience(self, stop: "Stop") -> None:
        self.experience = stop.experience.index
        self.stage = "train"
        self.phase = 0
        self._take_contents(stop)

    def has_data_of(self, stop: "Stop") -> bool:
        if self.legacy_data is None:
            return stop.contents == self.contents
        data, nested = stop.legacy_keys
        return data == self.legacy_data and self.legacy_nested in (None, nested)

    def take_keys_of(self, stop: "Stop") -> None:
        """From here on, a run of 0.1 knows its data as a new run does."""
        if self.legacy_data is not None and stop.experience.validation is not None:
            self.plan = None
        self._take_contents(stop)

    def _take_contents(self, stop: "Stop") -> None:
        self.contents = stop.contents
        self.legacy_data = self.legacy_nested = None

    def begin_phase(self, plan: int) -> None:
        if self.plan not in (None, plan):
            raise InputError(
                f"Phase {self.phase} of experience {self.experience} does not have the groups, "
                "epochs or validation data that it had when the run stopped. Restore them, and let "
                "groups and training_phase depend only on the context and on saved attributes."
            )
        self.plan = plan

    def next_step(self) -> None:
        self.step += 1
        self.phase_step += 1

    def next_epoch(self) -> None:
        self.epoch += 1

    def end_phase_early(self) -> None:
        self.is_ending = True

    def next_phase(self) -> None:
        self.phase += 1
        self.epoch = 0
        self.phase_step = 0
        self.is_ending = False
        self.plan = None
        if self.phase > MAX_PHASES:
            raise InputError(
                f"An experience has had {MAX_PHASES} phases, which is the limit. Let "
                "training_phase return None after the last one."
            )

    def end_training(self) -> None:
        self.stage = "evaluate"

    def end_experience(self) -> None:
        self.stage = "done"

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Stop(NamedTuple):
    """An experience on the way through a stream."""

    experience: Experience
    contents: int  # a key of all data up to it
    legacy_keys: tuple[int, int]  # those that 0.1 had for that, if they were asked for
    new_test: Dataset | None  # its test set, if no earlier experience had that one


def walk(
    stream: Stream,
    prepare: Callable[[Experience], None] = lambda experience: None,
    can_stop: bool = False,
    legacy_until: int = -1,
) -> Iterator[Stop]:
    """Yield each experience of the stream, once `prepare` has seen it and all ranks agree on it.

    Raises StopRequested on all ranks if a signal has cut that short, where it `can_stop`.
    """
    contents = legacy_data = nested = 0
    tests: set[Dataset] = set()
    experiences = iter(stream)

    def arrive_at(experience: Experience | None) -> Stop | None:
        nonlocal contents, legacy_data, nested
        if experience is None:
            return None
        prepare(experience)
        new_test = None if experience.test in tests else experience.test
        parts = [experience.train] if new_test is None else [experience.train, new_test]
        tests.update(parts[1:])
        contents = key_of(contents, *(part.fingerprint() for part in parts))
        if experience.index <= legacy_until:
            legacy_data = key_of(legacy_data, *(part.legacy_fingerprint() for part in parts))
            nested = key_of(nested, *(part.legacy_nested_fingerprint() for part in parts))
        return Stop(experience, contents, (legacy_data, nested), new_test)

    def next_stop() -> tuple[Stop | None, int]:
        if not can_stop:
            return arrive_at(next(experiences, None)), 0
        if distributed.has_peers():  # no rank may leave a collective in the user's stream
            return preemption.stoppable(partial(arrive_at, next(experiences, None)))
        return preemption.stoppable(lambda: arrive_at(next(experiences, None)))

    for index in count():
        stop, signal = next_stop()
        key = 0 if stop is None else stop.contents
        highest, lowest, signal = distributed.start_maximum([key, -key, signal])()
        if signal:
            preemption.forget_shared_signal()
            raise StopRequested(signal)
        if highest != -lowest:
            raise InputError(
                f"The ranks disagree about experience {index}: their data differs, or the "
                "stream ends on only some. Seed the stream the same on all ranks."
            )
        if stop is None:
            return
        heartbeat.beat()
        yield stop
