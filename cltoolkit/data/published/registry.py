"""Read a training and a test set by name. The names are listed in `base/dataset_table.py`."""

import os
import pkgutil
from collections.abc import Mapping
from typing import Any

from cltoolkit.base.dataset_table import DATASETS
from cltoolkit.base.errors import InputError, suggestion
from cltoolkit.base.names import match_name
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.shards import ShardReader
from cltoolkit.data.locations import Location, Storage
from cltoolkit.data.published.shard_splits import shard_splits


def load(
    name: str,
    root: Location | None = None,
    *,
    train_list: Location | None = None,
    test_list: Location | None = None,
    test_fraction: float = 0.2,
    seed: int = 0,
    run: int = 0,
    nested: bool = False,
    grey: bool = False,
    skip_bad: bool = False,
    cache_dir: Location | None = None,
    storage_options: Mapping[str, Any] | None = None,
    download_dir: Location | None = None,
    download_gigabytes: float | None = None,
    **args: Any,
) -> tuple[Dataset, Dataset]:
    """Read a dataset by the name that `benchmark.dataset` has for it in a config.

    Args:
        name: A published dataset such as "cifar100", or a layout of your own files: "image-folder",
            "file-list", "tar", "parquet", "store" or "beton".
        root: The dataset's folder. Without it, MNIST, Fashion-MNIST and CIFAR are downloaded.
        train_list: For "file-list": the list of training images.
        test_list: For "file-list": the list of test images.
        test_fraction: For "image-folder" and "store": the share of each class that is held out, if
            there is no test set.
        seed: Picks the images that are held out.
        run: For CORe50: which of its ten orders to read, from 0.
        nested: For "image-folder": whether the top folders are the classes, though all have the
            same subfolders.
        grey: Whether your own image files come out with one channel, and not as RGB.
        skip_bad: Whether to leave out image files that do not decode.
        cache_dir: The folder that keeps downloads and indexes. By default it is `CLTOOLKIT_CACHE`,
            or else the user's cache.
        storage_options: For "tar" and "parquet" with a URL as root: as for `from_tar`.
        download_dir: The same.
        download_gigabytes: The same.
        args: `image` and `label` for "tar" and "parquet", `path_column` and `label_column` for
            "file-list", and the path of a `test` store for "store".

    Returns:
        The training set and the test set.
    """
    name = _known_name(name)
    entry = DATASETS[name]
    settings = {
        "root": root,
        "train_list": train_list,
        "test_list": test_list,
        "test_fraction": test_fraction,
        "seed": seed,
        "run": run,
        "nested": nested,
        "grey": grey,
        "skip_bad": skip_bad,
        "cache_dir": cache_dir,
        "storage_options": storage_options,
        "download_dir": download_dir,
        "download_gigabytes": download_gigabytes,
    }
    check_arguments(name, args)
    _check_settings(name, settings)
    if entry.is_sharded:
        assert root is not None
        storage = Storage(cache_dir, storage_options, download_dir, download_gigabytes)
        shards = ShardReader(reader_of(name)(**args), 1 if grey else 3, skip_bad, storage)
        return shard_splits(root, shards)
    taken = {key: settings[key] for key in entry.settings}
    return reader_of(name)(**taken, **(entry.presets | args))


def reader_of(name: str) -> Any:
    return pkgutil.resolve_name(f"cltoolkit.data.{DATASETS[name].reader}")


def check_arguments(name: str, args: dict[str, Any]) -> None:
    allowed = DATASETS[name].arguments
    for key, value in args.items():
        if key not in allowed:
            remedy = suggestion(key, allowed) if allowed else "Leave it out."
            raise InputError(f"The dataset {name} has no argument {key!r}. {remedy}")
        if not isinstance(value, str | os.PathLike | None):
            raise InputError(f"The argument {key} of {name} is {value!r}. It must be text.")


def _check_settings(name: str, settings: dict[str, Any]) -> None:
    entry = DATASETS[name]
    if settings["root"] is None and "root" in entry.required:
        raise InputError(f"{name} reads your files. Give its folder as root.")
    if settings["root"] is not None and "root" not in entry.settings:
        whole = name.removesuffix("-sample")
        raise InputError(f"{name} is in the package, and takes no root. Use {whole}.")
    if any(settings[key] is None for key in entry.required):
        raise InputError(f"{name} needs {' and '.join(entry.required)}.")


def _known_name(name: str) -> str:
    if ":" in name:
        raise InputError(f"{name} names a function of your own. In Python, import and call it.")
    known = match_name(name, DATASETS)
    if known is None:
        raise InputError(f"The dataset {name!r} is not known. {suggestion(name, DATASETS)}")
    return known
