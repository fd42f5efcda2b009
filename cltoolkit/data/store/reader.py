"""A store, opened for reading: mapped files, and a table that finds each row in them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cltoolkit.data.images.records import ADDRESS, BYTES, COLUMNS, ImageRecord
from cltoolkit.data.store.checksummed import checksum_of
from cltoolkit.data.store.mapping import map_file, read_ahead

SEGMENT = COLUMNS  # a table row is a record with an offset for its address, then its segment


class Store:
    can_be_packed_again = False  # its source is at hand, and its files are ours
    _exceeds_memory = False

    def __init__(
        self,
        paths: Sequence[Path],
        table: np.ndarray,
        checksums: Sequence[str | None] = (),
        view: Path | None = None,
    ) -> None:
        self.paths = list(paths)
        self.table = table
        self.checksums = checksums or [None] * len(self.paths)
        self.view = view
        self._segments = [map_file(path) for path in self.paths]
        self._addresses = np.array([segment.ctypes.data for segment in self._segments])
        self.size_in_bytes = sum(segment.size for segment in self._segments)

    def __reduce__(self) -> tuple[Any, ...]:
        """Addresses mean nothing in another process, which maps the files for itself."""
        return Store, (self.paths, self.table, self.checksums, self.view)

    def fit_to(self, memory: int) -> None:
        """Read ahead if the page cache cannot be counted on, in a job with `memory` bytes."""
        self._exceeds_memory = self.size_in_bytes > memory // 2

    def records(self, rows: np.ndarray) -> np.ndarray:
        table = self.table[rows]
        table[:, ADDRESS] += self._addresses[table[:, SEGMENT]]
        if self._exceeds_memory:
            read_ahead(table[:, ADDRESS], table[:, BYTES])
        return table[:, :COLUMNS]

    def sample(self, row: int) -> ImageRecord:
        offset, size, *metadata, segment = self.table[row].tolist()
        return ImageRecord(self._segments[segment][offset : offset + size], *metadata)

    def ticket(self, row: int) -> "Ticket":
        *record, segment = self.table[row].tolist()
        return Ticket(os.fspath(self.paths[segment]), record)

    def damaged_files(self) -> list[Path]:
        """Those that do not match their checksums. This reads all of the store."""
        return [
            path
            for path, checksum in zip(self.paths, self.checksums, strict=False)
            if checksum is not None and checksum_of(path) != checksum
        ]


class Ticket(NamedTuple):
    """What another process needs to read one sample, with nothing to keep open."""

    path: str
    record: list[int]

    def read(self) -> ImageRecord:
        offset, size, *metadata = self.record
        return ImageRecord(np.fromfile(self.path, np.uint8, size, offset=offset), *metadata)
