"""Read a packed store as a dataset, without the files that it was packed from."""

import os
from pathlib import Path

import numpy as np

from cltoolkit.base import files
from cltoolkit.base.console import say
from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.images.decoding import Encoding
from cltoolkit.data.store import checksummed
from cltoolkit.data.store.checksummed import DamagedFileError
from cltoolkit.data.store.manifests import Manifest, manifest_paths
from cltoolkit.data.store.reader import SelfStored

_REMEDY = "Restore it from a copy, or pack the store again from its source files."


class StoredImages(SelfStored):
    """Serve a store's images with the ids and digests of their files, so a run resumes on it."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest.store())
        self.manifest = manifest
        self.channels = manifest.metadata.get("channels", self.channels)

    def fingerprint(self) -> int:
        return key_of(self.digests(np.arange(len(self))))

    def digests(self, rows: np.ndarray) -> np.ndarray:
        arrays = self.manifest.arrays
        return arrays["digests"][rows] if "digests" in arrays else arrays["keys"][rows, 1]

    def is_read_in_place(self, encoding: Encoding) -> bool:
        packed = Encoding(*self.manifest.metadata["encoding"])
        if encoding.max_side not in (None, packed.max_side):
            raise InputError(
                f"{self._title} is read as it was packed, with max_side = {packed.max_side}. Leave "
                "loader.max_side out, or pack its source again."
            )
        return True

    @property
    def names(self) -> Manifest:
        return self.manifest

    @property
    def _title(self) -> str:
        return str(self.manifest.path.parent)

    @property
    def _id_key(self) -> int:
        return self.manifest.metadata["identity"]

    def _legacy_fingerprint(self) -> int:
        return self.manifest.metadata["fingerprint"]


def from_store(path: str | os.PathLike[str], *, check: bool = False) -> Dataset:
    """Read a dataset from a store, which a loader or `cltoolkit pack` makes of image files.

    It has their labels and class names. The files themselves need no longer exist.

    Args:
        path: The store's folder, or one of the `view_*.json` files in it.
        check: Whether to read all of the store first, and compare it with its checksums.
    """
    path = files.expand(path)
    try:
        manifest = _fullest_manifest(path) if path.is_dir() else Manifest.read(path)
        if "labels" not in manifest.arrays:
            raise InputError(
                f"{path} was packed from a dataset with labels of its own, and does not hold "
                "them. Read that dataset."
            )
        source = StoredImages(manifest)
        if check and (damaged := source.store.damaged_files()):
            raise DamagedFileError(damaged[0])
    except DamagedFileError as damage:
        raise InputError(f"{damage}. {_REMEDY}") from None
    except OSError as error:
        raise InputError(
            f"{error.filename} cannot be read: {error.strerror}. Give a store's folder, as "
            "`cltoolkit pack` prints it."
        ) from None
    return Dataset.of(source, manifest.arrays["labels"], names=manifest.metadata["classes"])


def _fullest_manifest(folder: Path) -> Manifest:
    """Read the newest manifest that lists all files, so that deleted ones stay available."""
    manifests = [
        Manifest(path, *checksummed.read(path)) for path in reversed(manifest_paths(folder))
    ]
    if not manifests:
        raise InputError(_why_no_store(folder))
    fullest = max(manifests, key=len)
    names = fullest.arrays["keys"][:, 0]
    others = [manifest for manifest in manifests if manifest is not fullest]
    if not all(np.isin(manifest.arrays["keys"][:, 0], names).all() for manifest in others):
        listed = "; ".join(
            f"{manifest.path.name} has {len(manifest):,} images, from {manifest.name(0)}"
            for manifest in manifests
        )
        raise InputError(f"{folder} holds several datasets. Give the path of one: {listed}.")
    fullest.check_sizes()  # the segments of the others may have been deleted
    if others:
        say(
            f"{folder} has {len(others) + 1} states of its source. "
            f"The fullest is {fullest.path.name}."
        )
    if rivals := [
        manifest.path.name for manifest in others if _is_labelled_otherwise(manifest, fullest)
    ]:
        raise InputError(
            f"The images in {folder} have been loaded with different labels. Give the path of one "
            f"of its manifests: {', '.join([fullest.path.name, *rivals])}. The first is the newest."
        )
    return fullest


def _is_labelled_otherwise(manifest: Manifest, other: Manifest) -> bool:
    """Return whether two manifests of the same files differ in a label or a class name."""
    if len(manifest) != len(other) or not all("labels" in one.arrays for one in (manifest, other)):
        return False
    first, second = (
        one.arrays["labels"][one.arrays["keys"][:, 0].argsort(kind="stable")]
        for one in (manifest, other)
    )
    return manifest.metadata["classes"] != other.metadata["classes"] or not np.array_equal(
        first, second
    )


def _why_no_store(folder: Path) -> str:
    if folder.name.startswith("v1-"):
        return (
            f"{folder} is a store of format 1, which holds no labels. Run `cltoolkit pack` once "
            "while its source files are there: that adds them, and packs nothing again."
        )
    below = sorted({manifest.parent for manifest in folder.glob("*/view_*.json")})
    if below:
        return f"{folder} holds stores. Give one of them: {', '.join(map(str, below))}."
    return f"{folder} is not a store. Give a store's folder, as `cltoolkit pack` prints it."
