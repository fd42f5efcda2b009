"""The index of a shard: a file, such as a tar or Parquet file, that holds many images.

It is built once, and kept in the cache. It says where each image's bytes lie, so that they are
read in place. A compressed shard has no such places, so its images are copied out, once.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from cltoolkit.base import files, privacy, stopping
from cltoolkit.base.console import warn_once
from cltoolkit.base.errors import InputError, explained
from cltoolkit.base.keys import key_of
from cltoolkit.base.threads import in_order
from cltoolkit.data.digests import file_digest
from cltoolkit.data.images.decoding import Encoding, ImageFile, checked
from cltoolkit.data.images.records import COLUMNS
from cltoolkit.data.labels import Labels
from cltoolkit.data.locations import File, title_of
from cltoolkit.data.store import checksummed
from cltoolkit.data.store.checksummed import Checksummed, DamagedFileError
from cltoolkit.data.store.mapping import map_file

_THREADS = 16
_AS_IT_IS = Encoding("jpeg")
_LARGER_DISK = "Point loader.cache_dir (cache_dir in Python) at a larger disk that you can write."

Keep = Callable[[bytes], int]  # copies an image out, and returns its offset in the copy


class Compressed(Exception):
    """A shard's images do not lie in it as they are."""


class Contents(NamedTuple):
    """What a scan finds in a shard, with one entry for each sample."""

    titles: list[str]  # for messages, such as "member 001.jpg"
    spans: list[tuple[int, int]]  # the offset and size of its image
    labels: Labels


class Format(Protocol):
    """A kind of shard, and the fields to read from it. Its repr is part of the samples' ids."""

    suffixes: ClassVar[tuple[str, ...]]

    def scan(self, path: Path, keep: Keep | None) -> Contents:
        """With `keep`, the spans are those that it returns. Without, it may raise Compressed."""


class Index(NamedTuple):
    file: Path  # that holds the images: the shard, or the copy
    checksum: str | None  # of `file`
    records: np.ndarray  # [N, COLUMNS], with offsets in `file` for addresses
    digests: np.ndarray
    labels: Labels
    skipped: list[str]  # the titles of unreadable images, which have no row


@dataclass(frozen=True)
class Indexer:
    """Opens the indexes in a cache folder. Each is named by its shard's checksum."""

    cache: Path
    format: Format
    channels: int
    skip_bad: bool

    def open(self, shard: File, local: Path) -> Index:
        """`local` is the shard itself, or its download."""
        checksum = file_digest(local, cache_dir=self.cache)
        # A folder, and so a lock, for each dataset: no job waits for another's.
        home = key_of(
            title_of(shard).rpartition("/")[0], *([] if shard == local else [os.geteuid()])
        )
        folder = self.cache / "indexes" / f"v{checksummed.FORMAT}" / f"{home:016x}"
        path = folder / f"index_{key_of(checksum, str(self.format), self.channels):016x}.json"
        metadata, arrays = self._stored(path) or self._built(local, path)
        file = folder / metadata["copy"] if metadata["copy"] else local
        classes = metadata["classes"]
        return Index(
            file=file,
            checksum=checksummed.checksum_in_name(file) if metadata["copy"] else checksum,
            records=arrays["records"],
            digests=arrays["digests"],
            labels=Labels(arrays["labels"], None if classes is None else tuple(classes)),
            skipped=metadata["skipped"],
        )

    def _stored(self, path: Path) -> Checksummed | None:
        with suppress(OSError, DamagedFileError):
            index = checksummed.read(path)
            copy = index.metadata["copy"]
            is_whole = not copy or (path.parent / copy).stat().st_size == index.metadata["bytes"]
            if is_whole and (self.skip_bad or not index.metadata["skipped"]):
                return index
        return None

    def _built(self, shard: Path, path: Path) -> Checksummed:
        folder = path.parent
        index = None
        try:
            with files.locked(folder / "lock"):
                if (index := self._stored(path)) is None:
                    privacy.narrow(folder, [shard])  # it holds the labels
                    files.remove_partial_files(folder)
                    index = self._scanned(shard, folder)
                    checksummed.write(path, *index)
        except OSError as error:
            index = index or self._scanned(shard, folder)
            warn_once(
                f"{folder} cannot be written ({error.strerror}), so shards are read whole at "
                "each start. Set loader.cache_dir (cache_dir in Python) to a writable folder."
            )
        return index

    def _scanned(self, shard: Path, folder: Path) -> Checksummed:
        try:
            file = shard
            contents = self.format.scan(shard, None)
        except Compressed:
            file, contents = self._copy_out(shard, folder)
        table = self._check_images(shard, file, contents)
        is_good = table.any(axis=1)
        metadata: dict[str, Any] = {
            "copy": None if file == shard else file.name,
            "bytes": file.stat().st_size,
            "classes": contents.labels.classes,
            "skipped": [contents.titles[row] for row in np.flatnonzero(~is_good)],
        }
        arrays = {
            "records": table[is_good, :COLUMNS],
            "digests": table[is_good, COLUMNS],
            "labels": contents.labels.values[is_good].astype("<i8"),
        }
        return Checksummed(metadata, arrays)

    def _copy_out(self, shard: Path, folder: Path) -> tuple[Path, Contents]:
        scans: list[Contents] = []

        def write(path: Path) -> str:
            with path.open("wb") as file:
                privacy.narrow(path, [shard])

                def keep(image: bytes) -> int:
                    offset = file.tell()
                    file.write(image)
                    return offset

                scans.append(self.format.scan(shard, keep))
            return "images"

        problem = f"{shard} is compressed, and its images cannot be copied into {folder}"
        with explained(problem, _LARGER_DISK):
            folder.mkdir(parents=True, exist_ok=True)
            checksummed.check_space(folder, shard.stat().st_size, _LARGER_DISK)
            warn_once(
                f"Some shards are compressed, so their images are copied once into {folder}. "
                "Uncompressed shards are read in place."
            )
            return checksummed.add_file(folder, ".copy", write), scans[0]

    def _check_images(self, shard: Path, file: Path, contents: Contents) -> np.ndarray:
        """Decode every image once. Returns each one's record and digest, or zeros if skipped."""
        data = map_file(file)

        def row_of(row: int) -> tuple[int, ...]:
            offset, size = contents.spans[row]
            title = f"{shard}, {contents.titles[row]},"
            image = ImageFile(data[offset : offset + size].tobytes(), title, self.channels)
            try:
                record = checked(image, _AS_IT_IS)
            except InputError:
                if not self.skip_bad:
                    raise
                return (0,) * (COLUMNS + 1)
            return offset, size, *record[1:], key_of(image.data)

        table = np.empty((len(contents.spans), COLUMNS + 1), "<i8")
        threads = min(_THREADS, os.cpu_count() or 1)
        for row, found in enumerate(in_order(row_of, range(len(table)), threads)):
            table[row] = found
            stopping.check()
        return table
