"""A training and a test set from the shards, or the packed stores, below a folder."""

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path

from cltoolkit.base.console import say
from cltoolkit.base.errors import InputError
from cltoolkit.data.convert import match_classes
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.folders import Location
from cltoolkit.data.formats.shard_index import Unlabelled
from cltoolkit.data.formats.shards import index_folder, is_shard, refuse_if_vanished
from cltoolkit.data.formats.stores import from_store
from cltoolkit.data.published.roots import given
from cltoolkit.data.published.splits import check_fraction, hold_out

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
}


def shard_splits(
    root: Location,
    read: Callable[[list[Path]], Dataset],
    suffixes: tuple[str, ...],
    cache_dir: Location | None,
) -> tuple[Dataset, Dataset]:
    """The shards with `train` in their path, and those with `test` or else `val`."""
    folder = given(root, "the shards")
    shards = _find(folder, suffixes)
    splits = _by_split(folder, shards)
    held_out = [name for name in ("test", "val") if name in splits]
    if "train" not in splits or not held_out:
        found = f"{len(shards)}, such as {shards[0].relative_to(folder)}" if shards else "none"
        raise InputError(
            f"{folder} needs {suffixes[0]} files for training and for testing, and has {found}. "
            f"Name them as in train-000{suffixes[0]} and test-000{suffixes[0]}, or put them in the "
            "folders train and test."
        )
    refuse_if_vanished(f"{folder}/**/*{suffixes[0]}", shards, index_folder(cache_dir))
    train = read(splits["train"])
    try:
        test = read(splits[held_out[0]])
    except Unlabelled as error:  # as a competition's test set is
        if len(held_out) == 1:
            raise
        say(f"{error} The validation shards are the test set.", logging.WARNING)
        return _matched(train, read(splits["val"]), f"the validation shards in {folder}")
    if len(held_out) > 1:
        say(f"Of the test and validation shards in {folder}, the first are the test set.")
    return _matched(train, test, f"the test shards in {folder}")


def store_splits(
    root: Location, test: Location | None, test_fraction: float, seed: int
) -> tuple[Dataset, Dataset]:
    """The store `root`, and the store `test` or else the share that `folder_splits` holds out."""
    train = from_store(root)
    if test is not None:
        return _matched(train, from_store(test), str(test))
    check_fraction(test_fraction)
    say(f"No store is named in benchmark.args.test, so {test_fraction:.0%} of {root} is held out.")
    return hold_out(train, test_fraction, seed, Path(root))


def _matched(train: Dataset, test: Dataset, where: str) -> tuple[Dataset, Dataset]:
    if (train.names is None) != (test.names is None):
        raise InputError(
            f"Of the training data and {where}, one has names for its classes and the other only "
            "numbers. Use one kind of label in both."
        )
    return train, match_classes(test, train.names or (), where)


def _find(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    shards = []
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        is_new = real not in visited  # not a link back to a parent
        visited.add(real)
        folders[:] = [name for name in folders if is_new and not name.startswith(".")]
        shards += [Path(parent, name) for name in names if is_new and is_shard(name, suffixes)]
    return sorted(shards)


def _by_split(folder: Path, shards: list[Path]) -> dict[str, list[Path]]:
    """The first part of a path that names a split decides."""
    splits: dict[str, list[Path]] = {}
    homes: dict[str, Path] = {}
    for shard in shards:
        parts = shard.relative_to(folder).parts
        for depth, part in enumerate(parts):
            words = [word for word in re.findall("[a-z]+", part.lower()) if word in _SPLITS]
            if not words:
                continue
            split = _SPLITS[words[-1]]
            home = folder.joinpath(*parts[: min(depth + 1, len(parts) - 1)])
            if homes.setdefault(split, home) != home:
                raise InputError(
                    f"{homes[split]} and {home} both hold {split} shards. Set benchmark.root (root "
                    "in Python) to the folder of one dataset."
                )
            splits.setdefault(split, []).append(shard)
            break
    if splits and (unused := sorted(set(shards).difference(*splits.values()))):
        raise InputError(
            f"{len(unused)} shards name no split, such as {unused[0]}. Put train or test in their "
            "names, or move them out of the folder."
        )
    return splits
