"""`Dataset` of consecutive rows, whose memory does not grow with their number."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cltoolkit.base.keys import key_of
from cltoolkit.data.dataset import Dataset, join
from cltoolkit.data.source import Source


class Stretches(Dataset):
    """It holds the first row and the length of each stretch. A corpus is one stretch.

    The index arrays of `Dataset` take 28 bytes a row. Here they are made only when asked for.
    """

    firsts: Dataset
    lengths: np.ndarray
    _starts: np.ndarray  # of each stretch in this view, and then its end

    def __init__(self, firsts: Dataset, lengths: np.ndarray) -> None:
        vars(self).update(
            firsts=firsts,
            lengths=lengths,
            _starts=np.concatenate([[0], np.cumsum(lengths)]),
            sources=firsts.sources,
            names=firsts.names,
            has_own_targets=firsts.has_own_targets,
        )

    @classmethod
    def over(cls, source: Source) -> "Stretches":
        """All rows of a source whose samples bring their targets."""
        first = Dataset(
            sources=(source,),
            source_of=np.zeros(1, np.int32),
            rows=np.zeros(1, np.int64),
            known_targets=np.zeros(1, np.int64),
            known_tasks=np.zeros(1, np.int64),
            has_own_targets=True,
        )
        return cls(first, np.array([len(source)]))

    @staticmethod
    def joined(parts: Sequence[Dataset]) -> "Stretches":
        each = [
            part if isinstance(part, Stretches) else Stretches(part, np.ones(len(part), np.int64))
            for part in parts
        ]
        lengths = np.concatenate([part.lengths for part in each])
        return Stretches(join([part.firsts for part in each]), lengths)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.take([range(len(self))[index]])[0]

    @property
    def source_of(self) -> np.ndarray:  # type: ignore[override]
        return self._repeated(self.firsts.source_of)

    @property
    def known_targets(self) -> np.ndarray:  # type: ignore[override]
        return self._repeated(self.firsts.targets)

    @property
    def known_tasks(self) -> np.ndarray:  # type: ignore[override]
        return self._repeated(self.firsts.tasks)

    @property
    def rows(self) -> np.ndarray:  # type: ignore[override]
        return np.arange(len(self)) + self._repeated(self.firsts.rows - self._starts[:-1])

    def _repeated(self, values: np.ndarray) -> np.ndarray:
        if len(values) and values.min() == values.max():
            return np.broadcast_to(values[0], len(self))
        return np.repeat(values, self.lengths)

    def take(self, indices: Any) -> Dataset:
        if isinstance(indices, slice):
            span = range(len(self))[indices]
            if span.step == 1:
                return self._between(span.start, span.stop)
            indices = np.arange(span.start, span.stop, span.step)
        indices = np.asarray(indices)
        places = np.flatnonzero(indices) if indices.dtype == bool else indices % max(len(self), 1)
        stretch = np.searchsorted(self._starts, places, "right") - 1
        chosen = self.firsts.take(stretch)
        chosen.rows[:] += places - self._starts[stretch]
        return chosen

    def _between(self, start: int, stop: int) -> "Stretches":
        edges = self._starts.clip(start, max(start, stop))
        lengths = np.diff(edges)
        return Stretches(self.take(edges[:-1][lengths > 0]), lengths[lengths > 0])

    def relabel(self, targets: Any = None, task: Any = None) -> Dataset:
        if np.ndim(targets) or np.ndim(task):
            return self.take(np.arange(len(self))).relabel(targets, task)
        return Stretches(self.firsts.relabel(targets, task), self.lengths)

    def compact(self) -> "Stretches":
        return Stretches(self.firsts.compact(), self.lengths)

    def fingerprint(self) -> int:
        return key_of(self.firsts.fingerprint(), self.lengths)
