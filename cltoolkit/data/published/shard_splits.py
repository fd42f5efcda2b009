"""A training and a test set from the shards, or the packed stores, below a folder."""

import logging
import re
from pathlib import Path

from cltoolkit.base.console import say
from cltoolkit.base.errors import InputError
from cltoolkit.data.class_names import match_classes
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.shards import ShardReader
from cltoolkit.data.formats.stores import from_store
from cltoolkit.data.labels import MissingLabelError
from cltoolkit.data.locations import File, Location, title_of
from cltoolkit.data.published.roots import given
from cltoolkit.data.published.splits import check_fraction, hold_out
from cltoolkit.data.remote.objects import is_url
from cltoolkit.data.split_names import SPLIT_OF


def find_splits(root: Location, reader: ShardReader) -> dict[str, list[File]]:
    """List the shards of "train", then those of "test" and of "val" as far as there are any."""
    suffixes = reader.format.suffixes
    folder = title_of(root if is_url(root) else given(root, "the shards")).rstrip("/")
    shards = reader.storage.find_below(root, suffixes)
    splits = _by_split(folder, shards)
    if "train" not in splits or len(splits) == 1:
        example = title_of(shards[0]).removeprefix(f"{folder}/") if shards else None
        found = f"{len(shards)}, such as {example}" if shards else "none"
        raise InputError(
            f"{folder} needs {suffixes[0]} files for training and for testing, and has {found}. "
            f"Name them as in train-000{suffixes[0]} and test-000{suffixes[0]}, or put them in the "
            "folders train and test."
        )
    reader.storage.refuse_if_vanished(f"{folder}/**/*{suffixes[0]}", shards)
    return {name: splits[name] for name in ("train", "test", "val") if name in splits}


def shard_splits(root: Location, reader: ShardReader) -> tuple[Dataset, Dataset]:
    """Read the shards with `train` in their path, and those with `test` or else `val`."""
    folder = title_of(root)
    training, *held_out = find_splits(root, reader).values()
    room = reader.storage.reserve([*training, *held_out[0]])  # before the first download
    train = reader.read(training)
    try:
        test = reader.read(held_out[0])
    except MissingLabelError as error:  # as a competition's test set is
        if len(held_out) == 1:
            raise
        say(f"{error} The validation shards are the test set.", logging.WARNING)
        return _matched(train, reader.read(held_out[1]), f"the validation shards in {folder}")
    finally:
        del room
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


def _by_split(folder: str, shards: list[File]) -> dict[str, list[File]]:
    """The first part of a path that names a split decides."""
    splits: dict[str, list[File]] = {}
    homes: dict[str, str] = {}
    for shard in shards:
        parts = title_of(shard).removeprefix(f"{folder}/").split("/")
        for depth, part in enumerate(parts):
            words = [word for word in re.findall("[a-z]+", part.lower()) if word in SPLIT_OF]
            if not words:
                continue
            split = SPLIT_OF[words[-1]]
            home = "/".join([folder, *parts[: min(depth + 1, len(parts) - 1)]])
            if homes.setdefault(split, home) != home:
                raise InputError(
                    f"{homes[split]} and {home} both hold {split} shards. Set benchmark.root (root "
                    "in Python) to the folder of one dataset."
                )
            splits.setdefault(split, []).append(shard)
            break
    if splits and (unused := sorted(map(title_of, set(shards).difference(*splits.values())))):
        raise InputError(
            f"{len(unused)} shards name no split, such as {unused[0]}. Put train or test in their "
            "names, or move them out of the folder."
        )
    return splits
