"""Read MNIST and Fashion-MNIST from their four IDX files."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from cltoolkit.base.errors import InputError
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.arrays import from_arrays
from cltoolkit.data.locations import Location
from cltoolkit.data.published.roots import downloaded, given

_CLASSES = {
    "MNIST": tuple("0123456789"),
    "FashionMNIST": (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
}
# The two sets use the same file names, so only their content tells them apart.
_FIRST_LABELS = {
    (5, 0, 4, 1, 9, 2, 1, 3, 1, 4, 3, 5): "MNIST",
    (9, 0, 0, 3, 0, 2, 7, 2, 5, 5, 0, 9): "FashionMNIST",
}
_GZIP_MAGIC = b"\x1f\x8b"
_UINT8 = 8
_REMEDY = "Copy it again or, if it is in the cache, delete its folder."


def mnist(
    root: Location | None = None, cache_dir: Location | None = None
) -> tuple[Dataset, Dataset]:
    """Read MNIST (LeCun, Cortes and Burges) from `root`, or else download it into `cache_dir`."""
    return _read_set("MNIST", root, cache_dir)


def fashion_mnist(
    root: Location | None = None, cache_dir: Location | None = None
) -> tuple[Dataset, Dataset]:
    """Read Fashion-MNIST (Zalando Research) from `root`, or else download it into `cache_dir`."""
    return _read_set("FashionMNIST", root, cache_dir)


def fashion_mnist_sample() -> tuple[Dataset, Dataset]:
    """Read the small dataset that comes with the package, for trying things with no download.

    Returns:
        The first 500 training images and the first 100 test images of each of Fashion-MNIST's ten
            classes. They are grey, and have 28 x 28 pixels.
    """
    return fashion_mnist(Path(__file__).with_name("sample"))


def _read_set(name: str, root: Location | None, cache: Location | None) -> tuple[Dataset, Dataset]:
    folder = downloaded(name, name, cache) if root is None else given(root, name)
    homes = [folder / name / "raw", folder / "raw", folder / name, folder]
    home = next((home for home in homes if any(home.glob("*idx?-ubyte*"))), folder)
    train, test = (_read_split(home, split, _CLASSES[name]) for split in ("train", "t10k"))
    found = _FIRST_LABELS.get(tuple(train.targets[:12].tolist()), name)
    if found != name:
        raise InputError(
            f"{home} holds {found}, not {name}. Change benchmark.root or benchmark.dataset."
        )
    return train, test


def _read_split(folder: Path, split: str, classes: tuple[str, ...]) -> Dataset:
    image_file = _find(folder, f"{split}-images", 3)
    label_file = _find(folder, f"{split}-labels", 1)
    pixels = _read_idx(image_file, 3)
    labels = _read_idx(label_file, 1)
    if len(pixels) != len(labels):
        raise InputError(
            f"{image_file} has {len(pixels)} images, but {label_file} has {len(labels)} labels. "
            "Take all four files from one copy of the dataset."
        )
    if labels.max(initial=0) >= len(classes):
        raise InputError(
            f"{label_file} has the label {labels.max()}, and this dataset's end at "
            f"{len(classes) - 1}. Check that benchmark.root holds the right dataset."
        )
    return from_arrays(pixels, labels, classes)


def _find(folder: Path, stem: str, dimensions: int) -> Path:
    """Find the file under any of its usual names. Prefer an unpacked one, which reads faster."""
    names = [f"{stem}{mark}idx{dimensions}-ubyte{end}" for end in ("", ".gz") for mark in "-."]
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise InputError(
        f"{folder} has no {names[0]}, gzipped or not. Set benchmark.root (root in Python) to a "
        "folder with all four IDX files or, if this one is in the cache, delete it."
    )


def _read_idx(path: Path, dimensions: int) -> np.ndarray:
    """Read an IDX file: two zeros, the type, the number of dimensions, their sizes, the data."""
    try:
        data = path.read_bytes()
        if data.startswith(_GZIP_MAGIC):  # browsers unpack a download and keep its name
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is cut off or unreadable ({error}). {_REMEDY}") from None
    header = 4 + 4 * dimensions
    if len(data) < header or data[:4] != bytes([0, 0, _UINT8, dimensions]):
        kind = "labels" if dimensions == 1 else "images"
        raise InputError(f"{path} is not an IDX file of {kind}. {_REMEDY}")
    shape = struct.unpack_from(f">{dimensions}I", data, 4)
    if len(data) - header != math.prod(shape):
        raise InputError(
            f"{path} is cut off or damaged: it holds {len(data) - header:,} bytes of data, and "
            f"its header says {math.prod(shape):,}. {_REMEDY}"
        )
    return np.frombuffer(data, np.uint8, offset=header).reshape(shape).copy()
