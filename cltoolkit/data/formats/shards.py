"""Datasets in shards, read in place. `tar.py` and `parquet.py` are the formats."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cltoolkit.base.console import progress_bar, say
from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of, keys_of
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.shard_index import Format, Index, Indexer
from cltoolkit.data.images.decoding import Encoding, ImageFile
from cltoolkit.data.images.records import ADDRESS, COLUMNS
from cltoolkit.data.labels import Column, Labels, parse_labels
from cltoolkit.data.locations import File, Paths, Storage, named_as, title_of
from cltoolkit.data.source import Provenance, Sample
from cltoolkit.data.store.reader import SEGMENT, SelfStored, Store


@dataclass(frozen=True)
class ShardReader:
    """All that decides how shards are read."""

    format: Format
    channels: int
    skip_bad: bool
    storage: Storage

    def read(self, paths: Paths | Sequence[File]) -> Dataset:
        places: list[Any] = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
        shards = self.storage.find(places, self.format.suffixes)
        title = title_of(places[0]) + (f" and {len(places) - 1} more" if places[1:] else "")
        source = Shards(self, shards, title)
        return Dataset.of(source, source.labels, names=source.classes)


class Shards(SelfStored):
    """The shards are its store. It is packed only for a loader that wants other images."""

    def __init__(self, reader: ShardReader, shards: list[File], title: str) -> None:
        self._arguments = reader, shards, title
        self._reading = f"{reader.format} {reader.channels}"
        paths, self._pin = reader.storage.fetch(shards)
        indexer = Indexer(reader.storage.cache, reader.format, reader.channels, reader.skip_bad)
        indexed = []
        with progress_bar() as show:
            for done, (shard, path) in enumerate(zip(shards, paths, strict=True)):
                show("Indexing shards", done, len(shards), "")
                with named_as(shard, path):
                    indexed.append((shard, indexer.open(shard, path)))
        _say_skipped(indexed, title)
        filled = [(shard, index) for shard, index in indexed if len(index.records)]
        if not filled:
            raise InputError(f"There is no readable image in {title}. Check the path.")
        super().__init__(_store_of([index for _, index in filled]))
        self.labels, self.classes = _labels_of(filled)
        self._digests = np.concatenate([index.digests for _, index in filled])

    def __reduce__(self) -> tuple[Any, ...]:
        """A job on another node downloads and maps the shards for itself."""
        return Shards, self._arguments

    def __getitem__(self, row: int) -> Sample:
        title = f"An image of {self.store.paths[self.store.table[row, SEGMENT]]}"
        return Sample(ImageFile(self.read_image(row).data.tobytes(), title, self.channels))

    def fingerprint(self) -> int:
        return key_of(self._digests)

    def digests(self, rows: np.ndarray) -> np.ndarray:
        return self._digests[rows]

    def is_read_in_place(self, encoding: Encoding) -> bool:
        return encoding.store != "raw" and encoding.max_side is None

    @property
    def _title(self) -> str:
        return self._arguments[2]

    @cached_property
    def _id_key(self) -> int:
        return key_of(self._reading, len(self), *map(str, self.store.checksums))

    @property
    def _provenance(self) -> Provenance:
        def legacy_stamps() -> np.ndarray:
            contents = np.array([key_of(str(checksum)) for checksum in self.store.checksums])
            return keys_of(contents[self.store.table[:, SEGMENT]], self.store.table[:, ADDRESS])

        return Provenance(
            origin=(self._title, self._reading),
            files=lambda: self.store.paths,
            legacy_stamps=legacy_stamps,
        )


def _store_of(indexes: list[Index]) -> Store:
    sizes = [len(index.records) for index in indexes]
    table = np.empty((sum(sizes), COLUMNS + 1), np.int64)
    np.concatenate([index.records for index in indexes], out=table[:, :COLUMNS])
    table[:, SEGMENT] = np.arange(len(indexes)).repeat(sizes)
    return Store([index.file for index in indexes], table, [index.checksum for index in indexes])


def _say_skipped(shards: list[tuple[File, Index]], title: str) -> None:
    skipped = [f"{shard.name}, {sample}" for shard, index in shards for sample in index.skipped]
    if skipped:
        examples = "; ".join(skipped[:5])
        say(f"Skipped {len(skipped)} unreadable images in {title}: {examples}", logging.WARNING)


def _labels_of(shards: list[tuple[File, Index]]) -> Labels:
    """One name has one label in all shards."""
    each = [index.labels for _, index in shards]
    if all(own.classes == each[0].classes for own in each):
        return Labels(np.concatenate([own.values for own in each]), each[0].classes)
    distinct = [own.classes or np.unique(own.values).tolist() for own in each]
    shard_of = [shard for (shard, _), own in zip(shards, distinct, strict=True) for _ in own]
    joined = Column([label for own in distinct for label in own], lambda n: title_of(shard_of[n]))
    labels = parse_labels(joined)
    parts = np.split(labels.values, np.cumsum([len(own) for own in distinct])[:-1])
    values = [
        part[own.values if own.classes else np.searchsorted(numbers, own.values)]
        for part, own, numbers in zip(parts, each, distinct, strict=True)
    ]
    return Labels(np.concatenate(values), labels.classes)
