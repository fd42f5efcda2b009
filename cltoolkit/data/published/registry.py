"""`load`: a training and a test set, by the name that `benchmark.dataset` has for them."""

import os
import re
from collections.abc import Mapping
from typing import Any

from cltoolkit.base import files
from cltoolkit.base.errors import InputError, suggestion
from cltoolkit.data import published
from cltoolkit.data.convert import concat
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats import parquet, tar
from cltoolkit.data.formats.beton import from_beton
from cltoolkit.data.formats.shards import ShardReader
from cltoolkit.data.locations import Location, Storage
from cltoolkit.data.published.shard_splits import shard_splits, store_splits

_DOWNLOADED = ("fashion-mnist", "mnist", "cifar10", "cifar100")
_CORE50 = ("core50-nc", "core50-ni", "core50-nicv2-79", "core50-nicv2-196", "core50-nicv2-391")
NAMES = (
    *("fashion-mnist-sample", *_DOWNLOADED, "tiny-imagenet", "imagenet100", "imagenet", *_CORE50),
    *("imagenet-r", "cub200", "domainnet", "domainnet-domains"),
    *("image-folder", "file-list", "beton", "tar", "parquet", "store"),
)
SHARD_FORMATS: dict[str, Any] = {"tar": tar.Tar.of, "parquet": parquet.Parquet}
# What `benchmark.args` may hold for each.
ARGUMENTS = {"tar": ("image", "label"), "parquet": ("image", "label"), "store": ("test",)}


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
        args: `image` and `label` for "tar" and "parquet", and the path of a `test` store for
            "store".

    Returns:
        The training set and the test set.
    """
    name = _known(name)
    check_arguments(name, args)
    checks: Any = {"skip_bad": skip_bad, "cache_dir": cache_dir}
    if name == "fashion-mnist-sample":
        if root is not None:
            raise InputError(f"{name} is in the package, and takes no root. Use fashion-mnist.")
        return published.fashion_mnist_sample()
    if name in _DOWNLOADED:
        return getattr(published, name.replace("-", "_"))(root, cache_dir)
    if name == "file-list":
        if train_list is None or test_list is None:
            raise InputError("file-list needs train_list and test_list.")
        return published.list_splits(train_list, test_list, root, grey=grey, **checks)
    if root is None:
        raise InputError(f"{name} reads your files. Give its folder as root.")
    if name == "image-folder":
        return published.folder_splits(
            root, test_fraction=test_fraction, seed=seed, nested=nested, grey=grey, **checks
        )
    if name in SHARD_FORMATS:
        storage = Storage(cache_dir, storage_options, download_dir, download_gigabytes)
        reader = ShardReader(SHARD_FORMATS[name](**args), 1 if grey else 3, skip_bad, storage)
        return shard_splits(root, reader)
    if name == "store":
        return store_splits(root, args.get("test"), test_fraction, seed)
    if name == "beton":
        folder = files.expand(root)
        held_out = "test.beton" if (folder / "test.beton").exists() else "val.beton"
        return from_beton(folder / "train.beton"), from_beton(folder / held_out)
    if name in _CORE50:
        batches, test = published.core50(root, name.removeprefix("core50-"), run, **checks)
        return concat(build() for build in batches), test
    if name == "imagenet-r":
        return published.imagenet_r(root, **checks)
    if name == "cub200":
        return published.cub200(root, **checks)
    if name in ("domainnet", "domainnet-domains"):
        return published.domainnet(root, **checks)
    if name == "tiny-imagenet":
        return published.tiny_imagenet(root, **checks)
    return published.imagenet(root, 100 if name == "imagenet100" else 1000, **checks)


def check_arguments(name: str, args: dict[str, Any]) -> None:
    allowed = ARGUMENTS.get(name, ())
    for key, value in args.items():
        if key not in allowed:
            remedy = suggestion(key, allowed) if allowed else "Leave it out."
            raise InputError(f"The dataset {name} has no argument {key!r}. {remedy}")
        if not isinstance(value, str | os.PathLike | None):
            raise InputError(f"The argument {key} of {name} is {value!r}. It must be text.")


def _known(name: str) -> str:
    """In any letter case and with any separators, as in a config."""
    if ":" in name:
        raise InputError(f"{name} names a function of your own. In Python, import and call it.")
    by_letters = {known.replace("-", ""): known for known in NAMES}
    letters = re.sub(r"[-_ ]", "", name.lower())
    if letters not in by_letters:
        raise InputError(f"The dataset {name!r} is not known. {suggestion(name, NAMES)}")
    return by_letters[letters]
