"""Run the replay buffers that a strategy or a callback holds, under any name."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cltoolkit.base.keys import key_of
from cltoolkit.benchmarks.stream import Experience
from cltoolkit.checkpointing.attributes import held_by
from cltoolkit.memory import Buffer
from cltoolkit.memory.samples import Copier
from cltoolkit.strategies.base import Callback, Strategy


class Buffers:
    def __init__(
        self,
        strategy: Strategy,
        callbacks: Sequence[Callback],
        seed: int,
        copy: Copier,
        keeps_past: bool,
    ) -> None:
        """`copy` takes samples out of their sources, as a stream that keeps no past needs."""
        held = [value for owner in (strategy, *callbacks) for _, value in held_by(owner)]
        found = [value for value in (strategy.buffer, *held) if isinstance(value, Buffer)]
        self.all: list[Buffer] = list(dict.fromkeys(found))
        for number, buffer in enumerate(self.all):
            buffer.attach(
                key_of("buffer", seed, number) if number else key_of("buffer", seed),
                copy,
                keeps_past,
            )

    def begin(self, experience: Experience) -> None:
        for buffer in self.all:
            buffer.begin(experience)

    @contextmanager
    def ending(self) -> Iterator[None]:
        """In the block, the buffers have been offered the experience, and can still take more."""
        for buffer in self.all:
            if buffer.update == "experience":
                buffer.offer()
        yield
        for buffer in self.all:
            buffer.end()

    def fit(self, experience: Experience) -> bool:
        """After a resume, return whether an experience still has the samples that it gave."""
        return all(buffer.fits(experience) for buffer in self.all)

    def recover(self, experience: Experience) -> None:
        """After a resume, take back the samples that a finished experience gave."""
        for buffer in self.all:
            buffer.recover(experience)

    def assemble(self) -> None:
        for buffer in self.all:
            buffer.assemble()
