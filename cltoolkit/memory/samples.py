"""The sample in each slot of a buffer. A change costs only as much as the slots that it writes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.arrays import ImageArray
from cltoolkit.data.formats.copies import Copies, copies_of
from cltoolkit.data.index import ArrayIndex, expanded
from cltoolkit.data.source import Source

Copier = Callable[[Dataset], Dataset]

# Each pass of a loader looks at every source. Past so many, samples of arrays are copied.
MAX_SOURCES = 64
# Copies that have been replaced are freed once there are this many for each one in use.
MAX_WASTE = 0.25


def are_arrays(dataset: Dataset) -> bool:
    """Whether a copy of these samples gives the same batches, and takes no more memory."""
    return all(isinstance(source, ImageArray) for source in dataset.sources)


class HeldSamples:
    def __init__(self, capacity: int) -> None:
        self._index = ArrayIndex.zeros(capacity)  # its pages are untouched until they are written
        self._count = 0
        self._sources: list[Source | None] = []  # None where no slot uses it any more
        self._uses: list[int] = []
        self._place_of: dict[Source, int] = {}
        self._copies: dict[Copies, np.ndarray] = {}  # oldest first, with the slots they were put in
        self._names: tuple[str, ...] | None = None
        self._has_own_targets = False

    def __len__(self) -> int:
        return self._count

    @property
    def dataset(self) -> Dataset:
        """The samples in slot order. It shares the index, so it holds until the next `put`."""
        some = next(iter(self._place_of), None)
        sources = tuple(some if source is None else source for source in self._sources)
        index = self._index.take(slice(self._count))
        return Dataset(sources, index, self._names, self._has_own_targets)  # type: ignore[arg-type]

    def has_room_for(self, dataset: Dataset) -> bool:
        """Whether it may go on referring to these samples where they are."""
        is_known = all(source in self._place_of for source in dataset.sources)
        return is_known or not are_arrays(dataset) or len(self._place_of) < MAX_SOURCES

    def put(self, slots: np.ndarray, dataset: Dataset) -> None:
        """Write distinct `slots`. Together with those written before, they leave no gap."""
        self._names = dataset.names if not self._count or dataset.names == self._names else None
        self._has_own_targets |= dataset.has_own_targets
        self._write(slots, dataset.compact())
        self._merge_copies()

    def _write(self, slots: np.ndarray, dataset: Dataset) -> None:
        replaced = self._index.source_of[slots[slots < self._count]]
        places = np.array([self._place(source) for source in dataset.sources], np.int32)
        self._index.put(slots, expanded(dataset.index).with_sources_at(places))
        self._count = max(self._count, int(slots.max()) + 1)
        for source, where, _ in dataset.by_source():
            self._uses[self._place_of[source]] += len(slots[where])
            if isinstance(source, Copies):
                self._copies[source] = np.union1d(self._copies.get(source, slots[:0]), slots[where])
        for place, count in zip(*np.unique(replaced, return_counts=True), strict=True):
            self._uses[place] -= count
            if not self._uses[place]:
                self._release(place)

    def _place(self, source: Source) -> int:
        if source not in self._place_of:
            if len(self._place_of) == len(self._sources):
                self._sources.append(None)
                self._uses.append(0)
            self._place_of[source] = place = self._sources.index(None)
            self._sources[place] = source
        return self._place_of[source]

    def _release(self, place: int) -> None:
        source: Any = self._sources[place]
        self._sources[place] = None
        del self._place_of[source]
        self._copies.pop(source, None)

    def _merge_copies(self) -> None:
        """Keep each batch of copies over twice the size of the next, so that there are few."""
        batches = list(self._copies)
        if len(batches) > MAX_SOURCES:  # as after a resume
            self._merge(batches)
            return
        in_use = sum(self._uses[self._place_of[batch]] for batch in batches)
        if sum(map(len, batches)) > (1 + MAX_WASTE) * in_use:
            self._merge(batches)
            return
        count = 1
        while count < len(batches) and len(batches[-count - 1]) <= 2 * sum(
            map(len, batches[-count:])
        ):
            count += 1
        if count > 1:
            self._merge(batches[-count:])

    def _merge(self, batches: list[Copies]) -> None:
        """No pixel is copied."""
        in_use = []
        samples = []
        for batch in batches:
            written = self._copies[batch]
            own = written[self._index.source_of[written] == self._place_of[batch]]
            in_use.append(own)
            samples += [batch[row] for row in self._index.rows[own].tolist()]
        slots = np.concatenate(in_use)
        old = self.dataset.take(slots)
        merged = Dataset.of(copies_of(samples, old.ids), old.known_targets, old.known_tasks)
        self._write(slots, merged)
