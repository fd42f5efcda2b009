"""Read ImageNet (ILSVRC 2012) and Tiny ImageNet. A class is named by its WordNet id, or WNID.

Neither publishes labels for its test images, so the validation images are the test set.
"""

import io
import os
import re
import tarfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from cltoolkit.base import heartbeat
from cltoolkit.base.errors import InputError, whole_number
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.folders import SUFFIXES, from_files, image_names, subfolders
from cltoolkit.data.locations import Location
from cltoolkit.data.published.roots import given, read_text

_WNID = re.compile(r"n\d{8}")
_ANNOTATION = re.compile(r"(\S+?)[,\s]+(n\d{8})\b")
_KAGGLE_IMAGES = "ILSVRC/Data/CLS-LOC"
_KAGGLE_LABELS = "LOC_val_solution.csv"
_DEVKIT = "ILSVRC2012_devkit_t12"
_DEVKIT_FILES = ("data/meta.mat", "data/ILSVRC2012_validation_ground_truth.txt")

_Listing = list[tuple[str, str]]  # each image's path and WNID


def imagenet(
    root: Location,
    classes: int = 1000,
    *,
    skip_bad: bool = False,
    cache_dir: Location | None = None,
) -> tuple[Dataset, Dataset]:
    """Read ImageNet's first `classes` WNIDs in sorted order. (Papers differ in which 100.)"""
    classes = whole_number("classes", classes, 1)
    folder = _folder_with_train(given(root, "ImageNet"), _KAGGLE_IMAGES)
    wnids = wnid_folders(folder / "train")
    if len(wnids) < classes:
        raise InputError(
            f"{folder / 'train'} has {len(wnids)} class folders, and {classes} are needed. Unpack "
            "each class's archive into a folder of its name, such as train/n01440764."
        )
    labels = partial(_imagenet_labels, folder)
    return _splits(folder, "val", wnids[:classes], labels, skip_bad, cache_dir)


def tiny_imagenet(
    root: Location, *, skip_bad: bool = False, cache_dir: Location | None = None
) -> tuple[Dataset, Dataset]:
    """Read Tiny ImageNet, with its classes in the sorted order of their WNIDs."""
    folder = _folder_with_train(given(root, "Tiny ImageNet"), "tiny-imagenet-200")
    wnids = set(wnid_folders(folder / "train"))
    if (folder / "wnids.txt").is_file():  # so that a class that was lost is missed
        wnids.update(_WNID.findall(read_text(folder / "wnids.txt")))
    if not wnids:
        raise InputError(
            f"{folder / 'train'} has no class folders such as n01443537. Unpack the dataset again."
        )
    val = "val" if wnid_folders(folder / "val") else "val/images"
    labels = partial(_annotations, folder / "val" / "val_annotations.txt")
    return _splits(folder, val, sorted(wnids), labels, skip_bad, cache_dir)


def _folder_with_train(root: Path, inner: str) -> Path:
    for folder in (root, root / inner):
        if (folder / "train").is_dir():
            return folder
    raise InputError(
        f"{root} has neither train nor {inner}/train. Unpack the dataset, and set benchmark.root "
        "(root in Python) to its folder."
    )


def wnid_folders(folder: Path) -> list[str]:
    return list(filter(_WNID.fullmatch, subfolders(folder))) if folder.is_dir() else []


def _splits(
    folder: Path,
    val: str,
    wnids: list[str],
    read_labels: Callable[[], _Listing],
    skip_bad: bool,
    cache_dir: Location | None,
) -> tuple[Dataset, Dataset]:
    label_of = {wnid: label for label, wnid in enumerate(wnids)}

    def images(root: Path, listing: _Listing) -> Dataset:
        names = [name for name, _ in listing]
        labels = np.array([label_of[wnid] for _, wnid in listing])
        return from_files(root, names, labels, wnids, skip_bad=skip_bad, cache_dir=cache_dir)

    # The small split comes first, so that a fault in it shows before a million files are listed.
    test = _validation(folder / val, wnids, read_labels, skip_bad)
    train = in_class_folders(folder / "train", wnids)
    return images(folder / "train", train), images(folder / val, test)


def in_class_folders(root: Path, wnids: list[str]) -> _Listing:
    listing = []
    for wnid in wnids:
        names = list(image_names(root, wnid)) if (root / wnid).is_dir() else []
        if not names:
            raise InputError(f"{root / wnid} is missing or holds no images. Unpack it again.")
        listing += [(name, wnid) for name in names]
        heartbeat.beat()
    return listing


def _validation(
    root: Path, wnids: list[str], read_labels: Callable[[], _Listing], skip_bad: bool
) -> _Listing:
    if not root.is_dir():
        raise InputError(f"{root} is missing. Unpack the validation images into it.")
    loose = {n for n in os.listdir(root) if n.lower().endswith(SUFFIXES) and n[0] != "."}
    if wnid_folders(root):
        if loose:
            raise InputError(
                f"{root} has class folders, and also {len(loose)} images outside them, such as "
                f"{min(loose)}. Move all of the images into class folders, or none."
            )
        return in_class_folders(root, wnids)
    wanted = set(wnids)
    listing = sorted((name, wnid) for name, wnid in read_labels() if wnid in wanted)
    if unlisted := wanted - {wnid for _, wnid in listing}:
        raise InputError(
            f"The labels for {root} give no image to the class {min(unlisted)}. Copy the file "
            "with the validation labels again."
        )
    missing = [name for name, _ in listing if name not in loose]
    if missing and not skip_bad:
        raise InputError(
            f"{root / missing[0]} is missing ({len(missing)} in all). Unpack the validation "
            "images again, or skip them with benchmark.skip_bad = true (skip_bad=True in Python)."
        )
    return listing


def _annotations(path: Path, header_lines: int = 0, suffix: str = "") -> _Listing:
    """Parse lines of an image's name, its WNID, and bounding boxes that we do not use."""
    listing = []
    for number, line in enumerate(read_text(path).splitlines()[header_lines:], header_lines + 1):
        if match := _ANNOTATION.match(line):
            listing.append((match[1] + suffix, match[2]))
        elif line.strip():
            raise InputError(
                f"{path}, line {number}: {line[:200]!r} is not an image's name and a WNID. Copy "
                "the file from the dataset again."
            )
    return listing


def _imagenet_labels(folder: Path) -> _Listing:
    in_kaggle_layout = folder.match(_KAGGLE_IMAGES)
    for place in (folder, folder.parents[2]) if in_kaggle_layout else (folder,):
        if (place / _KAGGLE_LABELS).is_file():
            return _annotations(place / _KAGGLE_LABELS, header_lines=1, suffix=".JPEG")
        for devkit in (place / _DEVKIT, place / f"{_DEVKIT}.tar.gz"):
            if devkit.exists():
                return _devkit_labels(devkit)
    raise InputError(
        f"The images in {folder / 'val'} have no labels. Put {_KAGGLE_LABELS} or {_DEVKIT}.tar.gz "
        f"in {folder}, or sort the images into class folders."
    )


def _devkit_labels(devkit: Path) -> _Listing:
    """Read each image's id from the ground truth, and map it to a WNID through meta.mat."""
    try:
        from scipy.io.matlab import MatReadError, loadmat
    except ImportError:
        raise InputError(
            f"Reading {devkit} needs scipy. Install it (pip install scipy), or put "
            f"{_KAGGLE_LABELS} in {devkit.parent}."
        ) from None
    damage = OSError, EOFError, LookupError, ValueError, tarfile.TarError, zlib.error, MatReadError
    try:
        meta, truth = (_devkit_file(devkit, name) for name in _DEVKIT_FILES)
        synsets = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        wnid_of = {int(synset[0]): str(synset[1]) for synset in synsets}
        return [
            (f"ILSVRC2012_val_{number:08d}.JPEG", wnid_of[int(synset_id)])
            for number, synset_id in enumerate(truth.split(), 1)
        ]
    except damage as error:
        reason = " ".join(str(error).split())
        raise InputError(f"{devkit} is incomplete or damaged ({reason}). Copy it again.") from None


def _devkit_file(devkit: Path, name: str) -> bytes:
    if devkit.is_dir():
        return (devkit / name).read_bytes()
    with tarfile.open(devkit) as archive:
        file = archive.extractfile(f"{_DEVKIT}/{name}")
        return file.read() if file else b""
