"""The index of a shard: a file, such as a tar or Parquet file, that holds many images.

It is built once, and kept in the cache. It says where each image's bytes lie, so that they are
read in place. A compressed shard has no such places, so its images are copied out, once.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from cltoolkit.base import files, heartbeat, privacy
from cltoolkit.base.console import warn_once
from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.base.threads import in_order
from cltoolkit.data.images.decoding import Encoding, read_bytes
from cltoolkit.data.images.records import COLUMNS
from cltoolkit.data.store import checksummed
from cltoolkit.data.store.checksummed import Checksummed, DamagedFileError
from cltoolkit.data.store.mapping import map_file

_THREADS = 16
_AS_IT_IS = Encoding("jpeg")
_LARGER_DISK = "Point loader.cache_dir (cache_dir in Python) at a larger disk that you can write."

Keep = Callable[[bytes], int]  # copies an image out, and returns its offset in the copy


class Compressed(Exception):
    """A shard's images do not lie in it as they are."""


class Unlabelled(InputError):
    """A sample has no label."""


class Contents(NamedTuple):
    """What a scan finds in a shard, with one entry for each sample."""

    titles: list[str]  # for messages, such as "member 001.jpg"
    spans: list[tuple[int, int]]  # the offset and size of its image
    labels: Sequence[int] | Sequence[str]
    classes: list[str] | None = None  # the names of numbered labels, if the shard lists them


class Format(Protocol):
    """A kind of shard, and the fields to read from it.

    Its repr is part of the source's identity, which stored runs rely on.
    """

    def scan(self, path: Path, keep: Keep | None) -> Contents:
        """With `keep`, the spans are those that it returns. Without, it may raise Compressed."""


class Index(NamedTuple):
    file: Path  # that holds the images: the shard, or the copy
    checksum: str | None  # of `file`
    records: np.ndarray  # [N, COLUMNS], with offsets in `file` for addresses
    labels: np.ndarray
    classes: list[str] | None
    skipped: list[str]  # the titles of unreadable images, which have no row


@dataclass(frozen=True)
class Indexer:
    """Opens the indexes in `folder`."""

    folder: Path
    format: Format
    channels: int
    skip_bad: bool

    def open(self, shard: Path) -> Index:
        try:
            found = shard.stat()
        except OSError as error:
            raise InputError(f"{shard} cannot be read: {error.strerror}. Check the path.") from None
        state = found.st_size, found.st_mtime_ns
        key = key_of(str(shard), str(self.format), self.channels, *state)
        path = self.folder / f"index_{key:016x}.json"
        index = self._stored(path)
        if index is None or index.metadata["ctime"] != found.st_ctime_ns:
            index = self._refreshed(shard, found.st_ctime_ns, path)
        metadata = index.metadata
        file = self.folder / metadata["copy"] if metadata["copy"] else shard
        return Index(
            file=file,
            checksum=checksummed.checksum_in_name(file)
            if metadata["copy"]
            else metadata["checksum"],
            records=index.arrays["records"],
            labels=index.arrays["labels"],
            classes=metadata["classes"],
            skipped=metadata["skipped"],
        )

    def _stored(self, path: Path) -> Checksummed | None:
        with suppress(OSError, DamagedFileError):
            index = checksummed.read(path)
            copy = index.metadata["copy"]
            is_whole = not copy or (self.folder / copy).stat().st_size == index.metadata["bytes"]
            if is_whole and (self.skip_bad or not index.metadata["skipped"]):
                return index
        return None

    def _refreshed(self, shard: Path, ctime: int, path: Path) -> Checksummed:
        index = None
        try:
            with files.locked(self.folder / "lock"):
                index = self._stored(path)
                if index is None or index.metadata["ctime"] != ctime:
                    files.remove_partial_files(self.folder)
                    index = self._current(shard, index)
                    index.metadata["ctime"] = ctime
                    checksummed.write(path, *index)
        except OSError as error:
            index = index or self._current(shard, self._stored(path))
            warn_once(
                f"{self.folder} cannot be written ({error.strerror}), so shards are read whole at "
                "each start. Set loader.cache_dir (cache_dir in Python) to a writable folder."
            )
        return index

    def _current(self, shard: Path, earlier: Checksummed | None) -> Checksummed:
        """chmod, chown and links change a file's ctime as a rewrite does. Only its bytes tell."""
        try:
            checksum = checksummed.checksum_of(shard)
        except OSError as error:
            raise InputError(f"{shard} cannot be read: {error.strerror}. Check the path.") from None
        if earlier is not None and earlier.metadata["checksum"] == checksum:
            return earlier
        try:
            file = shard
            contents = self.format.scan(shard, None)
        except Compressed:
            file, contents = self._copy_out(shard)
        labels, classes = _numbered(contents)
        records = self._records(shard, file, contents)
        is_good = records.any(axis=1)
        metadata: dict[str, Any] = {
            "shard": str(shard),
            "checksum": checksum,
            "copy": None if file == shard else file.name,
            "bytes": file.stat().st_size,
            "classes": classes,
            "skipped": [contents.titles[row] for row in np.flatnonzero(~is_good)],
        }
        return Checksummed(metadata, {"records": records[is_good], "labels": labels[is_good]})

    def _copy_out(self, shard: Path) -> tuple[Path, Contents]:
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

        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            checksummed.check_space(self.folder, shard.stat().st_size, _LARGER_DISK)
            warn_once(
                f"Shards in {shard.parent} are compressed, so their images are copied once into "
                f"{self.folder}. Uncompressed shards are read in place."
            )
            return checksummed.add_file(self.folder, ".copy", write), scans[0]
        except OSError as error:
            raise InputError(
                f"{shard} is compressed, and its images cannot be copied into {self.folder}: "
                f"{error.strerror}. {_LARGER_DISK}"
            ) from None

    def _records(self, shard: Path, file: Path, contents: Contents) -> np.ndarray:
        """Decode every image once, as packing does. A skipped one gets a row of zeros."""
        data = map_file(file)

        def record(row: int) -> tuple[int, ...]:
            offset, size = contents.spans[row]
            image = data[offset : offset + size].tobytes()
            title = f"{shard}, {contents.titles[row]},"
            try:
                sample = read_bytes(image, title, self.channels, _AS_IT_IS)
            except InputError:
                if not self.skip_bad:
                    raise
                return (0,) * COLUMNS
            return offset, size, *sample[1:]

        records = np.empty((len(contents.spans), COLUMNS), "<i8")
        threads = min(_THREADS, os.cpu_count() or 1)
        for row, found in enumerate(in_order(record, range(len(records)), threads)):
            records[row] = found
            heartbeat.beat()
        return records


def _numbered(contents: Contents) -> tuple[np.ndarray, list[str] | None]:
    """Labels that are names are numbered in sorted order, as class folders are."""
    if not any(isinstance(label, str) for label in contents.labels):
        return np.array(contents.labels, "<i8"), contents.classes
    names, labels = np.unique(np.array(contents.labels, object), return_inverse=True)
    return labels.astype("<i8"), names.tolist()
