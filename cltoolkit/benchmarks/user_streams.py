"""Benchmarks from users' own streams of datasets."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from cltoolkit.augment.transforms import Transform, Transforms
from cltoolkit.base.console import warn_once
from cltoolkit.base.errors import InputError, whole_number
from cltoolkit.benchmarks.benchmark import Benchmark, transforms_for
from cltoolkit.benchmarks.labels import refuse_ids
from cltoolkit.benchmarks.stream import Experience, Stream
from cltoolkit.data.class_names import ClassNames
from cltoolkit.data.convert import as_dataset, is_list_of_datasets
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.arrays import from_arrays
from cltoolkit.data.images.decoding import as_pixels
from cltoolkit.data.overlap import refuse_overlap
from cltoolkit.data.source import Source
from cltoolkit.data.user_code.samples import as_sample, require_input, whole
from cltoolkit.data.user_code.torch_dataset import Probe, TorchDataset


def from_stream(
    experiences: Iterable[Any] | Callable[[], Iterable[Any]],
    test: Any = None,
    transform: Transforms = None,
    eval_transform: Transform | None = None,
    *,
    keep_past: bool = True,
    length: int | None = None,
    classes: int | None = None,
) -> Benchmark:
    """A benchmark from datasets, one per experience, each taken only when it is needed.

    Args:
        experiences: A list, a generator or a generator function. It gives datasets, or (train,
            test) pairs of them. To resume, it must give the same data again.
        test: One fixed test set, or a list with one for each experience.
        transform: For training. A list holds one for new samples and one for replayed samples.
        eval_transform: For evaluation. By default it is `transform` without its augmentation.
        keep_past: If false, each experience is freed when the next begins.
        length: The number of experiences, where a generator's is known.
        classes: The number of classes, where it is known.
    """
    listed = is_list_of_datasets(test)
    tests = [] if test is None else [as_dataset(part) for part in (test if listed else [test])]
    if not all(map(len, tests)):
        raise InputError("A test set is empty. Give it at least one sample.")
    if isinstance(experiences, Dataset | Source) or not (
        callable(experiences) or isinstance(experiences, Iterable)
    ):
        raise InputError("from_stream takes a list or generator of datasets, not one dataset.")
    if length is None and isinstance(experiences, Sized):
        length = len(experiences)
    if listed and length not in (None, len(tests)):
        raise InputError(
            f"There are {len(tests)} test sets for {length} experiences. Give one each."
        )
    names = ClassNames(by_task=listed or test is None)
    tests = [names.match(part, "the test data") for part in tests]
    started = False
    last_given_test: Any = None  # one that comes again is evaluated once
    last_test: Dataset | None = None

    def as_experience(number: int, given: Any) -> Experience:
        nonlocal last_given_test, last_test
        is_pair = test is None and _is_pair(given)
        train = names.match(as_dataset(given[0] if is_pair else given), f"experience {number}")
        if classes is None:
            refuse_ids(train.known_targets)
        if is_pair:
            _, given_test = given
            if given_test is not last_given_test:
                where = f"the test set of experience {number}"
                last_test = names.match(as_dataset(given_test), where)
                last_given_test = given_test
            return Experience(train, last_test)
        if listed and number >= len(tests):
            raise InputError(f"Experience {number} has no test set: only {len(tests)} were given.")
        return Experience(train, tests[number if listed else 0] if tests else None)

    def build() -> Iterator[Experience]:
        nonlocal started
        if started and isinstance(experiences, Iterator):
            raise InputError(
                "This stream's first experiences have been dropped, and a generator cannot start "
                "again. Pass a generator function, or build the benchmark anew."
            )
        started = True
        if test is None and isinstance(experiences, list | tuple):
            _refuse_empty_tests(experiences)
        given = experiences() if callable(experiences) else experiences
        return _Experiences(iter(given), as_experience)

    return Benchmark(
        Stream(build, length, keep_past),
        *transforms_for(transform, eval_transform, tests[0] if tests else _first_test(experiences)),
        all_tests=(lambda: tests) if tests else None,
        classes=classes,
    )


def _first_test(experiences: Any) -> Dataset | None:
    """Where the pairs are listed. A lazy stream is not built before it is needed."""
    first: Any = experiences[0] if isinstance(experiences, list | tuple) and experiences else None
    return as_dataset(first[1]) if _is_pair(first) and len(first[1]) else None


def _refuse_empty_tests(experiences: Iterable[Any]) -> None:
    for number, given in enumerate(experiences):
        if _is_pair(given) and isinstance(given[1], Sized) and not len(given[1]):
            raise InputError(f"The test set of experience {number} is empty. Give it a sample.")


def _is_pair(given: Any) -> bool:
    return isinstance(given, tuple) and len(given) == 2


class _Experiences(Iterator[Experience]):
    """Takes each from the user's iterator, and notices when that alters the one before."""

    def __init__(self, given: Iterator[Any], make: Callable[[int, Any], Experience]) -> None:
        self._given = given
        self._make = make
        self._number = 0
        # Held weakly, so that an experience can be freed before the next is built.
        self._trains: weakref.WeakSet[TorchDataset] = weakref.WeakSet()
        self._tests: weakref.WeakSet[TorchDataset] = weakref.WeakSet()
        self._last: Callable[[], Any] = lambda: None

    def __next__(self) -> Experience:
        probes = weakref.WeakKeyDictionary({one: one.probe() for one in self._trains | self._tests})
        given = next(self._given)
        self._note_changes(probes)
        try:
            experience = self._make(self._number, given)
        except StopIteration as error:
            raise RuntimeError(f"Experience {self._number} raised StopIteration.") from error
        if experience.test is not None:
            refuse_overlap(experience.train, experience.test)
        trains = _users_sources(experience.train)
        train = given[0] if _is_pair(given) else given
        if trains and train is self._last() and trains == self._trains:
            warn_once(
                f"Experiences in a row are one {type(train).__name__} object, and its samples "
                "seem the same. If it is meant to differ, make a new object for each experience."
            )
        self._last = weakref.ref(train) if type(train).__weakrefoffset__ else lambda: None
        self._trains = trains
        self._tests = _users_sources(experience.test)
        self._number += 1
        return experience

    def _note_changes(self, probes: Mapping[TorchDataset, Probe]) -> None:
        for source, probe in probes.items():
            source.is_outdated = source.is_outdated or source.has_changed(probe)
            if source.is_outdated and source in self._tests:
                raise InputError(
                    f"Making experience {self._number} has changed the {source._title} that is the "
                    "test set before it, which is still evaluated. Make a new object for each "
                    "test set, as copy.copy(dataset) does."
                )


def _users_sources(images: Dataset | None) -> weakref.WeakSet[TorchDataset]:
    return weakref.WeakSet(() if images is None else images.user_sources)


def cut(samples: Iterable[Any], size: int) -> Callable[[], Iterator[Dataset]]:
    """Cut a run of samples into experiences, each of which is held in memory.

    Args:
        samples: An IterableDataset, or any iterable of (x, y), (x, y, task) or dicts.
        size: The samples in each experience. The last may have fewer.

    Returns:
        A generator function, to pass to `from_stream`.
    """
    whole_number("size", size, 1)
    runs_once = isinstance(samples, Iterator) and not isinstance(samples, IterableDataset)
    started = False

    def experiences() -> Iterator[Dataset]:
        nonlocal started
        if started and runs_once:
            raise InputError(
                "These samples have been cut before, and a generator cannot start again. Pass an "
                "IterableDataset, or cut a new generator."
            )
        started = True
        remaining = iter(samples)
        while chunk := list(islice(remaining, size)):
            yield _in_memory(chunk)

    return experiences


def _in_memory(chunk: list[Any]) -> Dataset:
    """uint8 images of one size become an array, which the fast backends can read."""
    items = [require_input(as_sample(sample)) for sample in chunk]
    pixels: list[Any] = [as_pixels(item.x) for item in items]
    if any(image is None or image.shape != pixels[0].shape for image in pixels):
        return as_dataset(chunk)
    if not all(isinstance(item.y, str) or whole(item.y) is not None for item in items):
        return as_dataset(chunk)  # an array's labels are whole numbers, and these are other targets
    images = from_arrays(np.stack(pixels), [int(item.y) for item in items])
    return images.relabel(task=[int(item.task or 0) for item in items])
