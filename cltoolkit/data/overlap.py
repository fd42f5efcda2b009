"""Refuses test data that is also training data, where its files show that."""

import os
from collections.abc import Iterator

import numpy as np

from cltoolkit.base.errors import InputError
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.file_names import FileNames
from cltoolkit.data.formats.image_files import ImageFiles
from cltoolkit.data.images.records import ADDRESS
from cltoolkit.data.index import grouped
from cltoolkit.data.source import Source
from cltoolkit.data.store.reader import SEGMENT, SelfStored, Store


def refuse_overlap(train: Dataset, test: Dataset) -> None:
    """One object given as both is the user's plain choice, to score the training data."""
    if train is test or not any(isinstance(one, ImageFiles | SelfStored) for one in test.sources):
        return
    for source, _, rows in train.by_source():
        for other, _, other_rows in test.by_source():
            if shared := next(_shared(source, other, rows, other_rows), None):
                raise InputError(
                    f"{shared} is in both the training and the test data. Take the test samples "
                    "out of the training data."
                )


def _shared(first: Source, second: Source, rows: np.ndarray, others: np.ndarray) -> Iterator[str]:
    if isinstance(first, ImageFiles) and isinstance(second, ImageFiles):
        yield from _shared_files(first.names, second.names, rows, others)
    elif isinstance(first, SelfStored) and isinstance(second, SelfStored):
        in_first = _places(first.store, rows)
        for path, offsets in _places(second.store, others).items():
            if path in in_first and np.isin(offsets, in_first[path]).any():
                yield f"An image of {path}"


def _shared_files(
    first: FileNames, second: FileNames, rows: np.ndarray, others: np.ndarray
) -> Iterator[str]:
    if first is second:
        yield from (str(first.path(row)) for row in others[np.isin(others, rows)])
        return
    roots = [os.path.realpath(names.root) for names in (first, second)]
    are_apart = os.path.commonpath(roots) not in roots
    if are_apart and first.are_below_root and second.are_below_root:
        return
    tested = {os.path.normpath(os.path.join(roots[1], second.name(row))) for row in others}
    trained = (os.path.normpath(os.path.join(roots[0], first.name(row))) for row in rows)
    yield from filter(tested.__contains__, trained)


def _places(store: Store, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Return where the rows lie in each shard or segment."""
    table = store.table[rows]
    return {
        os.path.realpath(store.paths[segment]): table[where, ADDRESS]
        for segment, where in grouped(table[:, SEGMENT])
    }
