"""The source for image files: class folders, file lists and the published layouts."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cltoolkit import distributed
from cltoolkit.base import heartbeat
from cltoolkit.base.keys import key_of
from cltoolkit.data.images.decoding import Encoding, read_file
from cltoolkit.data.images.records import RAW, ImageRecord
from cltoolkit.data.source import Source, Survey

_STAT_THREADS = 16  # a shared filesystem answers many requests at once
_STAT_BLOCK = 4096


class FileTicket(NamedTuple):
    path: Path
    channels: int
    encoding: Encoding

    def read(self) -> ImageRecord:
        return read_file(self.path, self.channels, self.encoding, once=True)


class _Look(NamedTuple):
    """What one stat of every file showed."""

    fingerprint: int
    digest: int
    stat: np.ndarray | None  # only on the rank that looked


class ImageFiles(Source):
    """Image files below `root`. The names are two arrays, so forked workers never copy them."""

    lies_in_files = True
    # A stat is slow on a shared filesystem. So one look serves skip_bad, the fingerprint and the
    # next opening of the store, in whichever order they come. A later opening looks again.
    _unused_look: _Look | None = None

    def __init__(self, root: Path, names: Sequence[str], channels: int = 3) -> None:
        super().__init__(len(names))
        self.root = root
        self.channels = channels
        encoded = [os.fsencode(name) for name in names]
        self._names = np.frombuffer(b"".join(encoded), np.uint8)
        self._ends = np.cumsum([0, *map(len, encoded)])

    def __getstate__(self) -> dict[str, Any]:
        """A queued job starts long after the look."""
        return vars(self) | {"_unused_look": None}

    def name(self, row: int) -> str:
        return os.fsdecode(self._names[self._ends[row] : self._ends[row + 1]].tobytes())

    def path(self, row: int) -> Path:
        return self.root / self.name(row)

    @cached_property
    def identity(self) -> int:
        return key_of(self.root.name, self._names, self._ends, self.channels)

    @cached_property
    def fingerprint(self) -> int:
        """Names and sizes. Times are left out, so that a copy of the folder is the same data."""
        self._unused_look = self._unused_look or self._look()
        return self._unused_look.fingerprint

    def survey(self) -> Survey:
        look = self._unused_look or self._look()
        self._unused_look = None
        vars(self).setdefault("fingerprint", look.fingerprint)
        stat = look.stat
        return Survey(look.digest, cache(self.stamps) if stat is None else lambda: stat[:, 1:])

    def without(
        self, find_bad: Callable[[np.ndarray], list[int]]
    ) -> tuple["ImageFiles", list[int]]:
        """The source of the good rows, and the others, which one rank finds from `stat()`."""
        stat = None

        @cache
        def rest(bad: tuple[int, ...]) -> ImageFiles:
            if not bad:
                return self
            good = np.delete(np.arange(self.size), bad).tolist()
            return ImageFiles(self.root, [self.name(row) for row in good], self.channels)

        def look() -> tuple[list[int], tuple[int, int]]:
            nonlocal stat
            bad = find_bad(stat := self.stat())
            stat = np.delete(stat, bad, axis=0)
            return bad, rest(tuple(bad))._summary(stat)

        bad, (fingerprint, digest) = distributed.once(f"bad/{self._place}", look)
        source = rest(tuple(bad))
        source._unused_look = _Look(fingerprint, digest, stat)
        return source, bad

    @property
    def _place(self) -> int:
        return key_of(str(self.root), self.identity)

    def _look(self) -> _Look:
        stat = None

        def look() -> tuple[int, int]:
            nonlocal stat
            stat = self.stat()
            return self._summary(stat)

        fingerprint, digest = distributed.once(f"stat/{self._place}", look)
        return _Look(fingerprint, digest, stat)

    def _summary(self, stat: np.ndarray) -> tuple[int, int]:
        """The fingerprint, and the digest of the stamps."""
        return key_of(self._names, self._ends, self.channels, stat[:, 0]), key_of(stat[:, 1:])

    def stat(self) -> np.ndarray:
        """Each file's size, a key of its name, and a key of its name, size and times: [N, 3]."""

        def look(start: int) -> np.ndarray:
            rows = []
            for row in range(start, min(start + _STAT_BLOCK, self.size)):
                name = self.name(row)
                try:
                    found = os.stat(os.path.join(self.root, name))
                    state = found.st_size, found.st_mtime_ns, found.st_ctime_ns
                except OSError:  # reading it gives the error, with the remedy
                    state = 0, 0, 0
                rows.append((state[0], key_of(name), key_of(f"{name}{state}")))
            heartbeat.beat()
            return np.array(rows)

        with ThreadPoolExecutor(_STAT_THREADS) as pool:
            return np.concatenate(list(pool.map(look, range(0, self.size, _STAT_BLOCK))))

    def sample(self, row: int) -> ImageRecord:
        return read_file(self.path(row), self.channels, Encoding("raw"))

    def ticket(self, row: int, encoding: Encoding) -> FileTicket:
        return FileTicket(self.path(row), self.channels, encoding)

    @property
    def title(self) -> str:  # type: ignore[override]
        return str(self.root)

    @property
    def origin(self) -> tuple[str, int]:
        return str(self.root), self.channels

    def stored(self, row: int, encoding: Encoding) -> ImageRecord:
        return read_file(self.path(row), self.channels, encoding)

    def stamps(self) -> np.ndarray:
        return self.stat()[:, 1:]

    def is_stored_as(self, row: int, earlier: ImageRecord, encoding: Encoding) -> bool:
        with suppress(OSError):  # reading it as an image gives the error, with the remedy
            if earlier.kind != RAW and self.path(row).read_bytes() == earlier.data.tobytes():
                return True
        return super().is_stored_as(row, earlier, encoding)

    @cached_property
    def is_below_root(self) -> bool:
        """Whether no name is absolute, or leads upwards."""
        return b"../" not in self._names.tobytes() and ord("/") not in self._names[self._ends[:-1]]

    def files(self) -> Iterable[Path]:
        return map(self.path, range(self.size))

    def file_names(self) -> dict[str, np.ndarray]:
        return {"names": self._names, "name_ends": self._ends}

    def has_lost(self, name: str) -> bool:
        return not os.path.exists(self.root / name)
