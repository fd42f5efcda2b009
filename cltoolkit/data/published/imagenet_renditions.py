"""Read ImageNet-R (Hendrycks et al.): renditions of 200 ImageNet classes, a folder for each WNID.

It was published as a test set, so it has no split of its own.
"""

from pathlib import Path

import numpy as np

from cltoolkit.base.errors import InputError
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.folders import from_files
from cltoolkit.data.locations import Location
from cltoolkit.data.published.imagenets import in_class_folders, wnid_folders
from cltoolkit.data.published.roots import given, inner_or_own
from cltoolkit.data.published.splits import hold_out

_CLASSES = 200
_TEST_FRACTION = 0.2
_SPLIT_SEED = 0  # never the run's seed: all runs must be tested on the same images


def imagenet_r(
    root: Location, *, skip_bad: bool = False, cache_dir: Location | None = None
) -> tuple[Dataset, Dataset]:
    """Read the folders `train` and `test`, or else hold out a fixed fifth of each class."""
    folder = inner_or_own(given(root, "ImageNet-R"), "imagenet-r")

    def read(place: Path, wnids: list[str]) -> Dataset:
        label_of = {wnid: label for label, wnid in enumerate(wnids)}
        listing = in_class_folders(place, wnids)
        names = [name for name, _ in listing]
        labels = np.array([label_of[wnid] for _, wnid in listing])
        return from_files(place, names, labels, wnids, skip_bad=skip_bad, cache_dir=cache_dir)

    if (folder / "train").is_dir():
        wnids = _classes_in(folder / "train")
        return read(folder / "train", wnids), read(folder / "test", wnids)
    return hold_out(read(folder, _classes_in(folder)), _TEST_FRACTION, _SPLIT_SEED, folder)


def _classes_in(folder: Path) -> list[str]:
    wnids = wnid_folders(folder)
    if len(wnids) != _CLASSES:
        raise InputError(
            f"{folder} has {len(wnids)} class folders such as n01443537, and ImageNet-R has "
            f"{_CLASSES}. Unpack imagenet-r.tar, and set benchmark.root (root in Python) to its "
            "folder imagenet-r."
        )
    return wnids
