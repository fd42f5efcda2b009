"""`Dataset`: a flat, labelled view of rows from any number of sources."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, pairwise
from typing import Any

import numpy as np
import torch

from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.data.images.decoding import pixels_of
from cltoolkit.data.source import UNREAD, Sample, Source

_LABEL, _TASK = range(2)  # the columns of `Source.read_labels`


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """A dataset, as the readers of `cltoolkit.data` return it.

    It holds only indices into its sources, so subsets and concatenations copy no pixels. It is also
    a map-style torch dataset of (x, y), in which an image of our readers is a uint8 tensor
    [channels, height, width].
    """

    sources: tuple[Source, ...]
    source_of: np.ndarray  # [N], a place in `sources`
    rows: np.ndarray  # [N], a row of that source
    known_targets: np.ndarray  # [N], or UNREAD
    known_tasks: np.ndarray  # [N], or UNREAD
    names: tuple[str, ...] | None = None
    has_own_targets: bool = False  # y is what a sample brings; its label only splits and balances

    @classmethod
    def of(
        cls, source: Source, targets: Any, tasks: Any = 0, names: Iterable[str] | None = None
    ) -> "Dataset":
        """All rows of `source`. `targets` and `tasks` are arrays, or one value for every row."""
        size = len(source)
        return cls(
            sources=(source,),
            source_of=np.zeros(size, np.int32),
            rows=np.arange(size),
            known_targets=_column(targets, size),
            known_tasks=_column(tasks, size),
            names=None if names is None else tuple(names),
        )

    @staticmethod
    def joined(parts: Sequence["Dataset"]) -> "Dataset":
        """For `join`. A subclass decides how a view that has one of its own is held."""
        places: dict[Source, int] = {}
        source_of = []
        for part in parts:
            moved = [places.setdefault(source, len(places)) for source in part.sources]
            source_of.append(np.array(moved, np.int32)[part.source_of])
        names = {part.names for part in parts if len(part)}
        return Dataset(
            sources=tuple(places),
            source_of=np.concatenate(source_of),
            rows=np.concatenate([part.rows for part in parts]),
            known_targets=np.concatenate([part.known_targets for part in parts]),
            known_tasks=np.concatenate([part.known_tasks for part in parts]),
            names=names.pop() if len(names) == 1 else None,
            has_own_targets=any(part.has_own_targets for part in parts),
        )

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Images({len(self)} samples from {len(self.sources)} sources)"

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        sample = self.sources[self.source_of[index]].sample(self.rows[index])
        target = int(self.known_targets[index])
        if isinstance(sample, Sample):
            is_own = target == UNREAD or (self.has_own_targets and sample.y is not None)
            return sample.x, sample.y if is_own else target
        return torch.from_numpy(pixels_of(sample).transpose(2, 0, 1).copy()), target

    @property
    def targets(self) -> np.ndarray:
        """Each sample's label. A user's dataset without `.targets` is read once to find them."""
        return self._resolved(self.known_targets, _LABEL)

    @property
    def tasks(self) -> np.ndarray:
        """Each sample's task label; 0 where there are no tasks."""
        return self._resolved(self.known_tasks, _TASK)

    @property
    def classes(self) -> list[str]:
        """The name of each label."""
        if self.names is not None:
            return list(self.names)
        return [str(label) for label in range(self.targets.max(initial=-1) + 1)]

    @property
    def ids(self) -> np.ndarray:
        """Each sample's id, which is the same in every subset and run. `batch.id` has it too."""
        ids = np.empty(len(self), np.int64)
        for source, where in self.by_source():
            ids[where] = source.ids(self.rows[where])
        return ids

    def subset(self, indices: Any) -> "Dataset":
        """Some of the samples.

        Args:
            indices: A list of positions, a slice, or a boolean mask with a value for each sample.
        """
        if not isinstance(indices, slice):
            indices = _checked(np.asarray(indices), len(self))
        return self.take(indices)

    def take(self, indices: Any) -> "Dataset":
        """`subset`, for indices that are known to be good."""
        return Dataset(
            sources=self.sources,
            source_of=self.source_of[indices],
            rows=self.rows[indices],
            known_targets=self.known_targets[indices],
            known_tasks=self.known_tasks[indices],
            names=self.names,
            has_own_targets=self.has_own_targets,
        )

    def relabel(self, targets: Any = None, task: Any = None) -> "Dataset":
        """The same samples with other labels or task labels.

        Args:
            targets: A label for each sample, or one for all. The class names are then dropped.
            task: A task label for each sample, or one for all.
        """
        images = self
        if targets is not None:
            images = replace(images, known_targets=as_labels(targets, len(self)), names=None)
        if task is not None:
            images = replace(images, known_tasks=as_labels(task, len(self)))
        return images

    def with_own_targets(self) -> "Dataset":
        """For an objective without classes. Samples whose y is no label keep it, under label 0."""
        sources = [source for source in self.sources if source.has_targets]
        if self.has_own_targets or not sources:
            return self
        targets = self.known_targets.copy()
        tasks = self.known_tasks.copy()
        for source, where in self.by_source():
            if source in sources:
                targets[where] = np.maximum(targets[where], 0)
                if tasks[where].min() == UNREAD:
                    tasks[where] = source.read_tasks(self.rows[where])
        return replace(self, known_targets=targets, known_tasks=tasks, has_own_targets=True)

    def by_class(self) -> list["Dataset"]:
        """One subset per label that occurs. As a loader's groups, they balance the classes."""
        return [self.subset(where) for _, where in grouped(self.targets)]

    def by_task(self) -> list["Dataset"]:
        """One subset per task label that occurs."""
        return [self.subset(where) for _, where in grouped(self.tasks)]

    def by_source(self) -> Iterator[tuple[Source, Any]]:
        """Each source in use, with an index that selects its samples."""
        if len(self.sources) == 1:
            return iter([(self.sources[0], slice(None))] if len(self) else [])
        return ((self.sources[place], where) for place, where in grouped(self.source_of))

    def compact(self) -> "Dataset":
        """The same view, without a hold on sources that it does not use."""
        if len(self.sources) == 1 and len(self):
            return self
        used = np.bincount(self.source_of, minlength=len(self.sources)) > 0
        sources = tuple(compress(self.sources, used))
        return replace(
            self, sources=sources, source_of=(used.cumsum(dtype="i4") - 1)[self.source_of]
        )

    def fingerprint(self) -> int:
        """A key of the samples, their order and their labels."""
        used = self.compact()
        sources = (source.fingerprint for source in used.sources)
        return key_of(*sources, used.source_of, self.rows, self.targets, self.tasks)

    def finer_fingerprint(self) -> int:
        """A key of what `fingerprint` leaves out, and cannot take in, since stored runs hold it."""
        return key_of(*(source.finer_fingerprint for source in self.compact().sources))

    def resolve_labels(self) -> None:
        """Read the labels and tasks that are not known yet."""
        if any(source.is_users_code for source in self.sources):
            self._resolved(self.known_targets, _LABEL)
            self._resolved(self.known_tasks, _TASK)

    def _resolved(self, known: np.ndarray, column: int) -> np.ndarray:
        if known.min(initial=0) != UNREAD:
            return known
        for source, where in self.by_source():
            values = known[where]
            if values.min() == UNREAD:
                read = source.read_labels(self.rows[where])[:, column]
                known[where] = np.where(values == UNREAD, read, values)
        return known


def join(parts: Sequence[Dataset]) -> Dataset:
    """One flat view of `parts`, in order. Labels keep their numbers."""
    if len(parts) == 1:
        return parts[0]
    kind = next((type(part) for part in parts if type(part) is not Dataset), Dataset)
    return kind.joined(parts)


def empty_dataset() -> Dataset:
    nothing = np.empty(0, np.int64)
    return Dataset((), np.empty(0, np.int32), nothing, nothing, nothing)


def lacks_labels(images: Dataset) -> bool:
    """Whether some samples bring a target that cannot be a label, such as a mask."""
    if not any(source.is_users_code for source in images.sources):
        return False  # without sorting all samples by source
    for source, where in images.by_source():
        unread = images.rows[where][images.known_targets[where] == UNREAD]
        if source.is_users_code and len(unread) and source.has_targets:
            try:
                source.read_labels(unread[:1])  # 3.0 can be one
            except InputError:
                return True
    return False


def grouped(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct value, in order, with the positions that hold it."""
    if not len(values):
        return
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    starts = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(values)]
    for start, stop in pairwise(starts):
        yield int(ordered[start]), order[start:stop]


def as_labels(values: Any, size: int) -> np.ndarray:
    """A user's labels as int64 [size]."""
    labels = np.asarray(values)
    if labels.shape == (size, 1):
        labels = labels[:, 0]
    if labels.shape not in ((), (size,)):
        raise InputError(f"The labels have shape {labels.shape} for {size} images. Give one each.")
    if labels.dtype.kind not in "biuf" or not ((labels >= 0) & (labels % 1 == 0)).all():
        raise InputError("Labels must be whole numbers from 0. Number the classes first.")
    return _column(labels, size)


def _column(values: Any, size: int) -> np.ndarray:
    column = np.empty(size, np.int64)
    column[:] = values
    return column


def _checked(indices: np.ndarray, size: int) -> np.ndarray:
    if indices.dtype == bool and indices.shape == (size,):
        return indices
    if indices.size == 0:
        return np.empty(0, np.int64)
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise InputError(f"A subset takes a list of positions, or a mask of length {size}.")
    if indices.min() < -size or indices.max() >= size:
        worst = indices.max() if indices.max() >= size else indices.min()
        raise InputError(f"Position {worst} is outside a dataset of {size} samples.")
    return indices
