"""Labels across a benchmark: none of them is a catalogue's id."""

from collections.abc import Iterable

import numpy as np

from cltoolkit.base.console import say, warn_once
from cltoolkit.base.errors import InputError
from cltoolkit.data.dataset import Dataset

# A head has an output for every number up to the largest label.
_LEAST_ID = 1_000_000
_LEAST_DOUBTFUL = 10_000
_MOST_OUTPUTS_PER_CLASS = 10


class _Ids(tuple[str, ...]):
    """Names of classes that were labels."""


def _is_sparse(labels: np.ndarray, least: int) -> bool:
    largest = labels.max(initial=0)
    return largest >= least and largest > _MOST_OUTPUTS_PER_CLASS * len(np.unique(labels))


def _warn_if_sparse(labels: np.ndarray) -> None:
    if _is_sparse(labels, _LEAST_DOUBTFUL):
        warn_once(
            f"There are labels over {_LEAST_DOUBTFUL:,} but far fewer classes, and a head has an "
            "output for every number up to the largest. If they are ids, number them from 0."
        )


def numbered_from_zero(train: Dataset, test: Dataset) -> tuple[Dataset, Dataset]:
    """Where the labels are ids such as 15075141, they become the names of labels from 0."""
    if train.names is not None or not _is_sparse(train.targets, _LEAST_ID):
        _warn_if_sparse(train.targets)
        return train, test
    ids = np.union1d(train.targets, test.targets)
    say(f"Labels such as {ids[-1]} are ids, so the {len(ids)} classes are numbered from 0.")
    names = _Ids(map(str, ids.tolist()))
    train, test = (
        split.with_labels(np.searchsorted(ids, split.targets), names) for split in (train, test)
    )
    return train, test


def ids_of(images: Dataset) -> list[int] | None:
    """The id behind each label, if `numbered_from_zero` has numbered them."""
    return list(map(int, images.names)) if isinstance(images.names, _Ids) else None


def places_of_ids(labels: Iterable[int], images: Dataset) -> Iterable[int]:
    """`labels` as the user knows them, in the numbers that `numbered_from_zero` gave `images`."""
    if not isinstance(images.names, _Ids):
        return labels
    place_of = {int(name): place for place, name in enumerate(images.names)}
    return [place_of.get(int(label), label) for label in labels]


def refuse_ids(labels: np.ndarray) -> None:
    """For a stream, whose classes are not known in advance, so cannot be numbered for it."""
    if _is_sparse(labels, _LEAST_ID):
        raise InputError(
            f"The label {labels.max()} would need a head with that many outputs. Number the "
            "classes from 0, as images.relabel(numpy.searchsorted(ids, images.targets)) does with "
            "a sorted list of all ids."
        )
    _warn_if_sparse(labels)


def name_of_label(images: Dataset, label: int) -> str:
    names = images.names or ()
    return names[label] if label < len(names) else str(label)
