"""Manifests: each finds the rows of one state of a source in a store's segments."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cltoolkit.data.file_names import FileNames
from cltoolkit.data.store import checksummed
from cltoolkit.data.store.checksummed import DamagedFileError
from cltoolkit.data.store.reader import Store


@dataclass(frozen=True)
class Manifest:
    """A `view_*.json` file, and its arrays.

    They are `table`, `keys` (each row's name and version, [N, 2]) and `digests`, then `labels` and
    the file names if the source has them. Those that 0.1 wrote have no `digests`.
    """

    path: Path
    metadata: dict[str, Any]
    arrays: dict[str, np.ndarray]

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        """Raises FileNotFoundError or DamagedFileError. It checks the segments' sizes."""
        manifest = cls(path, *checksummed.read(path))
        manifest.check_sizes()
        return manifest

    def check_sizes(self) -> None:
        for path, size in zip(self.segments, self.metadata["segments"].values(), strict=True):
            try:
                found = path.stat().st_size
            except FileNotFoundError:
                raise DamagedFileError(path, "it is missing") from None
            if found != size:
                raise DamagedFileError(path, f"it has {found:,} bytes, not {size:,}")

    def __len__(self) -> int:
        return len(self.arrays["table"])

    @property
    def segments(self) -> list[Path]:
        return [self.path.parent / name for name in self.metadata["segments"]]

    def store(self) -> Store:
        checksums = [checksummed.checksum_in_name(path) for path in self.segments]
        return Store(self.segments, self.arrays["table"], checksums)

    def name(self, row: int) -> str:
        """Return the path of the row's file below the source's root, or else the row's number."""
        if "names" not in self.arrays:
            return str(row)
        return FileNames(Path(), self.arrays["names"], self.arrays["name_ends"]).name(row)


def manifest_paths(folder: Path) -> list[Path]:
    """Oldest first. Those of format 1 are named otherwise, and are not read."""
    return sorted(folder.glob("view_*.json"), key=lambda path: path.stat().st_mtime_ns)
