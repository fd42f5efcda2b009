"""Finds the standard `.beton` file of each source, or the reason why it has none."""

import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.beton import BetonImages
from cltoolkit.data.formats.beton_format import RELEASED, STANDARD
from cltoolkit.data.images.records import Reader
from cltoolkit.data.source import ImageArray, Source
from cltoolkit.data.store.reader import Store
from cltoolkit.data.store.segments import PACK
from cltoolkit.loading.readers import Readers, gathered_records


@dataclass(eq=False)
class BetonFile:
    """A file whose samples are the rows of one source."""

    store: Store
    image_field: str
    memory_manager: Any = field(default=None, repr=False)  # FFCV's, once a Loader has read the file

    @property
    def path(self) -> Path:
        return self.store.paths[0]


class BetonFiles:
    """The `ffcv` backend's readers. A source that has no such file is read as `packed` reads it."""

    def __init__(self, readers: Readers, has_operations: bool) -> None:
        self._readers = readers
        self._has_operations = has_operations
        self._files: weakref.WeakKeyDictionary[Source, BetonFile] = weakref.WeakKeyDictionary()
        self._obstacles: weakref.WeakKeyDictionary[Source, str | None] = weakref.WeakKeyDictionary()
        self._in_segments: weakref.WeakSet[Source] = weakref.WeakSet()

    def obstacle(self, data: Dataset) -> str | None:
        """Why `data` is no view of one standard file, if it is not. This writes nothing."""
        if len(data.sources) != 1:
            return "the groups lie in several sources, and a Loader reads one file"
        return self._obstacle(data.sources[0])

    def file_of(self, source: Source) -> BetonFile:
        if source not in self._files:
            field = source.field if isinstance(source, BetonImages) else "image"
            self._files[source] = BetonFile(self._readers.store(source, STANDARD), field)
        return self._files[source]

    def of(self, source: Source) -> Reader:
        if self._obstacle(source) is None:
            return self.file_of(source).store
        return self._readers.of(source, RELEASED if source in self._in_segments else PACK)

    def store_of(self, source: Source) -> Store | None:
        return self._files[source].store if source in self._files else None

    def records(self, rows: Dataset) -> np.ndarray:
        return gathered_records(rows, self.of)

    def _obstacle(self, source: Source) -> str | None:
        if source not in self._obstacles:
            self._obstacles[source] = self._find_obstacle(source)
        return self._obstacles[source]

    def _find_obstacle(self, source: Source) -> str | None:
        if isinstance(source, BetonImages):
            return None
        if not len(source) or (source.reader is not None and not isinstance(source, ImageArray)):
            return "the samples are read where they are"
        if self._readers.is_transient(source):
            return "a lazy stream makes the data as it goes"
        is_grey = source.stored(0, self._readers.encoding).channels != 3
        segments = self._readers.folder(source, RELEASED)
        # An upgrade must not write a large dataset a second time unasked.
        is_written = self._readers.folder(source, STANDARD).exists()
        is_unwritten = not self._has_operations and not is_written
        if segments.exists() and (is_grey or is_unwritten):
            self._in_segments.add(source)
        if is_grey:
            return "the images are grey, and FFCV's image field holds only RGB"
        if source in self._in_segments:
            return f"{segments} is a store in an older format; delete it to get a standard file"
        return None
