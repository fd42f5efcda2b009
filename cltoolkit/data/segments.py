"""Segments: the files of a store. Each holds some samples and its own index, and never changes.

A `.pack` segment is the samples' bytes, then the index as little-endian int64, then a footer of
(magic, format version, sample count). An index row is a record whose address is an offset in the
file, followed by a key of the sample's name and a stamp of its contents.
"""

import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cltoolkit.data.records import ADDRESS, BYTES, COLUMNS, Sample

FORMAT = 1
NAME, STAMP = COLUMNS, COLUMNS + 1
INDEX_COLUMNS = COLUMNS + 2

_MAGIC = b"CLTKPACK"
_FOOTER = struct.Struct("<8sqq")
_ALIGNMENT = 64


class Container(NamedTuple):
    """A file format for segments."""

    suffix: str
    # (path, a function that yields the samples, their names and stamps as [N, 2])
    write: Callable[[Path, Callable[[], Iterable[Sample]], np.ndarray], None]
    # Raises ValueError for a damaged file.
    read_index: Callable[[Path], np.ndarray]


def _write(path: Path, samples: Callable[[], Iterable[Sample]], keys: np.ndarray) -> None:
    index = np.empty((len(keys), INDEX_COLUMNS), "<i8")
    index[:, NAME:] = keys
    with path.open("wb") as file:
        for row, sample in enumerate(samples()):
            index[row, :COLUMNS] = file.tell(), *sample.record()[1:]
            file.write(sample.data.data)
            file.write(bytes(-sample.data.size % _ALIGNMENT))
        file.write(index.data)
        file.write(_FOOTER.pack(_MAGIC, FORMAT, len(index)))


def _read_index(path: Path) -> np.ndarray:
    footer_start = path.stat().st_size - _FOOTER.size
    if footer_start < 0:
        raise ValueError("it is cut off")
    with path.open("rb") as file:
        file.seek(footer_start)
        magic, version, count = _FOOTER.unpack(file.read())
        if (magic, version) != (_MAGIC, FORMAT):
            raise ValueError("its footer is missing")
        index_start = footer_start - count * INDEX_COLUMNS * 8
        if not 0 <= index_start < footer_start:
            raise ValueError("its index is cut off")
        file.seek(index_start)
        index = np.fromfile(file, "<i8", count * INDEX_COLUMNS).reshape(count, INDEX_COLUMNS)
    # The kernels trust these offsets.
    ends = np.cumsum(index[:, BYTES] + -index[:, BYTES] % _ALIGNMENT)
    if not np.array_equal(np.append(index[:, ADDRESS], index_start), np.append(0, ends)):
        raise ValueError("its index does not match its samples")
    return index


PACK = Container(".pack", _write, _read_index)
