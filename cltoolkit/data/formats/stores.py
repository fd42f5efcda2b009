"""`from_store`: a packed store as a dataset, with no need of the files that it was packed from."""

import os
from functools import cached_property
from pathlib import Path

import numpy as np

from cltoolkit.base import files
from cltoolkit.base.console import say
from cltoolkit.base.errors import InputError
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.images.decoding import Encoding
from cltoolkit.data.images.records import ImageRecord
from cltoolkit.data.source import Source
from cltoolkit.data.store import checksummed
from cltoolkit.data.store.checksummed import DamagedFileError
from cltoolkit.data.store.manifests import Manifest, manifest_paths
from cltoolkit.data.store.reader import Store

_REMEDY = "Restore it from a copy, or pack the store again from its source files."


class StoredImages(Source):
    """It has the identity and fingerprint of its original, so a run can move from one to it."""

    lies_in_files = True
    store: Store

    def __init__(self, view: Manifest) -> None:
        super().__init__(len(view))
        self.view = view
        self.title = str(view.path.parent)
        self.store = view.store()

    @cached_property
    def identity(self) -> int:
        return self.view.metadata["identity"]

    @cached_property
    def fingerprint(self) -> int:
        return self.view.metadata["fingerprint"]

    def name(self, row: int) -> str:
        return self.view.name(row)

    def sample(self, row: int) -> ImageRecord:
        return self.store.sample(row)

    def is_read_in_place(self, encoding: Encoding) -> bool:
        packed = Encoding(*self.view.metadata["encoding"])
        if encoding.max_side not in (None, packed.max_side):
            raise InputError(
                f"{self.title} is read as it was packed, with max_side = {packed.max_side}. Leave "
                "loader.max_side out, or pack its source again."
            )
        return True


def from_store(path: str | os.PathLike[str], *, check: bool = False) -> Dataset:
    """A dataset from a store, which is what a loader or `cltoolkit pack` makes of image files.

    It has their labels and class names. The files themselves need no longer exist.

    Args:
        path: The store's folder, or one of the `view_*.json` files in it.
        check: Whether to read all of the store first, and compare it with its checksums.
    """
    path = files.expand(path)
    try:
        view = _fullest_view(path) if path.is_dir() else Manifest.read(path)
        if "labels" not in view.arrays:
            raise InputError(
                f"{path} was packed from a dataset with labels of its own, and does not hold "
                "them. Read that dataset."
            )
        source = StoredImages(view)
        if check and (damaged := source.store.damaged_files()):
            raise DamagedFileError(damaged[0])
    except DamagedFileError as damage:
        raise InputError(f"{damage}. {_REMEDY}") from None
    except OSError as error:
        raise InputError(
            f"{error.filename} cannot be read: {error.strerror}. Give a store's folder, as "
            "`cltoolkit pack` prints it."
        ) from None
    return Dataset.of(source, view.arrays["labels"], names=view.metadata["classes"])


def _fullest_view(folder: Path) -> Manifest:
    """The newest view that has the files of all others: never what a purge has left."""
    views = [Manifest(path, *checksummed.read(path)) for path in reversed(manifest_paths(folder))]
    if not views:
        raise InputError(_why_no_store(folder))
    fullest = max(views, key=len)
    names = fullest.arrays["keys"][:, 0]
    others = [view for view in views if view is not fullest]
    if not all(np.isin(view.arrays["keys"][:, 0], names).all() for view in others):
        listed = "; ".join(
            f"{view.path.name} has {len(view):,} images, from {view.name(0)}" for view in views
        )
        raise InputError(f"{folder} holds several datasets. Give the path of one: {listed}.")
    fullest.check_sizes()  # the segments of the others may have been deleted
    if others:
        say(f"{folder} has {len(views)} states of its source. The fullest is {fullest.path.name}.")
    if rivals := [view.path.name for view in others if _is_labelled_otherwise(view, fullest)]:
        raise InputError(
            f"The images in {folder} have been loaded with different labels. Give the path of one "
            f"of its views: {', '.join([fullest.path.name, *rivals])}. The first is the newest."
        )
    return fullest


def _is_labelled_otherwise(view: Manifest, other: Manifest) -> bool:
    """Whether two views of the same files differ in a file's label, or in the class names."""
    if len(view) != len(other) or not all("labels" in one.arrays for one in (view, other)):
        return False
    first, second = (
        one.arrays["labels"][one.arrays["keys"][:, 0].argsort(kind="stable")]
        for one in (view, other)
    )
    return view.metadata["classes"] != other.metadata["classes"] or not np.array_equal(
        first, second
    )


def _why_no_store(folder: Path) -> str:
    if folder.name.startswith("v1-"):
        return (
            f"{folder} is a store of format 1, which holds no labels. Run `cltoolkit pack` once "
            "while its source files are there: that adds them, and packs nothing again."
        )
    below = sorted({view.parent for view in folder.glob("*/view_*.json")})
    if below:
        return f"{folder} holds stores. Give one of them: {', '.join(map(str, below))}."
    return f"{folder} is not a store. Give a store's folder, as `cltoolkit pack` prints it."
