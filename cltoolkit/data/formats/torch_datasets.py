"""The source for a user's own torch dataset."""

import copy
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.utils import _pytree as pytree

from cltoolkit.base import heartbeat
from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.data.images.decoding import Encoding, as_pixels
from cltoolkit.data.images.forms import as_record
from cltoolkit.data.images.records import ImageRecord
from cltoolkit.data.source import UNREAD, Sample, Source
from cltoolkit.data.user_code import isolation
from cltoolkit.data.user_code.object_graph import Change, Snapshot
from cltoolkit.data.user_code.samples import UnusualKeysError, as_sample, whole
from cltoolkit.data.user_code.seeding import Generators, generators_of, held_by, next_draws, seeded

_EARLY_CHECK_SECONDS = 0.25

# What each dataset opened at its first read in this process.
_opened: "WeakKeyDictionary[TorchDataset, list[Change]]" = WeakKeyDictionary()


class Probe(NamedTuple):
    """A dataset's length, and keys of a few of its samples, read under a fixed seed."""

    size: int
    labels: int  # a key of the size and the labels
    contents: int  # of the size, the inputs and the labels
    numbers: dict[int, int | None]  # each row's label, if that is an integer
    has_tasks: bool
    nested: int = 0  # as `contents`, but it also looks into dicts and lists


class TorchDataset(Source):
    """A user's map-style dataset of (x, y), (x, y, task) or dicts."""

    is_users_code = True
    first_probe: Probe | None = None  # as the dataset was when it was handed to us
    is_outdated = False  # the object has since been changed into other data
    listed_labels: np.ndarray | None = None  # its `.targets`, where we rely on them
    _labels: np.ndarray | None = None  # [N, 2], as far as they have been read
    _is_list_checked = False

    def __init__(self, dataset: Any) -> None:
        super().__init__(len(dataset))
        self.dataset = dataset

    def __getstate__(self) -> dict[str, Any]:
        # A dataset's own __getstate__ may make new generators.
        return {name: value for name, value in vars(self).items() if name != "generators"}

    @property
    def name(self) -> str:
        return type(self.dataset).__name__

    @cached_property
    def generators(self) -> Generators:
        """Its own, which are seeded for each sample as the global ones are."""
        return generators_of(self.dataset)

    def sample(self, row: int) -> Sample:
        if self.is_outdated:
            raise self._changed()
        item = as_sample(self._read(int(row)))
        self._check_label(row, item.y)
        return item

    def _read(self, row: int) -> Any:
        try:
            return self.dataset[row] if self in _opened else self._first_read(row)
        except StopIteration as error:  # every loop above would take it for the end of the data
            raise RuntimeError(f"Sample {row} of {self.name} raised StopIteration.") from error
        except Exception as error:
            # LMDB opens a file once in a process, and one worker serves all datasets.
            others = [source for source in _opened if source is not self and _opened[source]]
            if not others or "already open in this process" not in str(error):
                raise
        for source in others:
            _undo(_opened.pop(source))
        _undo(_opened.pop(self, []))
        return self._read(row)

    def _first_read(self, row: int) -> Any:
        before = Snapshot(self.dataset)
        value = self.dataset[row]
        _opened[self] = before.openings()
        return value

    @contextmanager
    def borrowed(self, key: int = 0) -> Iterator[None]:
        """For our own reads in the main process. Afterwards the dataset is as it was.

        Above all, it has no handle that it lacked before, which forked workers would share.
        """
        before = Snapshot(self.dataset)
        was_read = self in _opened
        _opened.setdefault(self, [])
        with isolation.noted():
            try:
                with seeded(key, self.generators):
                    yield
            finally:
                _undo(before.openings())
                isolation.thread_pools.update(held_by(self.dataset, ThreadPoolExecutor))
                if not was_read:
                    _opened.pop(self, None)

    def _check_label(self, row: int, label: Any) -> None:
        """Classes are split, balanced and replayed by the labels that are known in advance."""
        if self.listed_labels is not None and whole(label) != self.listed_labels[row]:
            raise InputError(
                f"Sample {row} of {self.name} has the label {label!r}, but its .targets lists "
                f"{self.listed_labels[row]}. Make them agree, or set .targets to None, so that "
                "the labels are read from the samples."
            )
        earlier = UNREAD if self._labels is None else self._labels[row, 0]
        if earlier != UNREAD and whole(label) != earlier:
            raise InputError(
                f"Sample {row} of {self.name} has the label {label!r}, and had {earlier} when it "
                "was read before. Draw random labels once, when the dataset is made, and make a "
                "new dataset for each task."
            )

    def check(self, rows: np.ndarray) -> None:
        """Before a pass over `rows`: refuse now what a worker would otherwise refuse later."""
        if self.is_outdated or len(self.dataset) != self.size:
            raise self._changed()
        if self.listed_labels is None or self._is_list_checked:
            return
        # Each sample is checked as it is read, so this need not finish.
        deadline = time.monotonic() + _EARLY_CHECK_SECONDS
        with self.borrowed():
            for row in np.random.default_rng(0).permutation(rows):
                self.sample(row)
                if time.monotonic() > deadline:
                    break
        self._is_list_checked = True

    def _changed(self) -> InputError:
        return InputError(
            f"A {self.name} has been changed into other data, and its earlier samples are still "
            "needed. Make a new dataset object for each experience or loader, as "
            "copy.copy(dataset) does."
        )

    def probe(self) -> Probe:
        """What the dataset gives now."""
        size = len(self.dataset)
        rows = sorted({0, size // 2, size - 1}) if size else []
        with self.borrowed():
            items = [self._probed(row) for row in rows]
        del self.generators  # it may have made some at its first read
        pairs = [(_content(item.x), _content(item.y)) for item in items]
        leaves = pytree.tree_leaves([[item.x, item.y] for item in items])
        return Probe(
            size,
            labels=key_of(size, *(y for _, y in pairs)),
            contents=key_of(size, *(part for pair in pairs for part in pair)),
            numbers={row: _integer(item.y) for row, item in zip(rows, items, strict=True)},
            has_tasks=any(item.task is not None for item in items),
            nested=key_of(size, *map(_content, leaves)),
        )

    def _probed(self, row: int) -> Sample:
        with seeded(0, self.generators):
            return self._tolerated(row)

    def _tolerated(self, row: int) -> Sample:
        """The sample, unchecked, or an empty one.

        A Subset may leave out the rows that fail. Any other is read again, and then raises.
        """
        known = self.listed_labels, self._labels
        self.listed_labels = self._labels = None
        try:
            return self.sample(row)
        except UnusualKeysError as error:
            return Sample(key_of(*map(_content, error.row.values())), None)
        except Exception:
            return Sample(None, None)
        finally:
            self.listed_labels, self._labels = known

    def _steady_field(self, probe: Probe) -> str:
        """The most telling field of `probe`, a fresh one, that comes out the same each time."""
        others = [self.probe(), self.probe()]
        for field in ("nested", "contents", "labels"):
            if all(getattr(other, field) == getattr(probe, field) for other in others):
                return field
        return "size"

    def has_changed(self, earlier: Probe) -> bool:
        now = self.probe()
        if now == earlier:
            return False
        field = self._steady_field(now)
        return getattr(now, field) != getattr(earlier, field)

    @cached_property
    def identity(self) -> int:
        """Its length and a few of its samples, read under a fixed seed."""
        probe = self.probe()
        if self._steady_field(probe) in ("nested", "contents"):
            return probe.contents
        raise InputError(
            f"{self.name} gives another sample each time that a row is read, so it has a "
            "generator that cannot be seeded. Batches would differ with the number of workers or "
            "ranks, and after a resume. Draw from the global generators of torch, numpy or "
            "random, or from one that the dataset keeps as an attribute."
        )

    @cached_property
    def finer_fingerprint(self) -> int:  # type: ignore[override]
        probe = self.probe()
        return probe.nested if self._steady_field(probe) == "nested" else 0

    @property
    def has_targets(self) -> bool:
        return None in (self.first_probe or self.probe()).numbers.values()

    @cached_property
    def gives_fixed_pixels(self) -> bool:
        """Whether it returns uint8 images with no augmentation of its own, so can be stored."""
        readings = set()
        with self.borrowed():
            for key in range(64 if self.generators else 8):  # it may seldom augment
                with seeded(key):
                    untouched = next_draws()
                with seeded(key, self.generators):
                    pixels = as_pixels(self._tolerated(0).x)
                    if pixels is None or next_draws() != untouched:
                        return False
                readings.add(key_of(pixels))
        return len(readings) == 1

    def read_labels(self, rows: np.ndarray) -> np.ndarray:
        if self._labels is None:
            self._labels = np.full((self.size, 2), UNREAD)
        labels = self._labels
        unread = np.unique(rows[labels[rows, 0] == UNREAD]).tolist()
        if unread:
            with self.borrowed():
                for row in unread:
                    item = self.sample(row)
                    label = self._number(row, "label", item.y)
                    task = self._number(row, "task", 0 if item.task is None else item.task)
                    labels[row] = label, task
                    heartbeat.beat()
        return labels[rows]

    def read_tasks(self, rows: np.ndarray) -> np.ndarray:
        tasks = np.zeros(len(rows), np.int64)
        if (self.first_probe or self.probe()).has_tasks:
            with self.borrowed():
                for place, row in enumerate(rows.tolist()):
                    tasks[place] = self._number(row, "task", self.sample(row).task)
                    heartbeat.beat()
        return tasks

    def obstacle(self, may_run_code: bool) -> str | None:
        if not may_run_code:
            return f"{self.name} makes its samples with code of its own"
        if self.size and not self.gives_fixed_pixels:
            return (
                f"{self.name} augments its samples, or they are not uint8 images, or not all load"
            )
        return None

    def stored(self, row: int, encoding: Encoding) -> ImageRecord:
        sample = as_record(self.sample(row).x)
        if sample is None:
            raise InputError(
                f"Sample {row} of the dataset is not a grey or RGB uint8 image. "
                'Use backend="torch".'
            )
        return sample

    def copy_of(self, row: int, encoding: Encoding) -> ImageRecord | Sample:
        if self.gives_fixed_pixels:
            return super().copy_of(row, encoding)
        return self.copy_of_item(row)

    def copy_of_item(self, row: int) -> Sample:
        with seeded(row, self.generators):
            return Sample(*map(_own_copy, self.sample(row)))

    def _number(self, row: int, kind: str, value: Any) -> int:
        number = whole(value)
        if number is None:
            other = (
                " Other targets are floats or tensors, and need an objective such as "
                "cltoolkit.objectives.Regression(), on a benchmark from from_stream."
            )
            raise InputError(
                f"Sample {row} of {self.name} has the {kind} {value!r}. "
                f"A {kind} must be a whole number from 0.{other * (kind == 'label')}"
            )
        return number


def _undo(changes: list[Change]) -> None:
    for change in changes:
        change.undo()


def _integer(label: Any) -> int | None:
    number = whole(label)
    is_integer = number is not None and np.ndim(label) == 0 and np.asarray(label).dtype.kind in "iu"
    return number if is_integer else None


def _content(value: Any) -> Any:
    """Something hashable for `value` that holds no memory address."""
    pixels = as_pixels(value)
    if pixels is not None:
        return pixels
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value
    return str(value) if isinstance(value, int | float | str | np.number) else type(value).__name__


def _own_copy(value: Any) -> Any:
    # A deep copy of a tensor's view would copy, and keep, all of the tensor.
    return value.clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)
