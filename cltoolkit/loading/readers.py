"""Finds the reader of each source, opening its store when it needs one."""

import contextlib
import shutil
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cltoolkit.base import files
from cltoolkit.base.console import warn_once
from cltoolkit.base.errors import InputError
from cltoolkit.base.options import LoaderOptions
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.features import is_table
from cltoolkit.data.formats.torch_datasets import TorchDataset
from cltoolkit.data.images.decoding import Encoding
from cltoolkit.data.images.records import COLUMNS, ImageRecord, Reader
from cltoolkit.data.source import CopySource, ImageArray, Sample, Source, serials
from cltoolkit.data.store.checksummed import DamagedFileError
from cltoolkit.data.store.packing import Packer
from cltoolkit.data.store.reader import Store
from cltoolkit.data.store.segments import PACK, Container
from cltoolkit.data.store.staging import staged
from cltoolkit.loading import node


def gathered_records(rows: Dataset, reader_of: Callable[[Source], Reader]) -> np.ndarray:
    """The record of each of `rows`, from the reader of its source: [rows, COLUMNS]."""
    table = np.empty((len(rows), COLUMNS), np.int64)
    for source, where in rows.by_source():
        table[where] = reader_of(source).records(rows.rows[where])
    return table


class Readers:
    """The open stores of one loader. A store lives as long as its source."""

    def __init__(self, options: LoaderOptions, threads: int) -> None:
        self._cache = files.cache_folder(options.cache_dir)
        self.encoding = Encoding(options.store, options.max_side)
        self._stage_dir = files.expand(options.stage_dir) if options.stage_dir else None
        self._packer = Packer(
            self._cache / "stores", self.encoding, threads=threads, stage_dir=self._stage_dir
        )
        self._memory = node.inspect().memory
        self._stores: weakref.WeakKeyDictionary[Source, dict[Container, Store]]
        self._stores = weakref.WeakKeyDictionary()
        self._transient: tuple[int, Path] | None = None
        self._transient_files: dict[Path, weakref.WeakSet[Store]] = {}

    def of(self, source: Source, container: Container = PACK) -> Reader:
        """The reader of `source`. If it has to be packed, its segments are of `container`."""
        is_wanted_in_files = container is not PACK and isinstance(source, ImageArray)
        is_in_place = source.is_read_in_place(self.encoding)
        if is_in_place and source.store is None and not is_wanted_in_files:
            self._say_if_not_staged(source)
            assert source.reader is not None
            return source.reader
        return self.store(source, container)

    def store(self, source: Source, container: Container = PACK) -> Store:
        """Its own files if they serve as a store, or else one that is packed from it."""
        own = source.store if source.is_read_in_place(self.encoding) else None
        kind = container if own is None else PACK
        stores = self._stores.setdefault(source, {})
        if kind not in stores:
            stores[kind] = self._packed(source, kind) if own is None else self._staged(own)
            stores[kind].fit_to(self._memory)
        return stores[kind]

    def folder(self, source: Source, container: Container) -> Path:
        return replace(self._packer, container=container).folder(source)

    def is_transient(self, source: Source) -> bool:
        """Whether its store would be the run's own, to be deleted after its experience."""
        return self._transient is not None and source.serial > self._transient[0]

    def _packed(self, source: Source, container: Container) -> Store:
        packer = replace(self._packer, container=container)
        if self._transient is None or not self.is_transient(source):
            return packer.open(source)
        if self._stage_dir is not None:
            warn_once(
                "loader.stage_dir cannot stage the stores of a stream that keeps no past, since "
                "each is deleted after its experience. Point loader.cache_dir at that disk."
            )
        # A folder each, so that deleting one never takes samples from another.
        root = self._transient[1] / f"{source.identity:016x}"
        store = replace(packer, root=root, stage_dir=None).open(source)
        self._transient_files.setdefault(root, weakref.WeakSet()).add(store)
        return store

    def _staged(self, store: Store) -> Store:
        if self._stage_dir is None:
            return store
        try:
            return staged(store, self._stage_dir / "files")
        except DamagedFileError as damage:
            is_ours = damage.path.is_relative_to(self._cache / "indexes")
            remedy = "Delete it, and it is made again" if is_ours else "Restore it from a copy"
            raise InputError(f"{damage}. {remedy}.") from None

    def _say_if_not_staged(self, source: Source) -> None:
        if self._stage_dir is not None and source.hidden_files is not None:
            warn_once(
                f"loader.stage_dir cannot stage {source.hidden_files}, so it is read where it "
                f"lies. To read it from {self._stage_dir}, copy its files there and open the copy."
            )

    def records(self, rows: Dataset) -> np.ndarray:
        if len(rows.sources) == 1:
            return self.of(rows.sources[0]).records(rows.rows)
        return gathered_records(rows, self.of)

    def store_of(self, source: Source) -> Store | None:
        """A store of `source` that is open already, or is its own, or that staging calls for."""
        has_own = source.store is not None and source.is_read_in_place(self.encoding)
        must_stage = self._stage_dir is not None and source.lies_in_files
        if (has_own or must_stage) and not self._stores.get(source):
            self.of(source)
        store = next(iter(self._stores.get(source, {}).values()), None)
        if store is None:
            self._say_if_not_staged(source)
        return store

    def copy(self, images: Dataset) -> Dataset:
        """The same samples, with the same ids, in memory of their own."""
        if images.has_own_targets and is_table(images):  # mapped files take no memory
            return images
        samples: list[Any] = [None] * len(images)
        table = np.zeros((len(images), COLUMNS), np.int64)
        for source, where in images.by_source():
            places = np.arange(len(images))[where].tolist()
            for place, row in zip(places, images.rows[where].tolist(), strict=True):
                if images.has_own_targets and isinstance(source, TorchDataset):
                    samples[place] = source.copy_of_item(row)
                else:
                    samples[place] = self._copy_of(source, row)
                if isinstance(samples[place], ImageRecord):
                    table[place] = samples[place].record()
        source = CopySource(samples, images.ids, table)
        copied = Dataset.of(source, images.known_targets, images.known_tasks, images.names)
        return replace(copied, has_own_targets=images.has_own_targets)

    def _copy_of(self, source: Source, row: int) -> ImageRecord | Sample:
        store = self.store_of(source)
        if store is None:
            return source.copy_of(row, self.encoding)
        sample = store.sample(row)
        return sample._replace(data=sample.data.copy())

    def begin_transient(self, run_name: str) -> None:
        """From now on, the stores of new sources are the run's own, and are deleted after them."""
        self._transient = next(serials), self._cache / "transient" / run_name

    def delete_dropped(self) -> None:
        """Delete the transient stores that have been closed. No other rank may still need them."""
        for root in [root for root, stores in self._transient_files.items() if not stores]:
            del self._transient_files[root]
            shutil.rmtree(root, ignore_errors=True)  # other ranks are deleting it too

    def delete_transient(self) -> None:
        """Delete all of the run's own stores, with any that a killed attempt left."""
        if self._transient is not None:
            shutil.rmtree(self._transient[1], ignore_errors=True)
            with contextlib.suppress(OSError):
                self._transient[1].parent.rmdir()
