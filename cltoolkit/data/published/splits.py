"""Read a training and a test set from the user's own class folders or file lists."""

import logging
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np

from cltoolkit.base.console import say
from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.data.class_names import match_classes
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.file_lists import file_list
from cltoolkit.data.formats.folders import below_wrappers, image_folder, subfolders
from cltoolkit.data.formats.image_files import ImageFiles
from cltoolkit.data.index import grouped
from cltoolkit.data.locations import Location
from cltoolkit.data.overlap import refuse_overlap
from cltoolkit.data.published.roots import given
from cltoolkit.data.split_names import SPLIT_OF


def folder_splits(
    root: Location,
    *,
    test_fraction: float = 0.2,
    seed: int = 0,
    nested: bool = False,
    grey: bool = False,
    skip_bad: bool = False,
    cache_dir: Location | None = None,
) -> tuple[Dataset, Dataset]:
    """Read a training set and a test set from class folders, with classes matched by name.

    Args:
        root: It holds the folders `train` and `test` (or else `val`), or the class folders
            themselves.
        test_fraction: The share of each class that is held out, if there is no test folder.
        seed: Picks the images that are held out.
        nested: Whether the top folders are the classes, though all have the same subfolders.
        grey: Whether the images come out with one channel, and not as RGB.
        skip_bad: Whether to check every image first, and leave out those that do not decode.
        cache_dir: The folder that keeps the result of that check. By default it is
            `CLTOOLKIT_CACHE`, or else the user's cache.

    Returns:
        The training set and the test set.
    """
    check_fraction(test_fraction)
    folder = given(root, "the class folders, or train and test")
    read: Callable[[Path], Dataset] = partial(
        image_folder, nested=nested, grey=grey, skip_bad=skip_bad, cache_dir=cache_dir
    )
    train_folder, test_folder = _find_class_folders(folder)
    train = read(train_folder)
    if test_folder is None:
        return hold_out(train, test_fraction, seed, train_folder)
    return train, match_classes(read(test_folder), train.classes, str(test_folder))


def list_splits(
    train_list: Location,
    test_list: Location,
    root: Location | None = None,
    *,
    path_column: str | None = None,
    label_column: str | None = None,
    grey: bool = False,
    skip_bad: bool = False,
    cache_dir: Location | None = None,
) -> tuple[Dataset, Dataset]:
    """Read the images of two file lists. Where labels are names, classes are matched by name."""
    read = partial(file_list, root=root, grey=grey, skip_bad=skip_bad, cache_dir=cache_dir)
    train = read(train_list, path_column=path_column, label_column=label_column)
    test = read(test_list, path_column=path_column, label_column=label_column)
    if (train.names is None) != (test.names is None):
        named, numbered = (test_list, train_list) if test.names else (train_list, test_list)
        raise InputError(
            f"{named} labels its images with names, and {numbered} with numbers. Use one kind of "
            "label in both."
        )
    refuse_overlap(train, test)
    return train, match_classes(test, train.names or (), str(test_list))


def _find_class_folders(root: Path) -> tuple[Path, Path | None]:
    """Find the splits below any folders that only wrap the classes, as CUB's `images` does."""
    train, test = _find_splits(root)
    if below_wrappers(train) == train:
        return train, test
    if test is None:
        train, test = _find_splits(below_wrappers(train))
    inner = below_wrappers(train)
    if test is not None and (test / inner.relative_to(train)).is_dir():
        test /= inner.relative_to(train)
    say(f"The class folders are those in {inner}.")
    return inner, test


def _find_splits(root: Path) -> tuple[Path, Path | None]:
    """Find the folder of the training classes, and that of the test classes if there is one."""
    names = subfolders(root)
    words = {root / name: _split_word(name, names) for name in names}
    train = next((one for one, word in words.items() if SPLIT_OF.get(word) == "train"), None)
    if train is None:
        return root, None
    if len(names) == 1:
        return train, None
    classes = set(subfolders(train))
    held_out_words = [word for word, split in SPLIT_OF.items() if split != "train"]
    held_out = [one for word in held_out_words for one in words if words[one] == word]
    if held_out:
        # A competition's test folder has no labels, so no class folders.
        test = next((one for one in held_out if classes & set(subfolders(one))), held_out[0])
        if len(held_out) > 1:
            say(f"Of {' and '.join(one.name for one in held_out)}, {test} is the test set.")
        return train, test
    for name in names:
        if name != train.name and len(classes & set(subfolders(root / name))) > 1:
            raise InputError(
                f"{root / name} has the same class folders as {train}, so it looks like a split. "
                f"Rename it to test, or set benchmark.root (root in Python) to {train}."
            )
    return root, None  # trains are one of the classes


def _split_word(name: str, names: list[str]) -> str:
    """Return the split in a folder name such as `training_set` or `seg_test`, or else the name.

    Beside many folders it is a class, as `bullet_train` is.
    """
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    splits = [word for word in words if word in SPLIT_OF]
    has_test = any(word in other.lower() for other in names for word in ("test", "val"))
    return splits[0] if len(splits) == 1 and has_test and len(names) <= 4 else name.lower()


def check_fraction(test_fraction: float) -> None:
    if not 0 < test_fraction < 1:
        raise InputError(f"test_fraction is {test_fraction}. It must lie between 0 and 1, as 0.2.")


def hold_out(images: Dataset, fraction: float, seed: int, folder: Path) -> tuple[Dataset, Dataset]:
    """Hold out a share of each class by file name, so a new file moves at most one other."""
    source = cast(ImageFiles, images.sources[0])
    keys = np.array([key_of("hold out", seed, source.names.name(row)) for row in images.rows])
    in_test = np.zeros(len(images), bool)
    untested = []
    for label, where in grouped(images.targets):
        count = min(max(round(fraction * len(where)), 1), len(where) - 1)
        in_test[where[np.argsort(keys[where], kind="stable")[:count]]] = True
        if count == 0:
            untested.append(images.classes[label])
    if not in_test.any():
        raise InputError(
            f"Each class in {folder} has one image, so none is left to test. Add more."
        )
    if untested:
        examples = ", ".join(untested[:5])
        say(f"{len(untested)} classes have one image and no test: {examples}", logging.WARNING)
    return images.subset(~in_test), images.subset(in_test)
