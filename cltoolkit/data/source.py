"""Sources hold samples. A dataset is an index into them, and a format is one subclass."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of, keys_of
from cltoolkit.data import digests
from cltoolkit.data.file_names import FileNames
from cltoolkit.data.images.decoding import ImageFile
from cltoolkit.data.images.forms import Form, as_record
from cltoolkit.data.images.records import ImageRecord
from cltoolkit.data.index import spread

UNREAD = -1  # a label or task that is only known once the sample is read

SPOT_ROWS = 16

_TRAITS = np.dtype | torch.dtype | tuple | str

serials = itertools.count()


class DictRow(NamedTuple):
    """A user's row that is a dict, which a collate_fn gets whole."""

    fields: Mapping[Any, Any]
    x_key: str | None  # None if no key is known to be the input's
    y_key: str | None


class Sample(NamedTuple):
    """One row of a source. `x` is an ImageRecord, an ImageFile, or whatever a user's code gave."""

    x: Any
    y: Any = None
    task: Any = None
    form: Form | None = None  # in which a transform expects the pixels of an ImageRecord
    row: DictRow | None = None


class Source(ABC):
    """A fixed list of samples, in a format of your own. Pass it wherever a dataset goes.

    Write `__len__`, `__getitem__` and `fingerprint`. Worker processes read it, as they read a torch
    dataset. For the fast backends, derive from `Packable` or `Gatherable` instead.

    Attributes:
        labels: A whole number or a class name for each row, by which classes are split and
            balanced. With None, they are read from the samples.
        classes: The name of each label, if the labels are numbers.
    """

    labels: Sequence[Any] | np.ndarray | None = None
    classes: Sequence[str] | None = None

    _serial: int  # orders sources by age, in this process
    _form: Form | None = None  # set where it stands for a dataset that gives PIL images

    def __new__(cls, *_: Any, **__: Any) -> Self:
        source = super().__new__(cls)
        source._serial = next(serials)
        return source

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of rows."""

    @abstractmethod
    def __getitem__(self, row: int) -> Any:
        """Return a row as `(x, y)` or `(x, y, task)`."""

    @abstractmethod
    def fingerprint(self) -> int | str | bytes:
        """Return a value that changes whenever any sample does, and is the same on all machines.

        A resume is refused if it has changed, and stores and cached features
        are made again. `cltoolkit.data.file_digest` gives one for a file.
        """

    def digests(self, rows: np.ndarray) -> np.ndarray:
        """Return an int64 for each of `rows` that changes whenever that sample does.

        By default all change with the fingerprint. With a digest of each row's own contents, a
        run can be extended after rows have been added to the source.

        Args:
            rows: Row numbers, as an array.
        """
        return keys_of(self._content_key, rows)

    # The rest is private to cltoolkit. The names leave a subclass free to use the plain ones.

    @cached_property
    def _content_key(self) -> int:
        if not callable(self.fingerprint):
            raise InputError(f"{self._title}.fingerprint must be a method. Remove @property.")
        fingerprint = self.fingerprint()
        if not isinstance(fingerprint, int | np.integer | str | bytes):
            raise InputError(
                f"{self._title}.fingerprint() returns {fingerprint!r}. Return a number or text "
                "that changes with the data, such as cltoolkit.data.file_digest(path)."
            )
        is_ours = type(self).__module__.startswith("cltoolkit.")
        return key_of(fingerprint, *([] if is_ours else self._spot_check()))  # type: ignore[arg-type]

    def _spot_check(self) -> list[Any]:
        """Return some contents. A user's two splits of one file may well have one fingerprint."""
        return [len(self)]

    @property
    def _spot_rows(self) -> np.ndarray:
        return spread(len(self), SPOT_ROWS)

    @property
    def _title(self) -> str:
        """Where the samples lie, for messages."""
        return type(self).__name__

    @property
    def _id_key(self) -> int:
        """Tells this source from others in `batch.id`. It must be cheap, so may miss a change."""
        return self._content_key

    def _ids(self, rows: np.ndarray) -> np.ndarray:
        """Return sample ids: the row in the low 32 bits, and a key of the source above them."""
        return rows + (self._id_key >> 32 << 32)

    def _legacy_fingerprint(self) -> int:
        """Return what the checkpoints of 0.1 hold for this source."""
        return self._id_key


@dataclass(frozen=True)
class Provenance:
    """What a store records of its source."""

    origin: Any  # names the store's folder. It stays the same while the samples change
    files: Callable[[], Iterable[Path]] | None = None  # whose rights the store gets
    names: FileNames | None = None  # if each row is a file
    legacy_stamps: Callable[[], np.ndarray] | None = None  # by which 0.1 indexed its rows


class Packable(Source):
    """A source of images. They are packed into a store once, and the fast backends read that.

    Write `__len__`, `read_image` and `fingerprint`, and set `labels`.

    Attributes:
        channels: 3 for RGB, or 1 for grey. Image files are converted to it.
    """

    channels: int = 3

    _has_served_a_loader = False
    _cached_attributes: tuple[str, ...] = ("_content_key",)

    @abstractmethod
    def read_image(self, row: int) -> Any:
        """Return the bytes of an image file, or pixels as a PIL image or a uint8 array.

        It is called from one thread of the main process, so it may keep a file open.

        Args:
            row: The image's number, from 0.
        """

    def __getitem__(self, row: int) -> Sample:
        image = self.read_image(int(row))
        title = f"Row {row} of {self._title}"
        if isinstance(image, bytes | bytearray | memoryview):
            return Sample(ImageFile(bytes(image), title, self.channels))
        record = image if isinstance(image, ImageRecord) else as_record(image)
        if record is None:
            traits = (getattr(image, name, None) for name in ("dtype", "shape", "mode"))
            kind = " ".join(str(trait) for trait in traits if isinstance(trait, _TRAITS))
            raise InputError(
                f"{title} is a {type(image).__name__}{f' ({kind})' * bool(kind)}. Let "
                "read_image return the bytes of an image file, a grey or RGB PIL image, or a uint8 "
                "array [height, width, channels]."
            )
        return Sample(record)

    def _images(self, rows: Sequence[int], threads: int) -> Iterator[ImageFile | ImageRecord]:
        """Read `rows` for packing. Each must outlast the next read, which may reuse a buffer."""
        for row in rows:
            image = self[row].x
            yield image.copy() if isinstance(image, ImageRecord) else image

    def _spot_check(self) -> list[Any]:
        images = self._images(self._spot_rows.tolist(), threads=1)
        return [len(self), self.channels, *(image.data for image in images)]

    @property
    def _provenance(self) -> Provenance:
        return Provenance(self._id_key)

    def _refresh(self) -> None:
        """Let each loader but the first look again, so that it sees files that have changed."""
        for name in self._cached_attributes if self._has_served_a_loader else ():
            vars(self).pop(name, None)
        self._has_served_a_loader = True


class Gatherable(Source):
    """A source whose rows are arrays of one shape, such as tokens. It needs no worker.

    Write `__len__`, `gather` and `fingerprint`. Its rows reach the model with no transform.
    """

    @abstractmethod
    def gather(self, rows: np.ndarray) -> Any:
        """Return the inputs of `rows` as one array [rows, ...], and set `labels` for their classes.

        For other targets, return a pair of arrays: the inputs and the targets.

        Args:
            rows: Row numbers in any order, as an array.
        """

    def __getitem__(self, row: int) -> Sample:
        x, *y = (torch.tensor(column[0]) for column in self._columns(np.array([row])))
        return Sample(x, y[0] if y else None)

    def _columns(self, rows: np.ndarray) -> list[np.ndarray]:
        found = self.gather(rows)
        columns = list(map(np.asarray, found if isinstance(found, tuple) else [found]))
        if len(columns) > 2 or any(column.shape[:1] != rows.shape for column in columns):
            raise InputError(
                f"For {len(rows)} rows, {self._title}.gather returns the shapes "
                f"{[column.shape for column in columns]}. Return x or (x, y), with the rows first."
            )
        return columns

    def _spot_check(self) -> list[Any]:
        return [len(self), digests.of_value(self._columns(self._spot_rows))]

    def _check_order(self, rows: np.ndarray) -> None:
        """Raise unless `gather` keeps the order of a list that is unsorted and has a row twice."""
        asked = np.concatenate([rows[::-1], rows[:1]])
        remedy = (
            "Return the rows as they are asked for. If they must be read in order, use `unique, "
            "back = np.unique(rows, return_inverse=True)` and return `table[unique][back]`."
        )
        try:
            together = [column.copy() for column in self._columns(asked)]
        except Exception as error:
            raise InputError(f"{self._title}.gather raises {error!r}. {remedy}") from error
        for place, row in enumerate(asked):
            among_others = [column[place : place + 1] for column in together]
            if digests.of_value(self._columns(np.array([row]))) != digests.of_value(among_others):
                raise InputError(
                    f"{self._title}.gather gives row {row} differently among other rows. {remedy}"
                )

    @cached_property
    def _first_row(self) -> list[np.ndarray]:
        """Shows the number of columns, and their shapes and types."""
        return self._columns(np.zeros(1, np.int64))

    def _gather_into(self, rows: np.ndarray, places: np.ndarray, batch: list[np.ndarray]) -> None:
        for target, column in zip(batch, self._columns(rows), strict=True):
            target[places] = column

    def _read_ahead(self, rows: np.ndarray) -> None:
        """Have the disk begin to read `rows`."""


class InMemoryImages(Source):
    """Images in this process's memory, which the kernels read in place."""

    @abstractmethod
    def records(self, rows: np.ndarray) -> np.ndarray:
        """Return the table of `images.records` for `rows`."""
