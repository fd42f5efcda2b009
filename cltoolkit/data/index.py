"""Indexes: for each sample of a dataset, its source, its row there, its label and its task."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

COLUMNS = ("source_of", "rows", "labels", "tasks")


@dataclass(frozen=True, eq=False)
class ArrayIndex:
    """An array [N] for each column. It takes 28 bytes a sample."""

    source_of: np.ndarray  # a place in the dataset's sources
    rows: np.ndarray
    labels: np.ndarray  # or UNREAD
    tasks: np.ndarray  # or UNREAD

    @classmethod
    def zeros(cls, size: int) -> "ArrayIndex":
        return cls(np.zeros(size, np.int32), *(np.zeros(size, np.int64) for _ in range(3)))

    def __len__(self) -> int:
        return len(self.rows)

    def column(self, name: str) -> np.ndarray:
        return getattr(self, name)

    def take(self, indices: Any) -> "ArrayIndex":
        return ArrayIndex(
            self.source_of[indices], self.rows[indices], self.labels[indices], self.tasks[indices]
        )

    def put(self, indices: Any, values: "ArrayIndex") -> None:
        """Overwrite some samples. Only for an index that no other dataset shares."""
        for name in COLUMNS:
            self.column(name)[indices] = values.column(name)

    def with_columns(self, **columns: Any) -> "ArrayIndex":
        """Return it with other labels or tasks: an array, or one value for all."""
        filled = {name: np.full(len(self), values, np.int64) for name, values in columns.items()}
        return replace(self, **filled)

    def sources_used(self, count: int) -> np.ndarray:
        return np.bincount(self.source_of, minlength=count) > 0

    def with_sources_at(self, places: np.ndarray) -> "ArrayIndex":
        return ArrayIndex(places[self.source_of], self.rows, self.labels, self.tasks)


@dataclass(frozen=True, eq=False)
class RangeIndex:
    """Runs of consecutive rows. A corpus is one run, and takes the same memory at any length."""

    firsts: ArrayIndex  # the first sample of each run
    lengths: np.ndarray

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self.lengths)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def column(self, name: str) -> np.ndarray:
        if name == "rows":
            return np.arange(len(self)) + self._repeated(self.firsts.rows - self._starts[:-1])
        return self._repeated(self.firsts.column(name))

    def _repeated(self, values: np.ndarray) -> np.ndarray:
        if len(values) and values.min() == values.max():
            return np.broadcast_to(values[0], len(self))
        return np.repeat(values, self.lengths)

    def take(self, indices: Any) -> "ArrayIndex | RangeIndex":
        if isinstance(indices, slice) and (span := range(len(self))[indices]).step == 1:
            edges = self._starts.clip(span.start, max(span.start, span.stop))
            lengths = np.diff(edges)
            return RangeIndex(self._at(edges[:-1][lengths > 0]), lengths[lengths > 0])
        return self._at(_positions(indices, len(self)))

    def _at(self, positions: np.ndarray) -> ArrayIndex:
        run = np.searchsorted(self._starts, positions, "right") - 1
        chosen = self.firsts.take(run)
        chosen.rows[:] += positions - self._starts[run]
        return chosen

    def with_columns(self, **columns: Any) -> "ArrayIndex | RangeIndex":
        if any(map(np.ndim, columns.values())):
            return expanded(self).with_columns(**columns)
        return RangeIndex(self.firsts.with_columns(**columns), self.lengths)

    def sources_used(self, count: int) -> np.ndarray:
        return self.firsts.sources_used(count)

    def with_sources_at(self, places: np.ndarray) -> "RangeIndex":
        return RangeIndex(self.firsts.with_sources_at(places), self.lengths)


@dataclass(frozen=True, eq=False)
class ChainIndex:
    """Indexes end to end, with nothing copied, so a step's cost does not grow with a buffer.

    Each part uses all of its sources.
    """

    parts: Sequence["Index"]
    places: Sequence[np.ndarray]  # for each part, where its sources are among the dataset's

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum([0, *map(len, self.parts)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def column(self, name: str) -> np.ndarray:
        return expanded(self).column(name)

    def take(self, indices: Any) -> ArrayIndex:
        positions = _positions(indices, len(self))
        taken = ArrayIndex.zeros(len(positions))
        for number, where in grouped(np.searchsorted(self._starts, positions, "right") - 1):
            own = expanded(self.parts[number].take(positions[where] - self._starts[number]))
            taken.put(where, own.with_sources_at(self.places[number]))
        return taken

    def with_columns(self, **columns: Any) -> ArrayIndex:
        return expanded(self).with_columns(**columns)

    def sources_used(self, count: int) -> np.ndarray:
        return np.ones(count, bool)

    def with_sources_at(self, places: np.ndarray) -> "ChainIndex":
        return ChainIndex(self.parts, [places[own] for own in self.places])


Index = ArrayIndex | RangeIndex | ChainIndex


def expanded(index: Index) -> ArrayIndex:
    return index if isinstance(index, ArrayIndex) else expanded(index.take(np.arange(len(index))))


def concatenated(parts: Sequence[Index]) -> ArrayIndex | RangeIndex:
    """Copy `parts` into one index. Ranges stay ranges."""
    if not any(isinstance(part, RangeIndex) for part in parts):
        return _concatenated_arrays([expanded(part) for part in parts])
    ranges = [
        part
        if isinstance(part, RangeIndex)
        else RangeIndex(expanded(part), np.ones(len(part), int))
        for part in parts
    ]
    firsts = _concatenated_arrays([part.firsts for part in ranges])
    return RangeIndex(firsts, np.concatenate([part.lengths for part in ranges]))


def _concatenated_arrays(parts: list[ArrayIndex]) -> ArrayIndex:
    return ArrayIndex(*(np.concatenate([part.column(name) for part in parts]) for name in COLUMNS))


def _positions(indices: Any, size: int) -> np.ndarray:
    if isinstance(indices, slice):
        return np.arange(*indices.indices(size))
    indices = np.asarray(indices)
    return np.flatnonzero(indices) if indices.dtype == bool else indices % max(size, 1)


def grouped(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each distinct value, in order, with the positions that hold it."""
    if not len(values):
        return
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    starts = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(values)]
    for start, stop in pairwise(starts):
        yield int(ordered[start]), order[start:stop]


def spread(size: int, count: int) -> np.ndarray:
    """Return up to `count` of `size` rows, evenly spaced from the first to the last."""
    return np.unique(np.linspace(0, size - 1, min(size, count)).round().astype(np.int64))
