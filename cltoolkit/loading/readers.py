"""Finds where the kernels read each source's images: in its own memory, or in a store."""

import weakref

import numpy as np

from cltoolkit.data.dataset import Dataset
from cltoolkit.data.images.records import COLUMNS, Reader
from cltoolkit.data.source import InMemoryImages, Source
from cltoolkit.data.user_code.fixed_images import FixedImages
from cltoolkit.loading.stores import OpenStores


class Readers:
    def __init__(self, stores: OpenStores, packs_user_code: bool) -> None:
        self._stores = stores
        self._packs_user_code = packs_user_code
        self._opened: weakref.WeakSet[Source] = weakref.WeakSet()

    def unsupported(self, source: Source) -> str | None:
        """Return why the kernels cannot read `source`, if they cannot."""
        packable = self._stores.packable(source)
        if isinstance(packable, FixedImages):
            if not self._packs_user_code:
                return f"{source._title} makes its samples with code of its own"
            return packable.unsupported_reason
        if packable is None and not isinstance(source, InMemoryImages):
            return "the samples are not plain uint8 images"
        return None

    def open(self, data: Dataset) -> None:
        """Build the stores that `data` needs, and read its labels in one go."""
        for source in data.sources:
            if source not in self._opened:
                self.reader_of(source)
                data.resolve_labels()
                self._opened.add(source)

    def reader_of(self, source: Source) -> Reader:
        if isinstance(source, InMemoryImages):
            self._stores.warn_if_not_staged(source)
            return source
        return self._stores.store(source)

    def records(self, rows: Dataset) -> np.ndarray:
        """Return the record of each of `rows`: [rows, COLUMNS]."""
        if len(rows.sources) == 1:
            return self.reader_of(rows.sources[0]).records(rows.rows)
        table = np.empty((len(rows), COLUMNS), np.int64)
        for source, where, own in rows.by_source():
            table[where] = self.reader_of(source).records(own)
        return table
