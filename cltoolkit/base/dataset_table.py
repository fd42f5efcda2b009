"""List the datasets that `cl.data.load` and `benchmark.dataset` can name.

A new dataset or format is a reader in `cltoolkit.data` and one entry in `DATASETS`. Readers are
named by import path, so that a config is checked without loading torch.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class UsualTransforms(NamedTuple):
    """Hold the preprocessing that a dataset gets where the config names none."""

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # ImageNet's
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    augment: tuple[str, ...] = ()
    image_size: int | None = None


@dataclass(frozen=True)
class DatasetEntry:
    """Describe how a dataset is read.

    Attributes:
        reader: The `module:function` in `cltoolkit.data` that returns (train, test).
        settings: The arguments of `cl.data.load` that the reader takes.
        transforms: The dataset's usual preprocessing.
        required: The settings that the user must give.
        arguments: The reader's own text arguments, which `benchmark.args` may hold.
        presets: Further arguments for the reader, which the name stands for.
        is_sharded: Whether `reader` returns a `shard_index.Format`, from `arguments` alone. The
            shards are then found below the root, which may be a URL.
        stream: For a dataset that is published as a sequence of experiences: the key of its
            builder in `experiment/benchmark.py`.
    """

    reader: str
    settings: tuple[str, ...]
    transforms: UsualTransforms
    required: tuple[str, ...] = ("root",)
    arguments: tuple[str, ...] = ()
    presets: dict[str, Any] = field(default_factory=dict)
    is_sharded: bool = False
    stream: str | None = None


_CROP_AND_FLIP = ("crop", "flip")
_MNIST = UsualTransforms((0.1307,), (0.3081,))
_FASHION = UsualTransforms((0.286,), (0.353,))
_CIFAR10 = UsualTransforms((0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616), _CROP_AND_FLIP)
_CIFAR100 = UsualTransforms((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762), _CROP_AND_FLIP)
_PHOTOS = UsualTransforms(augment=("resized-crop", "flip"), image_size=224)
# A mirror would change the label of a digit, a word or a sign.
OWN_IMAGES = UsualTransforms(augment=("resized-crop",), image_size=224)

_DOWNLOAD = ("root", "cache_dir")
_FILES = ("root", "skip_bad", "cache_dir")
_SHARDS = (*_FILES, "grey", "storage_options", "download_dir", "download_gigabytes")
_HOLD_OUT = ("test_fraction", "seed")
_LISTS = ("train_list", "test_list")

DATASETS = {
    "fashion-mnist-sample": DatasetEntry(
        "published:fashion_mnist_sample", (), _FASHION, required=()
    ),
    "fashion-mnist": DatasetEntry("published:fashion_mnist", _DOWNLOAD, _FASHION, required=()),
    "mnist": DatasetEntry("published:mnist", _DOWNLOAD, _MNIST, required=()),
    "cifar10": DatasetEntry("published:cifar10", _DOWNLOAD, _CIFAR10, required=()),
    "cifar100": DatasetEntry("published:cifar100", _DOWNLOAD, _CIFAR100, required=()),
    "tiny-imagenet": DatasetEntry(
        "published:tiny_imagenet", _FILES, UsualTransforms(augment=_CROP_AND_FLIP)
    ),
    "imagenet100": DatasetEntry("published:imagenet", _FILES, _PHOTOS, presets={"classes": 100}),
    "imagenet": DatasetEntry("published:imagenet", _FILES, _PHOTOS),
    "imagenet-r": DatasetEntry("published:imagenet_r", _FILES, _PHOTOS),
    "cub200": DatasetEntry("published:cub200", _FILES, _PHOTOS),
    "domainnet": DatasetEntry("published:domainnet", _FILES, _PHOTOS),
    "domainnet-domains": DatasetEntry("published:domainnet", _FILES, _PHOTOS, stream="domainnet"),
    **{
        f"core50-{scenario}": DatasetEntry(
            "published.core50_lists:core50_splits",
            (*_FILES, "run"),
            UsualTransforms(augment=("flip",)),
            presets={"scenario": scenario},
            stream="core50",
        )
        for scenario in ("nc", "ni", "nicv2-79", "nicv2-196", "nicv2-391")
    },
    "image-folder": DatasetEntry(
        "published:folder_splits", (*_FILES, *_HOLD_OUT, "nested", "grey"), OWN_IMAGES
    ),
    "file-list": DatasetEntry(
        "published:list_splits",
        (*_FILES, *_LISTS, "grey"),
        OWN_IMAGES,
        required=_LISTS,
        arguments=("path_column", "label_column"),
    ),
    "beton": DatasetEntry("formats.beton:beton_splits", ("root",), OWN_IMAGES),
    "tar": DatasetEntry(
        "formats.tar:Tar.of", _SHARDS, OWN_IMAGES, arguments=("image", "label"), is_sharded=True
    ),
    "parquet": DatasetEntry(
        "formats.parquet:Parquet",
        _SHARDS,
        OWN_IMAGES,
        arguments=("image", "label"),
        is_sharded=True,
    ),
    "store": DatasetEntry(
        "published.shard_splits:store_splits",
        ("root", *_HOLD_OUT),
        OWN_IMAGES,
        arguments=("test",),
        presets={"test": None},
    ),
}
