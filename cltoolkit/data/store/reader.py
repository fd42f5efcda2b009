"""A store, opened for reading: mapped files, and a table that finds each row in them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cltoolkit.base import files
from cltoolkit.data.images.decoding import Encoding
from cltoolkit.data.images.records import ADDRESS, BYTES, CHANNELS, COLUMNS, ImageRecord
from cltoolkit.data.source import Packable, Sample
from cltoolkit.data.store.mapping import map_file, read_ahead

SEGMENT = COLUMNS  # a table row is a record with an offset for its address, then its segment


class Store:
    can_be_packed_again = False  # its source is at hand, and its files are ours
    _exceeds_memory = False

    def __init__(
        self, paths: Sequence[Path], table: np.ndarray, checksums: Sequence[str | None] = ()
    ) -> None:
        self.paths = list(paths)
        self.table = table
        self.checksums = checksums or [None] * len(self.paths)
        self._segments = [map_file(path) for path in self.paths]
        self._addresses = np.array([segment.ctypes.data for segment in self._segments])
        self.size_in_bytes = sum(segment.size for segment in self._segments)

    def __reduce__(self) -> tuple[Any, ...]:
        """Addresses mean nothing in another process, which maps the files for itself."""
        return Store, (self.paths, self.table, self.checksums)

    def fit_to(self, memory: int) -> None:
        """Read ahead if the page cache cannot be counted on, in a job with `memory` bytes."""
        self._exceeds_memory = self.size_in_bytes > memory // 2

    def records(self, rows: np.ndarray) -> np.ndarray:
        table = self.table[rows]
        table[:, ADDRESS] += self._addresses[table[:, SEGMENT]]
        if self._exceeds_memory:
            read_ahead(table[:, ADDRESS], table[:, BYTES])
        return table[:, :COLUMNS]

    def __getitem__(self, row: int) -> Sample:
        offset, size, *metadata, segment = self.table[row].tolist()
        return Sample(ImageRecord(self._segments[segment][offset : offset + size], *metadata))

    def damaged_files(self) -> list[Path]:
        """Return those that do not match their checksums. This reads all of the store."""
        return [
            path
            for path, checksum in zip(self.paths, self.checksums, strict=False)
            if checksum is not None and files.checksum_of(path) != checksum
        ]


class SelfStored(Packable):
    """Images whose own files serve as their store."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.channels = int(store.table[0, CHANNELS]) if len(store.table) else 3

    def __len__(self) -> int:
        return len(self.store.table)

    def read_image(self, row: int) -> Any:
        return self.store[row].x

    def is_read_in_place(self, encoding: Encoding) -> bool:
        """Whether its files serve a loader that asks for `encoding`. If not, it is packed."""
        return True
