"""`Dataset`: a flat, labelled index into any number of sources."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.data.images import forms
from cltoolkit.data.images.decoding import ImageFile, pixels_of
from cltoolkit.data.images.records import ImageRecord
from cltoolkit.data.index import ArrayIndex, ChainIndex, Index, RangeIndex, concatenated, grouped
from cltoolkit.data.labels import as_labels
from cltoolkit.data.source import UNREAD, Packable, Sample, Source
from cltoolkit.data.user_code.samples import require_input
from cltoolkit.data.user_code.torch_dataset import TorchDataset


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """A dataset, as the readers of `cltoolkit.data` return it. `Images` is another name for it.

    It holds only indices into its sources, so subsets and concatenations copy no samples. It is
    also a map-style torch dataset of (x, y), in which an image of our readers is a uint8 tensor
    [channels, height, width].
    """

    sources: tuple[Source, ...]
    index: Index
    names: tuple[str, ...] | None = None
    has_own_targets: bool = False  # y is what a sample brings; its label only splits and balances

    @classmethod
    def of(
        cls, source: Source, labels: Any, tasks: Any = 0, names: Iterable[str] | None = None
    ) -> "Dataset":
        """Index all rows of `source`. `labels` and `tasks` are arrays, or one value for all."""
        size = len(source)
        columns = (np.full(size, values, np.int64) for values in (labels, tasks))
        index = ArrayIndex(np.zeros(size, np.int32), np.arange(size), *columns)
        return cls((source,), index, None if names is None else tuple(names))

    @classmethod
    def without_labels(cls, source: Source) -> "Dataset":
        """Index all rows of a source whose samples bring their targets, in constant memory."""
        index = RangeIndex(ArrayIndex.zeros(1), np.array([len(source)]))
        return cls((source,), index, has_own_targets=True)

    def __len__(self) -> int:
        return len(self.index)

    def __repr__(self) -> str:
        return f"Dataset({len(self)} samples from {len(self.sources)} sources)"

    def __getitem__(self, position: int) -> tuple[Any, Any]:
        one = self.take([range(len(self))[position]])
        return one._pair(one.sources[one.source_of[0]][one.rows[0]])

    def example(self) -> tuple[Any, Any]:
        """Return an (x, y) that shows the shapes and types. No user's code runs in this process."""
        return self._pair(self.example_sample())

    def example_sample(self) -> Sample:
        one = self.take([0])
        source = one.sources[one.source_of[0]]
        if isinstance(source, TorchDataset):
            return source.example(one.rows[0])
        sample = source[one.rows[0]]
        return sample._replace(form=sample.form or source._form)

    def _pair(self, sample: Sample) -> tuple[Any, Any]:
        x = require_input(sample).x
        if isinstance(x, ImageFile | ImageRecord):
            x = forms.tensor(pixels_of(x))
        return x, target_of(sample, int(self.take([0]).known_targets[0]), self.has_own_targets)

    @property
    def source_of(self) -> np.ndarray:
        return self.index.column("source_of")

    @property
    def rows(self) -> np.ndarray:
        return self.index.column("rows")

    @property
    def known_targets(self) -> np.ndarray:
        return self.index.column("labels")

    @property
    def known_tasks(self) -> np.ndarray:
        return self.index.column("tasks")

    @property
    def targets(self) -> np.ndarray:
        """Each sample's label. A user's dataset without `.targets` is read once to find them."""
        return self._resolved(self.known_targets, column=0)

    @property
    def tasks(self) -> np.ndarray:
        """Each sample's task label; 0 where there are no tasks."""
        return self._resolved(self.known_tasks, column=1)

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
        for source, where, rows in self.by_source():
            ids[where] = source._ids(rows)
        return ids

    def subset(self, indices: Any) -> "Dataset":
        """Return some of the samples.

        Args:
            indices: A list of positions, a slice, or a boolean mask with a value for each sample.
        """
        if not isinstance(indices, slice):
            indices = _checked(np.asarray(indices), len(self))
        return self.take(indices)

    def take(self, indices: Any) -> "Dataset":
        """As `subset`, for indices that are known to be good."""
        return Dataset(self.sources, self.index.take(indices), self.names, self.has_own_targets)

    def relabel(self, targets: Any = None, task: Any = None) -> "Dataset":
        """Return the same samples with other labels or task labels.

        Args:
            targets: A label for each sample, or one for all. The class names are then dropped.
            task: A task label for each sample, or one for all.
        """
        dataset = self if targets is None else self.with_labels(as_labels(targets, len(self)), None)
        if task is None:
            return dataset
        return replace(dataset, index=dataset.index.with_columns(tasks=as_labels(task, len(self))))

    def with_labels(self, labels: np.ndarray, names: tuple[str, ...] | None) -> "Dataset":
        return replace(self, index=self.index.with_columns(labels=labels), names=names)

    def with_own_targets(self) -> "Dataset":
        """For an objective without classes. Samples whose y is no label keep it, under label 0."""
        if self.has_own_targets or not any(source.has_targets for source in self.user_sources):
            return self
        labels = self.known_targets.copy()
        tasks = self.known_tasks.copy()
        for source, where, rows in self.by_user_source():
            if source.has_targets:
                labels[where] = np.maximum(labels[where], 0)
                if tasks[where].min() == UNREAD:
                    tasks[where] = source.read_tasks(rows)
        index = self.index.with_columns(labels=labels, tasks=tasks)
        return replace(self, index=index, has_own_targets=True)

    def by_class(self) -> list["Dataset"]:
        """Return a subset for each label. As a loader's groups, they balance the classes."""
        return [self.subset(where) for _, where in grouped(self.targets)]

    def by_task(self) -> list["Dataset"]:
        """Return a subset for each task label that occurs."""
        return [self.subset(where) for _, where in grouped(self.tasks)]

    def by_source(self) -> Iterator[tuple[Source, Any, np.ndarray]]:
        """Yield each source in use, an index that selects its samples, and their rows in it."""
        rows = self.rows
        if len(self.sources) == 1:
            return iter([(self.sources[0], slice(None), rows)] if len(rows) else [])
        places = grouped(self.source_of)
        return ((self.sources[place], where, rows[where]) for place, where in places)

    @property
    def user_sources(self) -> list[TorchDataset]:
        return [source for source in self.sources if isinstance(source, TorchDataset)]

    def by_user_source(self) -> Iterator[tuple[Any, Any, np.ndarray]]:
        """As `by_source`, for users' datasets. Without any, it does not look at the index."""
        if own := set(self.user_sources):
            yield from (part for part in self.by_source() if part[0] in own)

    def compact(self) -> "Dataset":
        """Return the same samples, without a hold on sources that they do not use."""
        if len(self.sources) == 1 and len(self):
            return self
        used = self.index.sources_used(len(self.sources))
        if used.all():
            return self
        index = self.index.with_sources_at(used.cumsum(dtype=np.int32) - 1)
        return replace(self, sources=tuple(compress(self.sources, used)), index=index)

    def digests(self) -> np.ndarray:
        """Return a digest of each sample's contents. It does not depend on the other samples."""
        digests = np.empty(len(self), np.int64)
        for source, where, rows in self.by_source():
            channels = source.channels if isinstance(source, Packable) else 0
            digests[where] = checked_digests(source, rows) ^ channels
        return digests

    def fingerprint(self) -> int:
        """Return a key of the samples' contents, their order and their labels."""
        if isinstance(self.index, RangeIndex):
            firsts = replace(self, index=self.index.firsts)
            sources = (source._content_key for source in self.compact().sources)
            return key_of(firsts.fingerprint(), self.index.lengths, *sources)
        return key_of(self.digests(), self.targets, self.tasks)

    def legacy_fingerprint(self) -> int:
        """Return the key by which the checkpoints of 0.1 know this data."""
        if isinstance(self.index, RangeIndex):
            firsts = replace(self, index=self.index.firsts)
            return key_of(firsts.legacy_fingerprint(), self.index.lengths)
        used = self.compact()
        sources = (source._legacy_fingerprint() for source in used.sources)
        return key_of(*sources, used.source_of, self.rows, self.targets, self.tasks)

    def legacy_nested_fingerprint(self) -> int:
        """Return 0.1's second key, which looks into the dicts and lists of users' datasets."""
        used = self.compact()
        keys: dict[Source, int] = {
            source: source.first_probe.legacy_nested_key for source in used.user_sources
        }
        return key_of(*(keys.get(source, 0) for source in used.sources))

    def resolve_labels(self) -> None:
        """Read the labels and tasks that are not known yet."""
        if self.user_sources:
            self._resolved(self.known_targets, column=0)
            self._resolved(self.known_tasks, column=1)

    def _resolved(self, known: np.ndarray, column: int) -> np.ndarray:
        if not self.user_sources or known.min(initial=0) != UNREAD:
            return known
        for source, where, rows in self.by_user_source():
            values = known[where]
            if values.min() == UNREAD:
                read = source.read_labels(rows)[:, column]
                known[where] = np.where(values == UNREAD, read, values)
        return known


def target_of(sample: Sample, label: int, has_own_targets: bool) -> Any:
    """Return a sample's y: the label that was known in advance, or else what it has brought."""
    return sample.y if label == UNREAD or (has_own_targets and sample.y is not None) else label


def checked_digests(source: Source, rows: np.ndarray) -> np.ndarray:
    digests = np.asarray(source.digests(rows))
    if digests.shape != rows.shape or digests.dtype.kind not in "iu":
        raise InputError(
            f"For {len(rows)} rows, {source._title}.digests returns {digests.dtype} of shape "
            f"{digests.shape}. Return one integer of at most 64 bits for each."
        )
    return digests.astype(np.int64, copy=False)


def join(parts: Sequence[Dataset]) -> Dataset:
    """Copy the indexes of `parts` into one, in order. Labels keep their numbers."""
    if len(parts) == 1:
        return parts[0]
    sources, places = _shared_sources(parts)
    indexes = [part.index.with_sources_at(own) for part, own in zip(parts, places, strict=True)]
    return _combined(parts, sources, concatenated(indexes))


def chain(parts: Sequence[Dataset]) -> Dataset:
    """As `join`, at a cost that does not grow with the parts. They are compact."""
    parts = [part for part in parts if len(part)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    sources, places = _shared_sources(parts)
    return _combined(parts, sources, ChainIndex([part.index for part in parts], places))


def _shared_sources(parts: Sequence[Dataset]) -> tuple[tuple[Source, ...], list[np.ndarray]]:
    """Return each source once, and where each part's own are among them."""
    place_of: dict[Source, int] = {}
    places = [
        np.array([place_of.setdefault(source, len(place_of)) for source in part.sources], np.int32)
        for part in parts
    ]
    return tuple(place_of), places


def _combined(parts: Sequence[Dataset], sources: tuple[Source, ...], index: Index) -> Dataset:
    names = {part.names for part in parts if len(part)}
    has_own_targets = any(part.has_own_targets for part in parts)
    return Dataset(sources, index, names.pop() if len(names) == 1 else None, has_own_targets)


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
