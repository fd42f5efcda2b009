"""Point to the experience, the phase and the batches that are under way."""

from dataclasses import dataclass, field

from cltoolkit.benchmarks.stream import Experience
from cltoolkit.strategies.phase import Phase
from cltoolkit.training.batches.feed import Feed


@dataclass
class Current:
    """The objects behind a `Position`'s numbers. A resume makes them again."""

    experience: Experience = field(init=False)  # from the first one on
    phase: Phase | None = None
    feed: Feed | None = None
