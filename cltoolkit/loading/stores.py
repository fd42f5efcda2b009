"""The stores that one loader has open. Each lives as long as its source."""

import contextlib
import shutil
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np

from cltoolkit.base import files
from cltoolkit.base.console import warn_once
from cltoolkit.base.errors import InputError
from cltoolkit.base.options import LoaderOptions
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.arrays import ImageArray
from cltoolkit.data.formats.copies import copies_of
from cltoolkit.data.images.decoding import Encoding, ImageFile, checked
from cltoolkit.data.images.records import ImageRecord
from cltoolkit.data.source import Gatherable, InMemoryImages, Packable, Sample, Source, serials
from cltoolkit.data.store.checksummed import DamagedFileError
from cltoolkit.data.store.packing import Packer
from cltoolkit.data.store.reader import SelfStored, Store
from cltoolkit.data.store.segments import PACK, Container
from cltoolkit.data.store.staging import staged
from cltoolkit.data.user_code.fixed_images import FixedImages
from cltoolkit.data.user_code.samples import with_record
from cltoolkit.data.user_code.torch_dataset import TorchDataset


def lies_in_files(source: Source) -> bool:
    """Whether every backend reads it from a store."""
    return isinstance(source, Packable) and not isinstance(source, InMemoryImages)


class OpenStores:
    def __init__(self, options: LoaderOptions, threads: int, memory: int) -> None:
        self._cache = files.cache_folder(options.cache_dir)
        self.encoding = Encoding(options.store, options.max_side)
        self._stage_dir = files.expand(options.stage_dir) if options.stage_dir else None
        self._packer = Packer(
            self._cache / "stores", self.encoding, threads=threads, stage_dir=self._stage_dir
        )
        self._memory = memory
        self._stores: weakref.WeakKeyDictionary[Source, dict[Container, Store]]
        self._stores = weakref.WeakKeyDictionary()
        self._fixed: weakref.WeakKeyDictionary[Source, FixedImages] = weakref.WeakKeyDictionary()
        self._transient: tuple[int, Path] | None = None
        self._transient_files: dict[Path, weakref.WeakSet[Store]] = {}

    def packable(self, source: Source) -> Packable | None:
        """Return what a store of `source` is packed from, if there can be one."""
        if isinstance(source, TorchDataset):
            if source not in self._fixed:
                self._fixed[source] = FixedImages(weakref.proxy(source))
            return self._fixed[source]
        return source if isinstance(source, Packable) else None

    def store(self, source: Source, container: Container = PACK) -> Store:
        """Return its own files if they serve as a store, or else one that is packed from it."""
        own = self._own_store(source)
        kind = container if own is None else PACK
        stores = self._stores.setdefault(source, {})
        if kind not in stores:
            stores[kind] = self._packed(source, kind) if own is None else self._staged(own)
            stores[kind].fit_to(self._memory)
        return stores[kind]

    def open_store(self, source: Source) -> Store | None:
        """Return a store of `source` that is open already, is its own, or is to be staged."""
        if stores := self._stores.get(source):
            return next(iter(stores.values()))
        if self._own_store(source) or (self._stage_dir is not None and lies_in_files(source)):
            return self.store(source)
        self.warn_if_not_staged(source)
        return None

    def _own_store(self, source: Source) -> Store | None:
        is_in_place = isinstance(source, SelfStored) and source.is_read_in_place(self.encoding)
        return source.store if is_in_place else None  # type: ignore[attr-defined]

    def folder(self, source: Packable, container: Container) -> Path:
        return replace(self._packer, container=container).folder(source)

    def is_transient(self, source: Source) -> bool:
        """Whether its store would be the run's own, to be deleted after its experience."""
        return self._transient is not None and source._serial > self._transient[0]

    def _packed(self, source: Source, container: Container) -> Store:
        packer = replace(self._packer, container=container)
        packable = self.packable(source)
        assert packable is not None
        if self._transient is None or not self.is_transient(source):
            return packer.open(packable)
        if self._stage_dir is not None:
            warn_once(
                "loader.stage_dir cannot stage the stores of a stream that keeps no past, since "
                "each is deleted after its experience. Point loader.cache_dir at that disk."
            )
        # A folder each, so that deleting one never takes samples from another.
        root = self._transient[1] / f"{source._id_key:016x}"
        store = replace(packer, root=root, stage_dir=None).open(packable)
        self._transient_files.setdefault(root, weakref.WeakSet()).add(store)
        return store

    def _staged(self, store: Store) -> Store:
        folder = self._stage_dir
        if folder is None or all(path.is_relative_to(folder) for path in store.paths):
            return store
        try:
            return staged(store, folder / "files")
        except DamagedFileError as damage:
            is_ours = damage.path.is_relative_to(self._cache / "indexes")
            remedy = "Delete it, and it is made again" if is_ours else "Restore it from a copy"
            raise InputError(f"{damage}. {remedy}.") from None

    def warn_if_not_staged(self, source: Source) -> None:
        if self._stage_dir is None:
            return
        is_mapped = isinstance(source, ImageArray) and source.is_memory_mapped
        if is_mapped or isinstance(source, TorchDataset):
            what = (
                "a memory-mapped array"
                if is_mapped
                else "a dataset that reads its samples by itself"
            )
            warn_once(
                f"loader.stage_dir cannot stage {what}, so it is read where it lies. To read it "
                f"from {self._stage_dir}, copy its files there and open the copy."
            )

    def copy(self, dataset: Dataset) -> Dataset:
        """Return the same samples, with the same ids, in memory of their own."""
        if all(isinstance(source, Gatherable) for source in dataset.compact().sources):
            return dataset  # mapped files take no memory
        samples: list[Sample] = [Sample(None)] * len(dataset)
        for source, where, rows in dataset.by_source():
            places = np.arange(len(dataset))[where].tolist()
            copies = self._copies(source, rows.tolist(), dataset.has_own_targets)
            for place, sample in zip(places, copies, strict=True):
                samples[place] = sample
        source = copies_of(samples, dataset.ids)
        copied = Dataset.of(source, dataset.known_targets, dataset.known_tasks, dataset.names)
        return replace(copied, has_own_targets=dataset.has_own_targets)

    def _copies(self, source: Source, rows: list[int], has_own_targets: bool) -> list[Sample]:
        store = self.open_store(source)
        if isinstance(source, TorchDataset) and (store is None or has_own_targets):
            copies = source.copies(rows)
            # Beside a mask, an image goes through the transform as the dataset gave it.
            return list(copies if has_own_targets else map(with_record, copies))
        return [self._own_copy((store or source)[row], source) for row in rows]

    def _own_copy(self, sample: Sample, source: Source) -> Sample:
        if not isinstance(sample.x, ImageFile | ImageRecord):
            return sample
        record = checked(sample.x, self.encoding).copy()
        return sample._replace(x=record, form=sample.form or source._form)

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
