"""Views: each finds the rows of one state of a source in a store's segments, and has its labels."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cltoolkit.data.images.records import ADDRESS, COLUMNS
from cltoolkit.data.store import checksummed
from cltoolkit.data.store.checksummed import DamagedFileError
from cltoolkit.data.store.mapping import map_file
from cltoolkit.data.store.reader import SEGMENT, Store
from cltoolkit.data.store.segments import Container, index_of


@dataclass(frozen=True)
class Manifest:
    """Its arrays are `table` and `keys`, then `labels` and the file names if the source has them.

    `keys` is each row's name and stamp, [N, 2].
    """

    path: Path
    metadata: dict[str, Any]
    arrays: dict[str, np.ndarray]

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        """Raises FileNotFoundError, or Damaged. It checks the segments' sizes, and reads none."""
        view = cls(path, *checksummed.read(path))
        view.check_sizes()
        return view

    def check_sizes(self) -> None:
        _check_sizes(self.path.parent, self.metadata["segments"])

    def __len__(self) -> int:
        return len(self.arrays["table"])

    @property
    def segments(self) -> list[Path]:
        return [self.path.parent / name for name in self.metadata["segments"]]

    def store(self) -> Store:
        checksums = [checksummed.checksum_in_name(path) for path in self.segments]
        labelled = self.path if "labels" in self.arrays else None
        return Store(self.segments, self.arrays["table"], checksums, labelled)

    def name(self, row: int) -> str:
        """The path of the row's file below the source's root, or its number if it has none."""
        if "names" not in self.arrays:
            return str(row)
        start, end = self.arrays["name_ends"][row : row + 2]
        return os.fsdecode(self.arrays["names"][start:end].tobytes())


def manifest_paths(folder: Path) -> list[Path]:
    """Oldest first. Those of format 1 are named otherwise."""
    return sorted(folder.glob("view_*.json"), key=lambda path: path.stat().st_mtime_ns)


def released_store(path: Path, container: Container) -> Store | None:
    """The store behind a view of format 1, if it is whole.

    Its table has no checksum, so each row is looked up in its segment's own index.
    """
    try:
        listed = json.loads(path.read_text())
        _check_sizes(path.parent, listed["segments"])
        segments = [path.parent / name for name in listed["segments"]]
        table = map_file(path.with_suffix(".table")).view("<i8").reshape(-1, COLUMNS + 1)
        confirmed = 0
        for number, segment in enumerate(segments):
            rows = table[table[:, SEGMENT] == number, :COLUMNS]
            index = index_of(segment, container)
            index = index[np.argsort(index[:, ADDRESS])]
            found = index[index[:, ADDRESS].searchsorted(rows[:, ADDRESS]), :COLUMNS]
            confirmed += (found == rows).all(axis=1).sum()
        is_whole = table.nbytes == listed["bytes"] and confirmed == len(table)
    except (FileNotFoundError, IndexError, KeyError, TypeError, ValueError):
        return None
    return Store(segments, table) if is_whole else None


def _check_sizes(folder: Path, sizes: dict[str, int]) -> None:
    for name, size in dict(sizes).items():
        try:
            found = (folder / name).stat().st_size
        except FileNotFoundError:
            raise DamagedFileError(folder / name, "it is missing") from None
        if found != size:
            raise DamagedFileError(folder / name, f"it has {found:,} bytes, not {size:,}")
