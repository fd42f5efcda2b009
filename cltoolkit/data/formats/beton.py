"""A user's own `.beton` files, read and written."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from cltoolkit.base import files
from cltoolkit.base.console import progress_bar
from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.base.threads import in_order
from cltoolkit.data.convert import as_dataset
from cltoolkit.data.dataset import Dataset, as_labels
from cltoolkit.data.formats.beton_format import load_ffcv, open_file
from cltoolkit.data.formats.beton_writer import JPEG_MODE, for_ffcv, write_images
from cltoolkit.data.images.decoding import Encoding
from cltoolkit.data.images.records import (
    ADDRESS,
    BYTES,
    CHANNELS,
    COLUMNS,
    FOREIGN_JPEG,
    HEIGHT,
    KIND,
    RAW,
    WIDTH,
    ImageRecord,
)
from cltoolkit.data.source import Source
from cltoolkit.data.store.reader import Store

_READING_THREADS = 8


class BetonImages(Source):
    """A user's `.beton` file. It is its own store."""

    lies_in_files = True
    store: Store
    field = "image"

    def __init__(self, path: Path, table: np.ndarray, field: str) -> None:
        super().__init__(len(table))
        self.field = field
        self.store = Store([path], table)

    @cached_property
    def identity(self) -> int:
        return key_of(self.store.table, self.sample(0).data, self.sample(self.size - 1).data)

    def sample(self, row: int) -> ImageRecord:
        return self.store.sample(row)


def from_beton(path: str | os.PathLike[str], image: str = "image", label: str = "label") -> Dataset:
    """A dataset from one of FFCV's `.beton` files, read in place. FFCV must be installed.

    Args:
        path: The file.
        image: The name of its RGBImageField.
        label: The name of its IntField.
    """
    fields = load_ffcv().fields
    path = files.expand(path)
    try:
        reader = open_file(path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise InputError(f"{path} is not a whole .beton file: {error}. Write it again.") from None
    columns = {}
    for name, kind in ((image, fields.RGBImageField), (label, fields.IntField)):
        if not isinstance(reader.handlers.get(name), kind):
            found = ", ".join(f"{n} ({type(f).__name__})" for n, f in reader.handlers.items())
            raise InputError(
                f"{path} has no {kind.__name__} called {name!r}. It has {found}. Name the fields "
                "with image= and label=."
            )
        columns[name] = reader.metadata[f"f{reader.field_names.index(name)}"]
    pictures = columns[image]
    allocations = np.sort(reader.alloc_table, order="ptr")
    if len(allocations) < len(pictures):
        raise InputError(f"{path} is not a whole .beton file: it is cut off. Write it again.")
    table = np.zeros((len(pictures), COLUMNS + 1), np.int64)
    table[:, ADDRESS] = pictures["data_ptr"]
    table[:, BYTES] = allocations["size"][allocations["ptr"].searchsorted(pictures["data_ptr"])]
    table[:, HEIGHT] = pictures["height"]
    table[:, WIDTH] = pictures["width"]
    table[:, CHANNELS] = 3
    table[:, KIND] = np.where(pictures["mode"] == JPEG_MODE, FOREIGN_JPEG, RAW)
    return Dataset.of(BetonImages(path, table, image), as_labels(columns[label], len(table)))


def write_beton(images: Any, path: str | os.PathLike[str]) -> None:
    """Write a dataset for FFCV, with the fields "image" (RGBImageField) and "label" (IntField).

    Large JPEGs keep their bytes, and all other images are written as pixels.

    Args:
        images: `Dataset`, or a map-style torch dataset of RGB uint8 images that does not augment.
        path: The `.beton` file to write.
    """
    load_ffcv()
    images = as_dataset(images).compact()
    path = files.expand(path)
    if not len(images):
        raise InputError(f"There are no images to write to {path}. Give at least one.")
    for source in images.sources:
        if obstacle := source.obstacle(may_run_code=True):
            raise InputError(
                f"{path} cannot be written: {obstacle}. Give a dataset without a transform."
            )
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file, such as {path / 'train.beton'}.")

    def read(place: int) -> ImageRecord:
        source = images.sources[images.source_of[place]]
        return for_ffcv(source.stored(images.rows[place], Encoding()), place)

    def samples() -> Iterator[ImageRecord]:
        with progress_bar() as show:
            for done, sample in enumerate(in_order(read, range(len(images)), threads), 1):
                show("Writing", done, len(images), "")
                yield sample

    threads = _READING_THREADS if all(source.lies_in_files for source in images.sources) else 1
    labels = images.targets
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as unfinished:
            write_images(unfinished, samples(), labels)
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror}. Choose another place."
        ) from None
