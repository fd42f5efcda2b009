"""Datasets in shards, read in place. `tar.py` and `parquet.py` are the formats."""

import glob
import json
import logging
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cltoolkit.base import files
from cltoolkit.base.console import progress_bar, say
from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.folders import Location
from cltoolkit.data.formats.shard_index import Format, Index, Indexer
from cltoolkit.data.images.decoding import Encoding, read_bytes
from cltoolkit.data.images.records import ADDRESS, COLUMNS, ImageRecord
from cltoolkit.data.source import Labelling, Source
from cltoolkit.data.store import checksummed
from cltoolkit.data.store.reader import SEGMENT, Store, Ticket

Paths = Location | Iterable[Location]

_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_MAX_SHARDS = 1_000_000


class ShardTicket(NamedTuple):
    """An image in a shard, for a worker to shrink or decode."""

    ticket: Ticket
    encoding: Encoding

    def read(self) -> ImageRecord:
        sample = self.ticket.read()
        return read_bytes(sample.data.tobytes(), self.ticket.path, sample.channels, self.encoding)


class Shards(Source):
    """The shards are its store. It is packed only for a loader that wants other images."""

    lies_in_files = True

    def __init__(self, title: str, indexes: Sequence[Index], reading: str) -> None:
        super().__init__(sum(len(index.records) for index in indexes))
        self.title = title
        self._reading = reading
        table = np.empty((self.size, COLUMNS + 1), np.int64)
        np.concatenate([index.records for index in indexes], out=table[:, :COLUMNS])
        table[:, SEGMENT] = np.arange(len(indexes)).repeat([len(one.records) for one in indexes])
        checksums = [index.checksum for index in indexes]
        self.store: Store = Store([index.file for index in indexes], table, checksums)

    @cached_property
    def identity(self) -> int:
        return key_of(self._reading, self.size, *map(str, self.store.checksums))

    def sample(self, row: int) -> ImageRecord:
        return self.store.sample(row)

    def is_read_in_place(self, encoding: Encoding) -> bool:
        return encoding.store != "raw" and encoding.max_side is None

    def ticket(self, row: int, encoding: Encoding) -> ShardTicket:
        return ShardTicket(self.store.ticket(row), encoding)

    @property
    def origin(self) -> tuple[str, str]:
        return self.title, self._reading

    def stored(self, row: int, encoding: Encoding) -> ImageRecord:
        return self.ticket(row, encoding).read()

    def stamps(self) -> np.ndarray:
        """Offsets differ within a shard, so a key of the shard tells all of its rows apart."""
        offsets = self.store.table[:, ADDRESS]
        shards = self.store.table[:, SEGMENT]
        names = np.array([key_of(str(path)) for path in self.store.paths])
        contents = np.array([key_of(str(checksum)) for checksum in self.store.checksums])
        return np.stack([names[shards] ^ offsets, contents[shards] ^ offsets], axis=1)


def from_shards(
    paths: Paths,
    shard_format: Format,
    suffixes: tuple[str, ...],
    *,
    grey: bool,
    skip_bad: bool,
    cache_dir: Location | None,
) -> Dataset:
    folder = index_folder(cache_dir)
    places = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not places:
        raise InputError("The list of shards is empty. Give their paths, or a glob.")
    shards = [shard for place in places for shard in _expand(place, suffixes, folder)]
    title = str(files.expand(places[0])) + (f" and {len(places) - 1} more" if places[1:] else "")
    channels = 1 if grey else 3
    indexes = []
    with progress_bar() as show:
        for done, shard in enumerate(shards):
            show("Indexing shards", done, len(shards), "")
            # A folder, and so a lock, for each dataset: no job waits for another's.
            own = folder / f"{key_of(str(shard.parent)):016x}"
            indexes.append(Indexer(own, shard_format, channels, skip_bad).open(shard))
    skipped = [
        f"{shard.name}, {sample}"
        for shard, index in zip(shards, indexes, strict=True)
        for sample in index.skipped
    ]
    if skipped:
        examples = "; ".join(skipped[:5])
        say(f"Skipped {len(skipped)} unreadable images in {title}: {examples}", logging.WARNING)
    filled = [pair for pair in zip(shards, indexes, strict=True) if len(pair[1].records)]
    if not filled:
        raise InputError(f"There is no readable image in {title}. Check the path.")
    source = Shards(title, [index for _, index in filled], f"{shard_format} {channels}")
    source.labelling = _labelling(filled)
    return Dataset.of(source, source.labelling.labels, names=source.labelling.classes)


def index_folder(cache_dir: Location | None) -> Path:
    return files.cache_folder(cache_dir) / "indexes" / f"v{checksummed.FORMAT}"


def _labelling(shards: list[tuple[Path, Index]]) -> Labelling:
    """One name has one label in all shards."""
    indexes = [index for _, index in shards]
    first = indexes[0].classes
    if all(index.classes == first for index in indexes):
        labels = np.concatenate([index.labels for index in indexes])
        return Labelling(labels, None if first is None else tuple(first))
    by_kind = {index.classes is None: shard for shard, index in reversed(shards)}
    if len(by_kind) > 1:
        raise InputError(
            f"{by_kind[False]} has names for its classes, and {by_kind[True]} only numbers. Use "
            "one kind of label in all shards."
        )
    names = sorted({name for index in indexes for name in index.classes or ()})
    numbers = {name: number for number, name in enumerate(names)}
    parts = [np.array([numbers[n] for n in one.classes or ()])[one.labels] for one in indexes]
    return Labelling(np.concatenate(parts), tuple(names))


def _expand(place: Location, suffixes: tuple[str, ...], cache: Path) -> list[Path]:
    """The shards that a path, a folder, a glob or a range such as {000..127} names."""
    if re.match(r"[a-z0-9]+://|pipe:", str(place)):
        raise InputError(f"{place} is not a file. Shards are read in place: download them first.")
    path = files.expand(place)
    if path.name.lower().endswith(suffixes) and not re.search(r"[*?[{]", str(path)):
        return [path]
    if path.is_dir():
        found = [one for one in path.iterdir() if is_shard(one.name, suffixes)]
    elif path.exists():
        return [path]
    elif span := _RANGE.search(str(path)):
        numbers = range(int(span[1]), int(span[2]) + 1)
        if not 0 < len(numbers) <= _MAX_SHARDS:
            raise InputError(f"{place} must name from 1 to {_MAX_SHARDS:,} shards. Mend {span[0]}.")
        names = (span.string.replace(span[0], str(n).zfill(len(span[1])), 1) for n in numbers)
        return [shard for name in names for shard in _expand(name, suffixes, cache)]
    else:  # only what the user wrote is a pattern, and not the working folder
        matches = glob.glob(os.path.expanduser(place), recursive=True)
        found = [files.expand(match) for match in matches]
    if not found:
        raise InputError(f"There is no {suffixes[0]} file at {path}. Check the path.")
    found.sort()
    refuse_if_vanished(str(path), found, cache)
    return found


def is_shard(name: str, suffixes: tuple[str, ...]) -> bool:
    return name.lower().endswith(suffixes) and not name.startswith(".")


def refuse_if_vanished(pattern: str, shards: list[Path], cache: Path) -> None:
    """A pattern finds what a purge has left, so all that it has ever found is remembered."""
    memory = cache / f"shards_{key_of(pattern):016x}.json"
    earlier: Any = []
    with suppress(OSError, ValueError):
        earlier = json.loads(memory.read_bytes())
    present = set(map(str, shards))
    lost = [name for name in earlier if name not in present and not os.path.exists(name)]
    if lost:
        raise InputError(
            f"{len(lost):,} shards have vanished from {pattern} since it was indexed, such as "
            f"{lost[0]}. Restore them. To train on the {len(shards):,} that are left, delete "
            f"{memory}."
        )
    if not present.issubset(earlier):
        with suppress(OSError):  # indexing says that the cache cannot be written
            cache.mkdir(parents=True, exist_ok=True)
            files.write_text(memory, json.dumps(sorted(present.union(earlier))))
