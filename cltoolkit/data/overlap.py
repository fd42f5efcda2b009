"""Refuses test data that is also training data, where its files show that."""

import os
from collections.abc import Iterator

import numpy as np

from cltoolkit.base.errors import InputError
from cltoolkit.data.dataset import Dataset, grouped
from cltoolkit.data.formats.image_files import ImageFiles
from cltoolkit.data.images.records import ADDRESS
from cltoolkit.data.source import Source
from cltoolkit.data.store.reader import SEGMENT


def refuse_overlap(train: Dataset, test: Dataset) -> None:
    """One object given as both is the user's plain choice, to score the training data."""
    if train is test or not any(source.lies_in_files for source in test.sources):
        return
    for source, where in train.by_source():
        for other, other_where in test.by_source():
            rows = train.rows[where], test.rows[other_where]
            if shared := next(_shared(source, other, *rows), None):
                raise InputError(
                    f"{shared} is in both the training and the test data. Take the test samples "
                    "out of the training data."
                )


def _shared(first: Source, second: Source, rows: np.ndarray, others: np.ndarray) -> Iterator[str]:
    if isinstance(first, ImageFiles) and isinstance(second, ImageFiles):
        yield from _shared_files(first, second, rows, others)
    elif first.lies_in_files and second.lies_in_files and first.store and second.store:
        in_first = _places(first, rows)
        for path, offsets in _places(second, others).items():
            if path in in_first and np.isin(offsets, in_first[path]).any():
                yield f"An image of {path}"


def _shared_files(
    first: ImageFiles, second: ImageFiles, rows: np.ndarray, others: np.ndarray
) -> Iterator[str]:
    if first is second:
        yield from (str(first.path(row)) for row in others[np.isin(others, rows)])
        return
    roots = [os.path.realpath(source.root) for source in (first, second)]
    are_apart = os.path.commonpath(roots) not in roots
    if are_apart and first.is_below_root and second.is_below_root:
        return
    tested = {os.path.normpath(os.path.join(roots[1], second.name(row))) for row in others}
    trained = (os.path.normpath(os.path.join(roots[0], first.name(row))) for row in rows)
    yield from filter(tested.__contains__, trained)


def _places(source: Source, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Where the rows lie in each shard or segment."""
    assert source.store is not None
    table = source.store.table[rows]
    return {
        os.path.realpath(source.store.paths[segment]): table[where, ADDRESS]
        for segment, where in grouped(table[:, SEGMENT])
    }
