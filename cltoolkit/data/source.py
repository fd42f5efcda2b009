"""Sources: the leaves that hold samples. A sample's identity is (source, row).

`Source` is all that the loaders know of a format. A new one is a subclass, in a file of its own.
"""

import itertools
import mmap
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cltoolkit import distributed
from cltoolkit.base import heartbeat
from cltoolkit.base.keys import key_of
from cltoolkit.data.images.decoding import Encoding, pixels_of
from cltoolkit.data.images.records import ADDRESS, COLUMNS, ENCODED, RAW, ImageRecord, Reader
from cltoolkit.data.store.reader import Store

UNREAD = -1  # a label or task that is only known once the sample is read

serials = itertools.count()


class Sample(NamedTuple):
    """What a user's dataset returned for one row."""

    x: Any
    y: Any
    task: Any = None


class Labelling(NamedTuple):
    """The labels that came with a source. Its store keeps them for `from_store`."""

    labels: np.ndarray  # int64 [N]
    classes: tuple[str, ...] | None


class Survey(NamedTuple):
    """A source's present state, on which all ranks agree."""

    digest: int  # changes with any stamp
    stamps: Callable[[], np.ndarray]  # only a rank that packs needs them


class Source:
    """A fixed list of samples. It needs `identity` and `sample`; the rest has defaults."""

    title = "memory"  # where it lies, for messages
    lies_in_files = False  # it is then read on many threads, and packed for every backend
    is_users_code = False  # workers then need the source itself
    is_table = False  # its rows are numbers that `gather` gives, so they need no worker
    store: Store | None = None  # where its own files serve as one
    labelling: Labelling | None = None

    def __init__(self, size: int) -> None:
        self.size = size
        self.serial = next(serials)  # orders sources by age, in this process

    def __len__(self) -> int:
        return self.size

    @cached_property
    def identity(self) -> int:
        """The same in every process and on every machine that has this data."""
        raise NotImplementedError

    @cached_property
    def fingerprint(self) -> int:
        """Changes with the data, as far as that can be told without reading all of it again."""
        return self.identity

    @property
    def finer_fingerprint(self) -> int:
        """Changes with any contents that `fingerprint` passes over."""
        return 0

    @property
    def has_targets(self) -> bool:
        """Whether its samples' y is something other than a label, such as a mask."""
        return False

    def ids(self, rows: np.ndarray) -> np.ndarray:
        """Sample ids: the row in the low 32 bits, and a hash of the source above them."""
        return rows + (self.identity >> 32 << 32)

    def sample(self, row: int) -> ImageRecord | Sample:
        raise NotImplementedError

    def read_labels(self, rows: np.ndarray) -> np.ndarray:
        """The label and task of `rows`, [rows, 2]. Only asked of a source that left them UNREAD."""
        raise NotImplementedError

    def read_tasks(self, rows: np.ndarray) -> np.ndarray:
        """As `read_labels`, for a source that has targets."""
        raise NotImplementedError

    def empty_columns(self, count: int) -> list[np.ndarray]:
        """Of a table: room for `count` rows of x, and of y if it has targets."""
        raise NotImplementedError

    def gather(self, rows: np.ndarray, places: np.ndarray, columns: list[np.ndarray]) -> None:
        """Of a table: write `rows` to `places` in `columns`."""
        raise NotImplementedError

    def read_ahead(self, rows: np.ndarray) -> None:
        """Of a table: have the disk begin to read `rows`."""

    @property
    def reader(self) -> Reader | None:
        """What the kernels read it through, in place. With None it is packed into a store."""
        return self.store

    def is_read_in_place(self, encoding: Encoding) -> bool:
        """Whether `reader` serves a loader that asks for `encoding`. If not, it is packed."""
        return self.reader is not None

    @property
    def hidden_files(self) -> str | None:
        """What it is, if it may read files that we cannot see, and so cannot stage."""
        return "a dataset that reads its samples by itself" if self.is_users_code else None

    def obstacle(self, may_run_code: bool) -> str | None:
        """Why the kernels cannot serve it, if they cannot."""
        return None

    def ticket(self, row: int, encoding: Encoding) -> Any:
        """What a worker process is sent: the sample, or something whose `read()` gives it."""
        return self.sample(row)

    @property
    def origin(self) -> Any:
        """Names its store's folder. It stays the same while the samples change."""
        return self.identity

    def stored(self, row: int, encoding: Encoding) -> ImageRecord:
        """The sample as a store keeps it."""
        sample = self.sample(row)
        assert isinstance(sample, ImageRecord)
        return sample

    def stamps(self) -> np.ndarray:
        """A key of each sample's name, and a stamp that changes with its contents: [N, 2]."""
        stamps = np.empty((self.size, 2), np.int64)
        for row in range(self.size):
            sample = self.stored(row, Encoding())
            stamps[row] = row, key_of(row, sample.height, sample.data)
            heartbeat.beat()
        return stamps

    def survey(self) -> Survey:
        stamps = cache(self.stamps)
        name = f"stamps/{key_of(str(self.origin), self.identity)}"
        return Survey(distributed.once(name, lambda: key_of(stamps())), stamps)

    def is_stored_as(self, row: int, earlier: ImageRecord, encoding: Encoding) -> bool:
        """Whether packing `row` again would give `earlier`."""
        sample = self.stored(row, encoding)
        if earlier.kind == RAW and sample.kind == ENCODED:  # as a .beton file keeps a large PNG
            sample = ImageRecord.raw(pixels_of(sample))
        return sample[1:] == earlier[1:] and np.array_equal(sample.data, earlier.data)

    def files(self) -> Iterable[Path] | None:
        """Those that it reads, whose rights its copies get. None if they are not known."""
        return None if self.store is None else self.store.paths

    def file_names(self) -> dict[str, np.ndarray]:
        """If each row is a file: `names`, their bytes end to end, and `name_ends`, [N + 1]."""
        return {}

    def has_lost(self, name: str) -> bool:
        """Whether a file that was once among its `file_names` no longer exists."""
        return False

    def copy_of(self, row: int, encoding: Encoding) -> ImageRecord | Sample:
        """The sample in memory of its own, so that it outlives the source."""
        sample = self.stored(row, encoding)
        return sample._replace(data=sample.data.copy())


class ImageArray(Source):
    """Images in one uint8 array of shape [N, height, width, channels], read in place."""

    def __init__(self, pixels: np.ndarray) -> None:
        super().__init__(len(pixels))
        self.pixels = np.ascontiguousarray(pixels)

    @cached_property
    def identity(self) -> int:
        return key_of(str(self.pixels.shape), self.pixels)

    def sample(self, row: int) -> ImageRecord:
        return ImageRecord.raw(self.pixels[row])

    @property
    def reader(self) -> Reader:
        return self

    @property
    def hidden_files(self) -> str | None:
        owner: Any = self.pixels
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
        return "a memory-mapped array" if isinstance(owner, mmap.mmap) else None

    def records(self, rows: np.ndarray) -> np.ndarray:
        _, height, width, channels = self.pixels.shape
        stride = height * width * channels
        table = np.empty((len(rows), COLUMNS), np.int64)
        table[:] = 0, stride, height, width, channels, RAW, 0
        table[:, ADDRESS] = self.pixels.ctypes.data + rows * stride
        return table


class CopySource(Source):
    """Samples that were copied out of their sources, so that those can be freed."""

    def __init__(
        self, samples: list[ImageRecord | Sample], ids: np.ndarray, table: np.ndarray
    ) -> None:
        super().__init__(len(samples))
        self.samples = samples
        self._ids = ids
        self.table = table

    @cached_property
    def identity(self) -> int:
        return key_of(self._ids)

    def ids(self, rows: np.ndarray) -> np.ndarray:
        return self._ids[rows]

    def sample(self, row: int) -> ImageRecord | Sample:
        return self.samples[row]

    def records(self, rows: np.ndarray) -> np.ndarray:
        return self.table[rows]

    @property
    def reader(self) -> Any:
        return self

    def obstacle(self, may_run_code: bool) -> str | None:
        holds_images = self.table[:, ADDRESS].all()
        return None if holds_images else "the replayed samples are not plain uint8 images"

    def copy_of(self, row: int, encoding: Encoding) -> ImageRecord | Sample:
        return self.samples[row]
