"""Hugging Face datasets, read by column so that no image is decoded to find a label."""

import io
import os
import sys
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from cltoolkit import distributed
from cltoolkit.base import heartbeat
from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.data.images.decoding import Encoding, read_bytes
from cltoolkit.data.images.records import ImageRecord
from cltoolkit.data.labels import is_missing
from cltoolkit.data.source import Labelling, Source, Survey

_PROBES = 32
_BATCH_ROWS = 256


def is_plain(dataset: Any) -> bool:
    """Whether it is a Hugging Face dataset whose columns are its rows: one with no transform."""
    library = sys.modules.get("datasets")
    is_theirs = type(dataset) is getattr(library, "Dataset", None)
    return is_theirs and dataset.format["type"] != "custom"


def labels_of(dataset: Any, column: str) -> tuple[np.ndarray | None, tuple[str, ...] | None]:
    """The labels and class names in a column of whole numbers or of names; else two Nones."""
    feature = dataset.features[column]
    kind = str(getattr(feature, "dtype", ""))
    if not kind.startswith(("int", "uint", "bool", "string", "large_string")):
        return None, None
    values = dataset.select_columns([column]).with_format("arrow")[:].column(0).to_pylist()
    classes = getattr(feature, "names", None)
    for row, value in enumerate(values):
        is_marked = isinstance(value, str) and is_missing(value.strip())
        if value is None or is_marked or (classes is not None and value < 0):
            raise InputError(
                f"Row {row} of the dataset has no label: its {column!r} is {value!r}. Use a split "
                "with labels, or leave such rows out with dataset.filter."
            )
    if "string" in kind:
        names, labels = np.unique(np.array(values, object), return_inverse=True)
        return labels, tuple(names)
    labels = np.array(values, np.int64)
    if labels.min(initial=0) < 0:  # targets, then, and not classes
        return None, None
    return labels, None if classes is None else tuple(classes)


def has_image_files(dataset: Any, column: str) -> bool:
    """Whether `column` holds image files, or their paths on this machine."""
    feature = dataset.features[column]
    if type(feature).__name__ != "Image" or feature.mode not in (None, "RGB", "L"):
        return False
    if not len(dataset):
        return False
    (first,) = dataset.with_format("arrow")[0].column(column).to_pylist()
    return first is not None and (first["bytes"] is not None or os.path.isfile(first["path"]))


class EncodedTicket(NamedTuple):
    data: bytes
    title: str
    channels: int
    encoding: Encoding

    def read(self) -> ImageRecord:
        return read_bytes(self.data, self.title, self.channels, self.encoding, once=True)


class ImageColumn(Source):
    """A column of image files. Its store keeps their bytes, however small the images are."""

    lies_in_files = True

    def __init__(self, dataset: Any, column: str, labelling: Labelling, grey: bool | None) -> None:
        super().__init__(len(dataset))
        self.title = f"the Hugging Face column {column!r}"
        self.labelling = labelling
        self._column = dataset.select_columns([column]).with_format("arrow")
        self._probes = np.unique(np.linspace(0, self.size - 1, _PROBES).astype(int)).tolist()
        mode = dataset.features[column].mode
        self._is_guessed_grey = (
            grey is None and mode is None and all(_is_grey(self._bytes(r)) for r in self._probes)
        )
        is_grey = (mode == "L" or self._is_guessed_grey) if grey is None else grey
        self.channels = 1 if is_grey else 3

    @cached_property
    def identity(self) -> int:
        assert self.labelling is not None
        return key_of(self.channels, self.labelling.labels, *map(self._bytes, self._probes))

    def sample(self, row: int) -> ImageRecord:
        return self.ticket(row, Encoding("raw")).read()

    def ticket(self, row: int, encoding: Encoding) -> EncodedTicket:
        data = self._bytes(row)
        title = f"Row {row} of {self.title}"
        if self._is_guessed_grey and _is_grey(data) is False:
            raise InputError(
                f"{title} is in colour, and the others that were looked at are grey. Pass "
                "grey=False to from_rows, or grey=True."
            )
        kept = encoding._replace(store="jpeg") if encoding.store == "auto" else encoding
        return EncodedTicket(data, title, self.channels, kept)

    def stored(self, row: int, encoding: Encoding) -> ImageRecord:
        return read_bytes(*self.ticket(row, encoding))

    def stamps(self) -> np.ndarray:
        stamps: list[int] = []
        for batch in self._column.iter(_BATCH_ROWS):
            stamps += map(_stamp, batch.column(0).to_pylist())
            heartbeat.beat()
        return np.stack([np.arange(self.size), stamps], axis=1)

    def survey(self) -> Survey:
        """Images inside Arrow files are known by those files, and are not read at each start."""
        if not self._column.cache_files or self._value(0)["bytes"] is None:
            return super().survey()

        def digest() -> int:
            found = [os.stat(file["filename"]) for file in self._column.cache_files]
            states = [(one.st_size, one.st_mtime_ns) for one in found]
            # Their fingerprint covers what was done to the files since, such as a shuffle.
            return key_of(self._column._fingerprint, str(states))

        return Survey(distributed.once(f"arrow/{self.identity}", digest), cache(self.stamps))

    def _value(self, row: int) -> dict[str, Any]:
        (value,) = self._column[int(row)].column(0).to_pylist()
        if value is None:
            raise InputError(
                f"Row {row} of {self.title} has no image. Leave it out with dataset.filter."
            )
        return value

    def _bytes(self, row: int) -> bytes:
        value = self._value(row)
        try:
            return Path(value["path"]).read_bytes() if value["bytes"] is None else value["bytes"]
        except OSError as error:
            raise InputError(
                f"{value['path']}, in row {row} of {self.title}, cannot be read: {error.strerror}. "
                "Restore it, or leave the row out with dataset.filter."
            ) from None


def _stamp(value: dict[str, Any] | None) -> int:
    if value is None:
        return 0
    if value["bytes"] is not None:
        return key_of(value["bytes"])
    with suppress(OSError, TypeError):
        path = value["path"]
        found = os.stat(path)
        return key_of(str(path), found.st_size, found.st_mtime_ns, found.st_ctime_ns)
    return 0  # reading it gives the error, with the remedy


def _is_grey(data: bytes) -> bool | None:
    """From the file's header. None if that cannot be read, which decoding it will explain."""
    with suppress(OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return Image.getmodebase(Image.open(io.BytesIO(data)).mode) == "L"
    return None
