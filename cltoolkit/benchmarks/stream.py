"""Streams. An experience is built when it is first needed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count, islice

import numpy as np

from cltoolkit.base.errors import InputError
from cltoolkit.data.dataset import Dataset


@dataclass(frozen=True, eq=False)
class Experience:
    """One part of a stream: the data that a strategy trains on before it meets the next part.

    Attributes:
        train: Its training samples.
        test: Its test set. Experiences may share one, which is then evaluated once.
        validation: The samples that `Benchmark.with_validation` has held out.
        evaluate: Whether an evaluation follows it. It is false inside an online stream.
        index: Its place in the stream, from 0. The stream sets it.
    """

    train: Dataset
    test: Dataset | None = None
    validation: Dataset | None = None
    evaluate: bool = True
    index: int = 0

    @property
    def classes(self) -> list[int]:
        """The labels of its training samples, each once and in order."""
        return np.unique(self.train.targets).tolist()


class Stream:
    """A benchmark's experiences, in order. Each is built when it is first needed.

    Iterate over it, or index it. It has a `len` once its length is known. In a benchmark with
    `keep_past=False`, it lets go of each experience when the next is asked for.
    """

    def __init__(
        self,
        build: Callable[[], Iterator[Experience]],
        length: int | None,
        keep_past: bool,
        ends: bool = False,
    ) -> None:
        self.length = length
        self.keep_past = keep_past
        self.ends = ends or length is not None  # known not to be endless
        self._build = build
        self._source: Iterator[Experience] | None = None
        self._built = 0
        self._kept: dict[int, Experience] = {}

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("This stream's length is not known until it ends.")
        return self.length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Experience]:
        if self._built and 0 not in self._kept:  # start again, if the source can
            self._source = self._build()
            self._built = 0
            self._kept = {}
        for index in count():
            if not self._reach(index):
                return
            yield self[index]

    def __getitem__(self, index: int) -> Experience:
        place = index + len(self) if index < 0 else index
        if place < 0 or not self._reach(place):
            raise IndexError(f"There is no experience {index}: the stream has {self.length}.")
        if place not in self._kept:
            raise InputError(
                f"Experience {place} has been dropped, because the stream has moved on to "
                f"{self._built - 1} and keep_past is false. Set keep_past to true to go back."
            )
        return self._kept[place]

    def _reach(self, index: int) -> bool:
        while self._built <= index:
            if self._built == self.length:
                return False
            if not self.keep_past:
                self._kept.clear()
            # An exception ends a generator, which must not pass for the end of the stream.
            source = self._source or islice(self._build(), self._built, None)
            self._source = None
            experience = next(source, None)
            if experience is None:
                self.length = self._built
                self.ends = True
                return False
            if not len(experience.train):
                raise InputError(f"Experience {self._built} has no training samples. Leave it out.")
            if experience.test is not None and not len(experience.test):
                raise InputError(
                    f"The test set of experience {self._built} is empty. Give it a sample."
                )
            self._source = source
            self._kept[self._built] = replace(experience, index=self._built)
            self._built += 1
        return True
