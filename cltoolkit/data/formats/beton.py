"""Read a user's own `.beton` file in place."""

import os
from functools import cached_property
from pathlib import Path

import numpy as np

from cltoolkit.base import files
from cltoolkit.base.errors import InputError, explained
from cltoolkit.base.keys import key_of
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.digests import file_digest
from cltoolkit.data.formats.beton_format import load_ffcv, open_file
from cltoolkit.data.formats.beton_writer import JPEG_MODE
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
)
from cltoolkit.data.labels import as_labels
from cltoolkit.data.locations import Location
from cltoolkit.data.store.reader import SelfStored, Store


class BetonImages(SelfStored):
    """Serve the images of a user's `.beton` file, which needs no packing."""

    def __init__(self, path: Path, table: np.ndarray, field: str) -> None:
        super().__init__(Store([path], table))
        self.field = field

    def fingerprint(self) -> str:
        return f"{self.field} {file_digest(self.store.paths[0])}"

    @cached_property
    def _id_key(self) -> int:
        return key_of(self.store.table, self.read_image(0).data, self.read_image(-1).data)


def from_beton(path: str | os.PathLike[str], image: str = "image", label: str = "label") -> Dataset:
    """Read a dataset in place from one of FFCV's `.beton` files. FFCV must be installed.

    Args:
        path: The file.
        image: The name of its RGBImageField.
        label: The name of its IntField.
    """
    fields = load_ffcv().fields
    path = files.expand(path)
    with explained(f"{path} cannot be read", "Check the path."):
        try:
            reader = open_file(path)
        except ValueError as error:
            raise InputError(
                f"{path} is not a whole .beton file: {error}. Write it again."
            ) from None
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


def beton_splits(root: Location) -> tuple[Dataset, Dataset]:
    """Read `train.beton` in `root`, and `test.beton` or else `val.beton`."""
    folder = files.expand(root)
    held_out = "test.beton" if (folder / "test.beton").exists() else "val.beton"
    return from_beton(folder / "train.beton"), from_beton(folder / held_out)
