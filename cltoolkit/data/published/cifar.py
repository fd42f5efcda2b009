"""Read CIFAR-10 and CIFAR-100 (Krizhevsky, Nair and Hinton), from their "python version"."""

import io
import pickle
import tarfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cltoolkit.base.errors import InputError
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.arrays import from_arrays
from cltoolkit.data.locations import Location
from cltoolkit.data.published.roots import downloaded, given

_REMEDY = "Copy it again or, if it is in the cache, delete its folder."


class _Layout(NamedTuple):
    name: str
    folder: str
    archive: str
    train: tuple[str, ...]
    test: str
    meta: str
    label_key: str


_CIFAR10 = _Layout(
    name="CIFAR10",
    folder="cifar-10-batches-py",
    archive="cifar-10-python.tar.gz",
    train=tuple(f"data_batch_{number}" for number in range(1, 6)),
    test="test_batch",
    meta="batches.meta",
    label_key="label",
)
_CIFAR100 = _Layout(
    name="CIFAR100",
    folder="cifar-100-python",
    archive="cifar-100-python.tar.gz",
    train=("train",),
    test="test",
    meta="meta",
    label_key="fine_label",
)


def cifar10(
    root: Location | None = None, cache_dir: Location | None = None
) -> tuple[Dataset, Dataset]:
    """Read CIFAR-10 from `root`, or else download it into `cache_dir`."""
    return _read_set(_CIFAR10, root, cache_dir)


def cifar100(
    root: Location | None = None, cache_dir: Location | None = None
) -> tuple[Dataset, Dataset]:
    """Read CIFAR-100 with its fine labels from `root`, or else download it into `cache_dir`."""
    return _read_set(_CIFAR100, root, cache_dir)


def _read_set(
    layout: _Layout, root: Location | None, cache: Location | None
) -> tuple[Dataset, Dataset]:
    if root is None:
        folder = downloaded(layout.name, layout.folder, cache)
    else:
        folder = given(root, layout.name)
    place, contents = _read_files(folder, layout)

    def load(name: str, *keys: str) -> list[Any]:
        if name not in contents:
            raise InputError(
                f"{place} has no {name}. Set benchmark.root (root in Python) to a folder with a "
                f"whole {layout.folder} or {layout.archive} or, if this is the cache, delete it."
            )
        return _unpickle(place / name, contents.pop(name), keys)

    (classes,) = load(layout.meta, f"{layout.label_key}_names")

    def split(names: tuple[str, ...]) -> Dataset:
        rows, labels = zip(*(load(n, "data", f"{layout.label_key}s") for n in names), strict=True)
        planes = np.concatenate(rows).reshape(-1, 3, 32, 32)
        return from_arrays(planes.transpose(0, 2, 3, 1), np.concatenate(labels), classes)

    return split(layout.train), split((layout.test,))


def _read_files(folder: Path, layout: _Layout) -> tuple[Path, dict[str, bytes]]:
    """Return the dataset's folder or archive, and the bytes of the wanted files in it."""
    wanted = {*layout.train, layout.test, layout.meta}
    places = (folder / layout.folder, folder / layout.archive)
    place = next((place for place in places if place.exists()), folder)
    try:
        if place.is_dir():
            return place, {n: (place / n).read_bytes() for n in wanted if (place / n).is_file()}
        contents = {}
        with tarfile.open(place) as archive:  # read in memory, as the folder may be read-only
            for member in archive:
                name = Path(member.name).name
                if name in wanted and (file := archive.extractfile(member)):
                    contents[name] = file.read()
            while archive.fileobj and archive.fileobj.read(2**20):  # gzip checks at its end
                pass
        return place, contents
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        reason = " ".join(str(error).split())
        raise InputError(f"{place} is cut off or unreadable ({reason}). {_REMEDY}") from None


class _ArraysOnly(pickle.Unpickler):
    """Unpickle only plain values and numpy arrays. The stock unpickler runs arbitrary code."""

    ALLOWED = (
        ("numpy", "dtype"),
        ("numpy", "ndarray"),
        ("numpy._core.multiarray", "_reconstruct"),
        ("numpy._core.numeric", "_frombuffer"),
    )

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")
        if (module, name) not in self.ALLOWED:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(module, name)


def _unpickle(path: Path, data: bytes, keys: tuple[str, ...]) -> list[Any]:
    try:
        entries = _ArraysOnly(io.BytesIO(data), encoding="latin1").load()  # written by Python 2
        values = [entries[key] for key in keys]
        if keys[0] == "data" and np.shape(values[0]) != (len(values[1]), 3 * 32 * 32):
            raise ValueError(f"it has {len(values[1])} labels for pixels of {np.shape(values[0])}")
    except Exception as error:  # a damaged pickle can raise nearly anything
        reason = f"it has no entry {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is cut off or is not CIFAR ({reason}). {_REMEDY}") from None
    return values
