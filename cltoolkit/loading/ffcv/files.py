"""Finds the standard `.beton` file of each source, or the reason why it has none."""

import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.beton import BetonImages
from cltoolkit.data.formats.beton_format import RELEASED, STANDARD
from cltoolkit.data.images.decoding import checked
from cltoolkit.data.images.records import Reader
from cltoolkit.data.source import Source
from cltoolkit.data.store.reader import SelfStored, Store
from cltoolkit.loading.readers import Readers
from cltoolkit.loading.stores import OpenStores


@dataclass(eq=False)
class BetonFile:
    """A file whose samples are the rows of one source."""

    store: Store
    image_field: str
    memory_manager: Any = field(default=None, repr=False)  # FFCV's, once a Loader has read the file

    @property
    def path(self) -> Path:
        return self.store.paths[0]


class BetonFiles(Readers):
    """The `ffcv` backend's readers. A source that has no such file is read as `packed` reads it."""

    def __init__(self, stores: OpenStores, has_operations: bool) -> None:
        super().__init__(stores, packs_user_code=True)
        self._has_operations = has_operations
        self._files: weakref.WeakKeyDictionary[Source, BetonFile] = weakref.WeakKeyDictionary()
        self._reasons: weakref.WeakKeyDictionary[Source, str | None] = weakref.WeakKeyDictionary()
        self._in_segments: weakref.WeakSet[Source] = weakref.WeakSet()

    def why_no_loader(self, data: Dataset) -> str | None:
        """Return why `data` is no part of one standard file, if it is not. This writes nothing."""
        if len(data.sources) != 1:
            return "the groups lie in several sources, and a Loader reads one file"
        return self._why_no_file(data.sources[0])

    def file_of(self, source: Source) -> BetonFile:
        if source not in self._files:
            field = source.field if isinstance(source, BetonImages) else "image"
            self._files[source] = BetonFile(self._stores.store(source, STANDARD), field)
        return self._files[source]

    def reader_of(self, source: Source) -> Reader:
        if self._why_no_file(source) is None:
            return self.file_of(source).store
        if source in self._in_segments:
            return self._stores.store(source, RELEASED)
        return super().reader_of(source)

    def _why_no_file(self, source: Source) -> str | None:
        if source not in self._reasons:
            self._reasons[source] = self._find_reason(source)
        return self._reasons[source]

    def _find_reason(self, source: Source) -> str | None:
        if isinstance(source, BetonImages):
            return None
        packable = self._stores.packable(source)
        if not len(source) or packable is None or isinstance(packable, SelfStored):
            return "the samples are read where they are"
        if self._stores.is_transient(source):
            return "a lazy stream makes the data as it goes"
        is_grey = checked(packable[0].x, self._stores.encoding).channels != 3
        segments = self._stores.folder(packable, RELEASED)
        # An upgrade must not write a large dataset a second time unasked.
        is_written = self._stores.folder(packable, STANDARD).exists()
        is_unwritten = not self._has_operations and not is_written
        if segments.exists() and (is_grey or is_unwritten):
            self._in_segments.add(source)
        if is_grey:
            return "the images are grey, and FFCV's image field holds only RGB"
        if source in self._in_segments:
            return f"{segments} is a store in an older format; delete it to get a standard file"
        return None
