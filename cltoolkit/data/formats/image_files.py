"""The source for image files: class folders, file lists and the published layouts."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cltoolkit import distributed
from cltoolkit.base import stopping
from cltoolkit.base.keys import key_of
from cltoolkit.base.threads import in_order
from cltoolkit.data import digests
from cltoolkit.data.file_names import FileNames
from cltoolkit.data.images.decoding import ImageFile
from cltoolkit.data.source import Packable, Provenance, Sample

_THREADS = 16  # a shared filesystem answers many requests at once
_STAT_BLOCK = 4096
_READ_BLOCK = 32
_SIZE, _STAMP = range(2)


class _Scan(NamedTuple):
    """The files as they were at one time."""

    digests: np.ndarray
    stat: np.ndarray | None  # [N, 2], each size and stamp, on a rank that has looked itself


class ImageFiles(Packable):
    # A stat is slow on a shared filesystem. So one scan serves skip_bad, the digests and the first
    # loader, in whichever order they come.
    _last_scan: _Scan | None = None
    _cached_attributes = ("_content_key", "_last_scan")

    def __init__(self, names: FileNames, channels: int = 3, cache_dir: Any = None) -> None:
        self.names = names
        self.channels = channels
        self._cache_dir = cache_dir

    def __len__(self) -> int:
        return len(self.names)

    def __getstate__(self) -> dict[str, Any]:
        """A queued job starts long after the scan."""
        return {k: v for k, v in vars(self).items() if k not in self._cached_attributes}

    def read_image(self, row: int) -> bytes:
        return self[row].x.data

    def __getitem__(self, row: int) -> Sample:
        return Sample(ImageFile.read(self.names.path(row), self.channels))

    def _images(self, rows: Sequence[int], threads: int) -> Iterator[ImageFile]:
        def read(start: int) -> list[ImageFile]:
            return [self[row].x for row in rows[start : start + _READ_BLOCK]]

        for images in in_order(read, range(0, len(rows), _READ_BLOCK), threads):
            yield from images

    def fingerprint(self) -> int:
        return key_of(self.names.key, self._scan.digests)

    def digests(self, rows: np.ndarray) -> np.ndarray:
        return self._scan.digests[rows]

    def without(self, rows: list[int]) -> "ImageFiles":
        kept = np.delete(np.arange(len(self)), rows)
        names = FileNames.of(self.names.root, [self.names.name(row) for row in kept.tolist()])
        rest = ImageFiles(names, self.channels, self._cache_dir)
        stat = self._scan.stat
        rest._last_scan = _Scan(self._scan.digests[kept], None if stat is None else stat[kept])
        return rest

    @property
    def _title(self) -> str:
        return str(self.names.root)

    @cached_property
    def _id_key(self) -> int:
        return key_of(self.names.root.name, self.names.text, self.names.ends, self.channels)

    @property
    def _provenance(self) -> Provenance:
        return Provenance(
            origin=(str(self.names.root), self.channels),
            files=lambda: map(self.names.path, range(len(self))),
            names=self.names,
            legacy_stamps=lambda: self._known_stat()[:, _STAMP],
        )

    def _legacy_fingerprint(self) -> int:
        sizes = self._known_stat()[:, _SIZE]
        return key_of(self.names.text, self.names.ends, self.channels, sizes)

    @property
    def _scan(self) -> _Scan:
        """One rank looks at every file. The others find the digests in the cache."""
        if self._last_scan is None:
            stat = None

            def stamps() -> np.ndarray:
                nonlocal stat
                stat = self._stat() if stat is None else stat
                return stat[:, _STAMP]

            root = self.names.root
            name = f"stat/{key_of(str(root), self.names.key)}"
            state = distributed.once(name, lambda: key_of(stamps()))
            found = digests.cached(root, self.names.key, state, stamps, self._hash, self._cache_dir)
            self._last_scan = _Scan(found, stat)
        return self._last_scan

    def _known_stat(self) -> np.ndarray:
        if self._scan.stat is None:
            self._last_scan = self._scan._replace(stat=self._stat())
        assert self._scan.stat is not None
        return self._scan.stat

    def _stat(self) -> np.ndarray:
        def look(start: int) -> list[tuple[int, int]]:
            rows = []
            for row in range(start, min(start + _STAT_BLOCK, len(self))):
                name = self.names.name(row)
                found = None
                with suppress(OSError):  # reading it gives the error, with the remedy
                    found = os.stat(os.path.join(self.names.root, name))
                rows.append((found.st_size if found else 0, digests.stamp_of(name, found)))
            return rows

        blocks = []
        for block in in_order(look, range(0, len(self), _STAT_BLOCK), _THREADS):
            blocks.append(np.array(block, np.int64))
            stopping.check()
        return np.concatenate(blocks)

    def _hash(self, rows: np.ndarray) -> Iterable[int]:
        def of_block(start: int) -> list[int]:
            return [_digest_of(self.names.path(row)) for row in rows[start : start + _READ_BLOCK]]

        for block in in_order(of_block, range(0, len(rows), _READ_BLOCK), _THREADS):
            yield from block


def _digest_of(path: Path) -> int:
    try:
        return key_of(path.read_bytes())
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return 0  # reading it as an image gives the error, with the remedy
    except OSError:  # it may be readable later, under the same stamp, with any contents
        return key_of(os.urandom(8))
