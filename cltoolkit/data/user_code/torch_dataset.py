"""The source for a user's own torch dataset."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils.data import TensorDataset

from cltoolkit.base import stopping
from cltoolkit.base.console import warn_once
from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.data import digests, fields
from cltoolkit.data.images.decoding import as_pixels
from cltoolkit.data.index import spread
from cltoolkit.data.source import UNREAD, Sample, Source
from cltoolkit.data.user_code import isolation
from cltoolkit.data.user_code.samples import as_sample, require_input, whole
from cltoolkit.data.user_code.seeding import Generators, generators_of, seed_generators, seeded

Value = TypeVar("Value")

# A dataset with code of its own is known by so many samples, or as many as make up these bytes.
FINGERPRINT_SAMPLES = 1024
FINGERPRINT_BYTES = 2**25

_EARLY_CHECK_SECONDS = 0.25


class Probe(NamedTuple):
    """What the first, middle and last samples are, under a fixed seed."""

    size: int
    key: int  # of the size, and of as much of those samples as is the same at each read
    is_repeatable: bool
    labels: dict[int, int | None]  # by row; None where y is no integer
    has_tasks: bool
    legacy_key: int  # the two keys that the checkpoints of 0.1 hold
    legacy_nested_key: int


class TorchDataset(Source):
    """A user's map-style dataset of (x, y), (x, y, task) or dicts.

    Workers read it through `__getitem__`. Every other method reads it in a throwaway process.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.size = len(dataset)
        self.has_code = type(dataset) not in (list, tuple, TensorDataset)
        self.is_fork_safe = getattr(dataset, "fork_safe", True) is not False
        self.is_outdated = False  # the object has since been changed into other data
        self.listed_labels: np.ndarray | None = None  # its `.targets`, where we rely on them
        self._read_labels: np.ndarray | None = None  # [N, 2], as far as they have been read
        self._is_list_checked = False
        self._example: Sample | None = None
        self.first_probe = self.probe()

    def __len__(self) -> int:
        return self.size

    def __getstate__(self) -> dict[str, Any]:
        # A dataset's own __getstate__ may make new generators.
        return {name: value for name, value in vars(self).items() if name != "generators"}

    @property
    def _title(self) -> str:
        return type(self.dataset).__name__

    @cached_property
    def generators(self) -> Generators:
        """Its own, which are seeded for each sample as the global ones are."""
        return generators_of(self.dataset) if self.has_code else {}

    def __getitem__(self, row: int) -> Sample:
        if self.is_outdated:
            raise self._changed()
        sample = self._unchecked(int(row))
        self._check_label(row, sample.y)
        return sample

    def _unchecked(self, row: int) -> Sample:
        try:
            return as_sample(self.dataset[row])
        except StopIteration as error:  # every loop above would take it for the end of the data
            raise RuntimeError(f"Sample {row} of {self._title} raised StopIteration.") from error

    def read_seeded(self, row: int, key: int) -> Sample:
        if self.has_code:
            seed_generators(key, self.generators)
        return self[row]

    def isolated(
        self, work: Callable[[], Iterable[Value]], may_idle: bool = True
    ) -> Iterator[Value]:
        """Yield the values of `work()`, which reads the dataset, and leave no trace of that."""

        def restoring_generators() -> Iterator[Value]:
            with seeded(0, self.generators):
                for value in work():
                    stopping.check()
                    yield value

        if self.has_code and self.is_fork_safe:
            return isolation.stream(restoring_generators, may_idle)
        return restoring_generators()

    def example(self, row: int) -> Sample:
        """Return a sample that shows the shapes and types: that of the first `row` asked for."""
        if self._example is None:
            (self._example,) = self.copies([int(row)])
        return self._example

    def copies(self, rows: Sequence[int]) -> Iterator[Sample]:
        """Read `rows` into memory of their own. Each is augmented once, under its own seed."""
        return self.isolated(lambda: (_own_copy(self.read_seeded(row, row)) for row in rows))

    # What the dataset is.

    def probe(self) -> Probe:
        if self.has_code and self.is_fork_safe:
            try:
                (probe,) = self.isolated(lambda: [self._probe(must_read=True)], may_idle=False)
                return probe
            except InputError:
                raise
            except Exception as error:
                self.is_fork_safe = False  # what it opens from here on, workers must not inherit
                warn_once(
                    f"{self._title} could not be read in a forked process "
                    f"({str(error).strip().partition(chr(10))[0]}), so it is read with no workers."
                )
        (probe,) = self.isolated(lambda: [self._probe(must_read=False)])
        return probe

    def _probe(self, must_read: bool) -> Probe:
        size = len(self.dataset)
        rows = sorted({0, size // 2, size - 1}) if size else []
        readings = [list(self._tolerated(rows, must_read)) for _ in range(1 + 2 * self.has_code)]
        samples = readings[-1]
        keys = [digests.of_value([sample[:3] for sample in reading]) for reading in readings]
        label_keys = [digests.of_value([sample.y for sample in reading]) for reading in readings]
        steady = next((found[0] for found in (keys, label_keys) if len(set(found)) == 1), 0)
        leaves = pytree.tree_leaves([[sample.x, sample.y] for sample in samples])
        return Probe(
            size,
            key=key_of(size, steady),
            is_repeatable=len(set(keys)) == 1,
            labels={row: _integer(sample.y) for row, sample in zip(rows, samples, strict=True)},
            has_tasks=any(sample.task is not None for sample in samples),
            legacy_key=key_of(size, *(_legacy(part) for sample in samples for part in sample[:2])),
            legacy_nested_key=key_of(size, *map(_legacy, leaves)),
        )

    def _tolerated(self, rows: list[int], must_read: bool = False) -> Iterator[Sample]:
        """A Subset may leave out the rows that fail. Any other is read again, and then raises."""
        failures = 0
        for row in rows:
            if self.has_code:
                seed_generators(0, self.generators)
            try:
                yield self._unchecked(row)
            except Exception:
                failures += 1
                if must_read and failures == len(rows):
                    raise
                yield Sample(None)

    def has_changed(self, earlier: Probe) -> bool:
        return self.probe().key != earlier.key

    @property
    def has_targets(self) -> bool:
        """Whether y is something other than an integer label, such as a mask."""
        return None in self.first_probe.labels.values()

    @property
    def _id_key(self) -> int:
        if not self.first_probe.is_repeatable:
            raise InputError(
                f"{self._title} gives another sample each time that a row is read, so it has a "
                "generator that cannot be seeded. Batches would differ with the number of workers "
                "or ranks, and after a resume. Draw from the global generators of torch, numpy or "
                "random, or from one that the dataset keeps as an attribute. If it changes its "
                "stored data in place, work on a copy."
            )
        return self.first_probe.key

    def _legacy_fingerprint(self) -> int:
        return self.first_probe.legacy_key

    def fingerprint(self) -> int:
        """Hash samples from all over the dataset. To read all would take an epoch at each start."""

        def sampled() -> Iterator[int]:
            size = 0
            for sample in self._tolerated(_interleaved(self.size, FINGERPRINT_SAMPLES)):
                yield digests.of_value(sample[:3])
                size += sum(map(_size_in_bytes, fields.leaves(sample[:2])))
                if size > FINGERPRINT_BYTES:
                    break

        return key_of(self._id_key, *self.isolated(sampled))

    def digests(self, rows: np.ndarray) -> np.ndarray:
        return super().digests(rows) if self.has_code else self.exact_digests(rows)

    def exact_digests(self, rows: np.ndarray) -> np.ndarray:
        """Hash each of `rows` itself."""
        if type(self.dataset) is TensorDataset:
            return _digests_of_tensors(self.dataset.tensors, rows)

        def each() -> Iterator[int]:
            return (digests.of_value(self.read_seeded(row, 0)[:3]) for row in rows.tolist())

        return np.fromiter(self.isolated(each), np.int64, len(rows))

    # Its labels.

    def _check_label(self, row: int, label: Any) -> None:
        """Classes are split, balanced and replayed by the labels that are known in advance."""
        if self.listed_labels is not None and whole(label) != self.listed_labels[row]:
            name = "labels" if isinstance(self.dataset, Source) else "targets"
            raise InputError(
                f"Sample {row} of {self._title} has the label {label!r}, but its .{name} lists "
                f"{self.listed_labels[row]}. Make them agree, or set .{name} to None, so that "
                "the labels are read from the samples."
            )
        earlier = UNREAD if self._read_labels is None else self._read_labels[row, 0]
        if earlier != UNREAD and whole(label) != earlier:
            raise InputError(
                f"Sample {row} of {self._title} has the label {label!r}, and had {earlier} when it "
                "was read before. Draw random labels once, when the dataset is made, and make a "
                "new dataset for each task."
            )

    def check(self, rows: Callable[[], np.ndarray]) -> None:
        """Before a pass over `rows()`: raise now what a worker would otherwise raise later."""
        if self.is_outdated or len(self.dataset) != self.size:
            raise self._changed()
        self._id_key  # noqa: B018 (it raises for a dataset that cannot be seeded)
        if self.listed_labels is None or self._is_list_checked:
            return

        def read_some() -> Iterator[None]:
            # Each sample is checked as it is read, so this need not finish.
            deadline = time.monotonic() + _EARLY_CHECK_SECONDS
            for row in np.random.default_rng(0).permutation(rows()):
                self[row]
                if time.monotonic() > deadline:
                    break
            yield None

        list(self.isolated(read_some))
        self._is_list_checked = True

    def _changed(self) -> InputError:
        return InputError(
            f"A {self._title} has been changed into other data, and its earlier samples are still "
            "needed. Make a new dataset object for each experience or loader, as "
            "copy.copy(dataset) does."
        )

    def read_labels(self, rows: np.ndarray) -> np.ndarray:
        """Return the label and task of `rows`, [rows, 2]. Each row is read at most once."""
        if self._read_labels is None:
            self._read_labels = np.full((self.size, 2), UNREAD)
        labels = self._read_labels
        unread = np.unique(rows[labels[rows, 0] == UNREAD]).tolist()

        def label_and_task(row: int) -> tuple[int, int]:
            sample = self[row]
            if sample.y is None:
                require_input(sample)
            task = 0 if sample.task is None else sample.task
            return self._number(row, "label", sample.y), self._number(row, "task", task)

        if unread:
            labels[unread] = list(self.isolated(lambda: map(label_and_task, unread)))
        return labels[rows]

    def read_tasks(self, rows: np.ndarray) -> np.ndarray:
        if not self.first_probe.has_tasks:
            return np.zeros(len(rows), np.int64)
        tasks = self.isolated(lambda: (self._number(row, "task", self[row].task) for row in rows))
        return np.fromiter(tasks, np.int64, len(rows))

    def _number(self, row: int, kind: str, value: Any) -> int:
        number = whole(value)
        if number is None:
            other = (
                " Other targets are floats or tensors, and need an objective such as "
                "cltoolkit.objectives.Regression(), on a benchmark from from_stream."
            )
            if isinstance(value, str):
                other = " Number the class names, or read dict rows with cltoolkit.data.from_rows."
            raise InputError(
                f"Sample {row} of {self._title} has the {kind} {value!r}. "
                f"A {kind} must be a whole number from 0.{other * (kind == 'label')}"
            )
        return number


class UserSource(TorchDataset):
    """A user's own `Source`. It is read as a torch dataset is, and says itself what it holds."""

    def fingerprint(self) -> Any:
        (key,) = self.isolated(lambda: [self.dataset._content_key])
        return key_of(key, self._id_key)  # as `Source._spot_check`, but under a fixed seed

    def digests(self, rows: np.ndarray) -> np.ndarray:
        if type(self.dataset).digests is Source.digests:
            return Source.digests(self, rows)
        (found,) = self.isolated(lambda: [self.dataset.digests(rows)])
        return found


def _interleaved(size: int, count: int) -> list[int]:
    """Return up to `count` rows, in an order of which every beginning covers the whole dataset."""
    rows = spread(size, count)
    return rows[np.argsort(np.arange(len(rows)) * (5**0.5 - 1) / 2 % 1)].tolist()


def _size_in_bytes(leaf: Any) -> int:
    return getattr(leaf, "nbytes", 0) or 3 * getattr(leaf, "width", 0) * getattr(leaf, "height", 0)


def _digests_of_tensors(tensors: Sequence[torch.Tensor], rows: np.ndarray) -> np.ndarray:
    columns = []
    for tensor in tensors:
        own = tensor.detach()[torch.from_numpy(rows)]
        data = digests.bytes_of(own).reshape(len(rows), -1)
        columns.append(digests.of_rows(data, np.arange(len(rows))) ^ key_of(str(own.dtype)))
    return digests.of_rows(np.stack(columns, axis=1), np.arange(len(rows)))


def _integer(label: Any) -> int | None:
    number = whole(label)
    is_integer = number is not None and np.ndim(label) == 0 and np.asarray(label).dtype.kind in "iu"
    return number if is_integer else None


def _own_copy(value: Any) -> Any:
    """A tensor's view would keep, or be pickled with, all of the tensor."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.detach().clone() if isinstance(value, torch.Tensor) else value.copy()
    struct = fields.struct_of(value)
    return value if struct is None else struct.map(lambda _, part: _own_copy(part))


def _legacy(value: Any) -> Any:
    """Return what 0.1 hashed of a sample's x or y."""
    pixels = as_pixels(value)
    if pixels is not None:
        return pixels
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().to_dense().double().numpy()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value
    return str(value) if isinstance(value, int | float | str | np.number) else type(value).__name__
