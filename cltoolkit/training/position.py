"""A run's place in its stream: walking there in step with the other ranks, and after a resume."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from cltoolkit import distributed
from cltoolkit.base import heartbeat
from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.benchmarks.stream import Experience
from cltoolkit.loading.engine import Engine
from cltoolkit.memory import Buffer
from cltoolkit.training.context import TrainingContext
from cltoolkit.training.evaluation import Evaluator

Keyed = tuple[Experience, int]  # with a key of all data up to it


@dataclass
class Position:
    """How far the run is. With the seed, it decides every batch to come."""

    experience: int = -1
    phase: str = "done"  # of that experience: "train", "evaluate" or "done"
    experience_step: int = 0
    step: int = 0
    data: int = 0  # a key of all data up to here


def walk(context: TrainingContext, evaluator: Evaluator, engine: Engine) -> Iterator[Keyed]:
    """Enter each experience of the stream, once all ranks agree on it."""
    data, stream = 0, iter(context.stream)
    for index in count():
        experience, key = next(stream, None), 0
        if experience is not None:
            parts = [experience.train, *evaluator.meet(experience)]
            key = data = key_of(data, *(part.fingerprint() for part in parts))
        highest, lowest = distributed.start_maximum([key, -key])()
        if highest != -lowest:
            raise InputError(
                f"The ranks disagree about experience {index}: their data differs, or the "
                "stream ends on only some. Seed the stream the same on all ranks."
            )
        if experience is None:
            return
        engine.readers.delete_dropped()
        engine.expect(experience.test or experience.train)
        context.enter(experience)
        heartbeat.beat()
        yield experience, data


def skip_to(
    position: Position, experiences: Iterator[Keyed], buffer: Buffer | None, folder: Path | None
) -> list[Keyed]:
    """Pass over the trained experiences, refilling `buffer`. Returns the last, if unfinished."""
    if position.experience < 0:
        return []
    for experience, data in experiences:
        is_current = experience.index == position.experience
        if is_current and data != position.data:
            break
        if buffer is not None and is_current and position.phase == "train":
            buffer.begin(experience)
        elif buffer is not None:
            buffer.recover(experience)
        if is_current:
            if buffer is not None:
                buffer.assemble()
            return [] if position.phase == "done" else [(experience, data)]
    raise InputError(
        f"The data has changed since {folder} was written: the training or test samples of "
        f"experiences 0 to {position.experience} are not the same. Restore the data, or choose "
        "another output."
    )
