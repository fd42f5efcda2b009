"""Hugging Face datasets, read by column so that no image is decoded to find a label."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cltoolkit.base import stopping
from cltoolkit.base.errors import InputError, explained
from cltoolkit.base.keys import key_of, keys_of
from cltoolkit.data import digests
from cltoolkit.data.images.decoding import ImageFile
from cltoolkit.data.labels import Column, Labels, parse_labels
from cltoolkit.data.source import Packable, Sample

_PROBES = 32
_BATCH_ROWS = 256


def is_plain(dataset: Any) -> bool:
    """Whether it is a Hugging Face dataset whose columns are its rows: one with no transform."""
    library = sys.modules.get("datasets")
    is_theirs = type(dataset) is getattr(library, "Dataset", None)
    return is_theirs and dataset.format["type"] != "custom"


def labels_of(dataset: Any, column: str) -> Labels | None:
    """Parse a column of whole numbers or of names. Any other holds targets, and not classes."""
    feature = dataset.features[column]
    kind = str(getattr(feature, "dtype", ""))
    if not kind.startswith(("int", "uint", "bool", "string", "large_string")):
        return None
    values = dataset.select_columns([column]).with_format("arrow")[:].column(0).to_pylist()
    classes = getattr(feature, "names", None)
    if (
        classes is None
        and "string" not in kind
        and None not in values
        and min(values, default=0) < 0
    ):
        return None
    labels = parse_labels(Column(values, lambda row: f"Row {row} of the dataset's {column!r}"))
    return labels if classes is None else Labels(labels.values, tuple(classes))


def has_image_files(dataset: Any, column: str) -> bool:
    """Whether `column` holds image files, or their paths on this machine."""
    feature = dataset.features[column]
    if type(feature).__name__ != "Image" or feature.mode not in (None, "RGB", "L"):
        return False
    if not len(dataset):
        return False
    (first,) = dataset.with_format("arrow")[0].column(column).to_pylist()
    return first is not None and (first["bytes"] is not None or os.path.isfile(first["path"]))


class ImageColumn(Packable):
    """A column of image files. Its store keeps their bytes, however small the images are."""

    _cached_attributes = ("_content_key", "_digests")

    def __init__(self, dataset: Any, column: str, labels: Labels, grey: bool | None) -> None:
        self.labels, self.classes = labels
        self._name = column
        self._column = dataset.select_columns([column]).with_format("arrow")
        self._probes = np.unique(np.linspace(0, len(self) - 1, _PROBES).astype(int)).tolist()
        mode = dataset.features[column].mode
        self._is_guessed_grey = (
            grey is None and mode is None and all(map(_is_grey, map(self.read_image, self._probes)))
        )
        is_grey = (mode == "L" or self._is_guessed_grey) if grey is None else grey
        self.channels = 1 if is_grey else 3

    def __len__(self) -> int:
        return len(self._column)

    def __getitem__(self, row: int) -> Sample:
        data = self.read_image(row)
        title = f"Row {row} of {self._title}"
        if self._is_guessed_grey and _is_grey(data) is False:
            raise InputError(
                f"{title} is in colour, and the others that were looked at are grey. Pass "
                "grey=False to from_rows, or grey=True."
            )
        return Sample(ImageFile(data, title, self.channels, keeps_bytes=True))

    def read_image(self, row: int) -> bytes:
        value = self._value(row)
        if value["bytes"] is not None:
            return value["bytes"]
        problem = f"{value['path']}, in row {row} of {self._title}, cannot be read"
        with explained(problem, "Restore it, or leave the row out with dataset.filter."):
            return Path(value["path"]).read_bytes()

    def fingerprint(self) -> int:
        return key_of(self._digests)

    def digests(self, rows: np.ndarray) -> np.ndarray:
        return self._digests[rows]

    @property
    def _title(self) -> str:
        return f"the Hugging Face column {self._name!r}"

    @cached_property
    def _id_key(self) -> int:
        return key_of(self.channels, np.asarray(self.labels), *map(self.read_image, self._probes))

    @cached_property
    def _digests(self) -> np.ndarray:
        """Images in files, or inside Arrow files, are not read again while those are unchanged."""

        def compute(rows: np.ndarray) -> Iterator[int]:
            return (key_of(self.read_image(row)) for row in rows.tolist())

        arrow_files = [file["filename"] for file in self._column.cache_files]
        if self._value(0)["bytes"] is None:
            place = Path(self._value(0)["path"]).absolute().parent
            stamps = np.array([_stamp(value) for value in self._values()], np.int64)
        elif arrow_files:
            place = Path(arrow_files[0])
            states = (digests.stamp_of(name, os.stat(name)) for name in arrow_files)
            # Their fingerprint covers what was done to the files since, such as a shuffle.
            stamps = keys_of(key_of(self._column._fingerprint, *states), np.arange(len(self)))
        else:
            return np.array(
                [key_of((one or {}).get("bytes") or _stamp(one)) for one in self._values()]
            )
        return digests.cached(place, self._id_key, key_of(stamps), lambda: stamps, compute, None)

    def _values(self) -> Iterator[dict[str, Any] | None]:
        for batch in self._column.iter(_BATCH_ROWS):
            yield from batch.column(0).to_pylist()
            stopping.check()

    def _value(self, row: int) -> dict[str, Any]:
        (value,) = self._column[int(row)].column(0).to_pylist()
        if value is None:
            raise InputError(
                f"Row {row} of {self._title} has no image. Leave it out with dataset.filter."
            )
        return value


def _stamp(value: dict[str, Any] | None) -> int:
    if value is None:
        return 0
    if value["bytes"] is not None:
        return key_of(value["bytes"])
    with suppress(OSError, TypeError):
        return digests.stamp_of(str(value["path"]), os.stat(value["path"]))
    return 0  # reading it gives the error, with the remedy


def _is_grey(data: bytes) -> bool | None:
    """From the file's header. None if that cannot be read, which decoding it will explain."""
    with suppress(OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return Image.getmodebase(Image.open(io.BytesIO(data)).mode) == "L"
    return None
