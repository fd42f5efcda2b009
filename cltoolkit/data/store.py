"""A store, opened for reading: mapped segments, and a table that finds each row in them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from cltoolkit.data.mapping import map_file, read_ahead
from cltoolkit.data.records import ADDRESS, BYTES, COLUMNS, Sample

SEGMENT = COLUMNS  # a table row is a record with an offset for its address, then its segment


class Store:
    def __init__(self, paths: Sequence[Path], table: np.ndarray) -> None:
        self.paths, self.table = list(paths), table
        self._segments = [map_file(path) for path in self.paths]
        self._addresses = np.array([segment.ctypes.data for segment in self._segments])
        self.size_in_bytes = sum(segment.size for segment in self._segments)
        self._exceeds_memory = self.size_in_bytes > psutil.virtual_memory().total // 2

    def records(self, rows: np.ndarray) -> np.ndarray:
        table = self.table[rows]
        table[:, ADDRESS] += self._addresses[table[:, SEGMENT]]
        if self._exceeds_memory:
            read_ahead(table[:, ADDRESS], table[:, BYTES])
        return table[:, :COLUMNS]

    def sample(self, row: int) -> Sample:
        offset, size, *facts, segment = self.table[row].tolist()
        return Sample(self._segments[segment][offset : offset + size], *facts)

    def ticket(self, row: int) -> "Ticket":
        *record, segment = self.table[row].tolist()
        return Ticket(os.fspath(self.paths[segment]), record)


class Ticket(NamedTuple):
    """What another process needs to read one sample, with nothing to keep open."""

    path: str
    record: list[int]

    def read(self) -> Sample:
        offset, size, *facts = self.record
        return Sample(np.fromfile(self.path, np.uint8, size, offset=offset), *facts)
