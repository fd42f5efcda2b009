"""Segments: the files of a store. Each holds some samples and its own index, and never changes.

A `.pack` segment is the samples' bytes, then the index as little-endian int64, then a footer of
(magic, format version, sample count). An index row is a record whose address is an offset in the
file, followed by a key of the sample's name and a version, which changes with its contents.

A segment's file is named by the checksum of its index, then that of all its bytes.
"""

import struct
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cltoolkit.base.console import log
from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.data.images.records import ADDRESS, BYTES, COLUMNS, ImageRecord
from cltoolkit.data.store.checksummed import DamagedFileError, add_file, checksum_in_name

NAME = COLUMNS  # the version follows it
INDEX_COLUMNS = COLUMNS + 2

_MAGIC = b"CLTKPACK"
_LAYOUT = 1  # stores of formats 1 and 2 lay a segment out alike
_FOOTER = struct.Struct("<8sqq")
_ALIGNMENT = 64


class Contents(NamedTuple):
    """What goes into one segment."""

    samples: Iterable[ImageRecord]  # they may end early
    keys: np.ndarray  # each sample's name and version, [N, 2]
    labels: np.ndarray


def _as_it_is(sample: ImageRecord, row: int) -> ImageRecord:
    return sample


class Container(NamedTuple):
    """A file format for segments."""

    name: str  # keeps its stores apart from other containers'. Their folders' keys hold it.
    suffix: str
    write: Callable[[Path, Contents], None]
    read_index: Callable[[Path], np.ndarray]  # raises ValueError for a damaged file
    as_stored: Callable[[ImageRecord, int], ImageRecord] = _as_it_is
    read_labels: Callable[[Path], np.ndarray] | None = None

    @property
    def is_one_file(self) -> bool:
        """A file with labels is a dataset for other programs, so it has all rows, in order."""
        return self.read_labels is not None


def _write(path: Path, contents: Contents) -> None:
    index = np.empty((len(contents.keys), INDEX_COLUMNS), "<i8")
    index[:, NAME:] = contents.keys
    with path.open("wb") as file:
        for row, sample in enumerate(contents.samples):
            index[row, :COLUMNS] = file.tell(), *sample.record()[1:]
            file.write(sample.data.data)
            file.write(bytes(-sample.data.size % _ALIGNMENT))
        index = index[: row + 1]
        file.write(index.data)
        file.write(_FOOTER.pack(_MAGIC, _LAYOUT, len(index)))


def _read_index(path: Path) -> np.ndarray:
    footer_start = path.stat().st_size - _FOOTER.size
    if footer_start < 0:
        raise ValueError("it is cut off")
    with path.open("rb") as file:
        file.seek(footer_start)
        magic, version, count = _FOOTER.unpack(file.read())
        if (magic, version) != (_MAGIC, _LAYOUT):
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


PACK = Container(".pack", ".pack", _write, _read_index)


def add_segment(
    folder: Path,
    container: Container,
    contents: Contents,
    is_unfinished: Callable[[], bool] = lambda: False,
) -> Path:
    """`is_unfinished` is asked once it is written: whether it is only to be copied from."""

    def write(path: Path) -> str | None:
        container.write(path, contents)
        return None if is_unfinished() else f"{key_of(container.read_index(path)):016x}"

    return add_file(folder, container.suffix, write)


def index_of(path: Path, container: Container) -> np.ndarray:
    """The index of the segment `path`. Raises Damaged."""
    found = path.stat()
    return _checked_index(path, container, (found.st_size, found.st_ctime_ns))


@lru_cache(maxsize=1024)
def _checked_index(path: Path, container: Container, size_and_time: tuple[int, int]) -> np.ndarray:
    try:
        index = container.read_index(path)
    except ValueError as error:
        raise DamagedFileError(path, str(error)) from None
    if checksum_in_name(path) and not path.name.startswith(f"{key_of(index):016x}"):
        raise DamagedFileError(path, "the checksum of its index does not match")
    return index


def set_aside(damage: DamagedFileError) -> None:
    """Take a segment out of its store. It is kept, since its source files may be gone."""
    aside = damage.path.with_name(f"{damage.path.name}.damaged")
    try:
        damage.path.replace(aside)
    except FileNotFoundError:  # another process found it too
        return
    except OSError as error:
        raise InputError(
            f"{damage}, and it cannot be replaced: {error.strerror}. Set loader.cache_dir to a "
            "writable folder."
        ) from None
    log.warning(f"{damage}, so it is packed again. The old one is {aside.name}, to be deleted.")
