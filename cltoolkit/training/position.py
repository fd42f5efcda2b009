"""A run's place in its stream, and walking there in step with the other ranks."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import count
from typing import Any, NamedTuple

from cltoolkit import distributed
from cltoolkit.base import heartbeat
from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.benchmarks.stream import Experience, Stream
from cltoolkit.data.dataset import Dataset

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
    data: int = 0  # a key of all data up to here
    finer_data: int | None = None  # as that, of its finer fingerprints. Format 1 has none.
    plan: int | None = None  # a key of the phase that is under way

    def begin_experience(self, stop: "Stop") -> None:
        self.experience = stop.experience.index
        self.stage = "train"
        self.phase = 0
        self.data = stop.data
        self.finer_data = stop.finer_data

    def has_data_of(self, stop: "Stop") -> bool:
        return stop.data == self.data and self.finer_data in (None, stop.finer_data)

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
    data: int  # a key of all data up to it
    finer_data: int
    new_test: Dataset | None  # its test set, if no earlier experience had that one


def walk(stream: Stream) -> Iterator[Stop]:
    """Each experience of the stream, once all ranks agree on it."""
    data = finer_data = 0
    tests: set[Dataset] = set()
    experiences = iter(stream)
    for index in count():
        experience = next(experiences, None)
        new_test = None
        if experience is not None:
            if experience.test is not None and experience.test not in tests:
                new_test = experience.test
                tests.add(new_test)
            parts = [experience.train] if new_test is None else [experience.train, new_test]
            data = key_of(data, *(part.fingerprint() for part in parts))
            finer_data = key_of(finer_data, *(part.finer_fingerprint() for part in parts))
        key = 0 if experience is None else data ^ finer_data
        highest, lowest = distributed.start_maximum([key, -key])()
        if highest != -lowest:
            raise InputError(
                f"The ranks disagree about experience {index}: their data differs, or the "
                "stream ends on only some. Seed the stream the same on all ranks."
            )
        if experience is None:
            return
        heartbeat.beat()
        yield Stop(experience, data, finer_data, new_test)
