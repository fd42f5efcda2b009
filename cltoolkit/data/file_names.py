"""A long list of file names, held so that forked workers never copy it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from cltoolkit.base.keys import key_of


@dataclass(frozen=True, eq=False)
class FileNames:
    root: Path
    text: np.ndarray  # the bytes of all names, end to end
    ends: np.ndarray  # [N + 1], offsets in `text`

    @classmethod
    def of(cls, root: Path, names: Sequence[str]) -> "FileNames":
        encoded = [os.fsencode(name) for name in names]
        text = np.frombuffer(b"".join(encoded), np.uint8)
        return cls(root, text, np.cumsum([0, *map(len, encoded)]))

    def __len__(self) -> int:
        return len(self.ends) - 1

    def name(self, row: int) -> str:
        return os.fsdecode(self.text[self.ends[row] : self.ends[row + 1]].tobytes())

    def path(self, row: int) -> Path:
        return self.root / self.name(row)

    def keys(self) -> np.ndarray:
        """Return a key of each name."""
        return np.array([key_of(self.name(row)) for row in range(len(self))], np.int64)

    @cached_property
    def key(self) -> int:
        """A key of all names."""
        return key_of(self.text, self.ends)

    @cached_property
    def are_below_root(self) -> bool:
        """Whether no name is absolute, or leads upwards."""
        return b"../" not in self.text.tobytes() and ord("/") not in self.text[self.ends[:-1]]
