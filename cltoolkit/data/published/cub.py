"""Read CUB-200-2011 (Wah et al.), from its images and the tables that describe them by id."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cltoolkit.base.errors import InputError
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.file_lists import spot_check
from cltoolkit.data.formats.folders import from_files
from cltoolkit.data.locations import Location
from cltoolkit.data.published.roots import given, inner_or_own, read_text

_FOLDER = "CUB_200_2011"
_PARTS = ("images.txt", "image_class_labels.txt", "train_test_split.txt", "classes.txt", "images")
_TRAIN, _TEST = "1", "0"
_REMEDY = f"Unpack {_FOLDER}.tgz again."


class _Row(NamedTuple):
    line: int
    value: str


def cub200(
    root: Location, *, skip_bad: bool = False, cache_dir: Location | None = None
) -> tuple[Dataset, Dataset]:
    """Read the official split. Labels follow classes.txt, but count from 0 and not from 1."""
    folder = inner_or_own(given(root, "CUB-200-2011"), _FOLDER)
    for part in _PARTS:
        if not (folder / part).exists():
            raise InputError(
                f"{folder / part} is missing. Unpack {_FOLDER}.tgz, and set benchmark.root (root "
                f"in Python) to its folder {_FOLDER}."
            )
    classes = _table(folder / "classes.txt")
    label_of = {class_id: label for label, class_id in enumerate(classes)}
    paths = _table(folder / "images.txt")
    class_of = _column(folder / "image_class_labels.txt", paths, classes, "an id in classes.txt")
    split_of = _column(folder / "train_test_split.txt", paths, (_TRAIN, _TEST), "0 or 1")

    def read(split: str) -> Dataset:
        ids = [image_id for image_id in paths if split_of[image_id] == split]
        if not ids:
            raise InputError(f"{folder / 'train_test_split.txt'} marks no image {split}. {_REMEDY}")
        lines, names = zip(*(paths[image_id] for image_id in ids), strict=True)
        spot_check(folder / "images.txt", lines, names, folder / "images", skip_bad)
        return from_files(
            folder / "images",
            names,
            np.array([label_of[class_of[image_id]] for image_id in ids]),
            [row.value for row in classes.values()],
            skip_bad=skip_bad,
            cache_dir=cache_dir,
        )

    return read(_TRAIN), read(_TEST)


def _table(path: Path) -> dict[str, _Row]:
    """Read lines of an id and a value into a dict by id."""
    rows = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        words = line.strip().split(maxsplit=1)
        if not words:
            continue
        if len(words) != 2 or not words[0].isdecimal() or words[0] in rows:
            raise InputError(
                f"{path}, line {number}: {line[:200]!r} is not a new id and its value. {_REMEDY}"
            )
        rows[words[0]] = _Row(number, words[1])
    return rows


def _column(
    path: Path, image_ids: Collection[str], allowed: Collection[str], expected: str
) -> dict[str, str]:
    """Read a table with one of the `allowed` values for each image, and for no other."""
    rows = _table(path)
    if unmatched := rows.keys() ^ set(image_ids):
        raise InputError(
            f"The image {min(unmatched, key=int)} is in only one of {path} and images.txt. "
            f"{_REMEDY}"
        )
    for line, value in rows.values():
        if value not in allowed:
            raise InputError(f"{path}, line {line}: {value[:200]!r} is not {expected}. {_REMEDY}")
    return {image_id: row.value for image_id, row in rows.items()}
