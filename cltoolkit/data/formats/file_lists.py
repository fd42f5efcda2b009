"""Read a dataset from a list of image paths and labels: `path label` text, CSV or TSV."""

import os
import unicodedata
from functools import cache
from pathlib import Path

from cltoolkit.base import files
from cltoolkit.base.errors import InputError
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.folders import from_files
from cltoolkit.data.formats.list_parser import ListParser
from cltoolkit.data.formats.typed_labels import check_names
from cltoolkit.data.index import spread
from cltoolkit.data.labels import Column, parse_labels
from cltoolkit.data.locations import Location

_SPOT_CHECKS = 200


def file_list(
    path: Location,
    root: Location | None = None,
    *,
    path_column: str | None = None,
    label_column: str | None = None,
    grey: bool = False,
    skip_bad: bool = False,
    cache_dir: Location | None = None,
) -> Dataset:
    """Read the images that a text, CSV or TSV file lists, one path and one label to a line.

    Labels are whole numbers, which are kept, or class names, which are numbered in sorted order.

    Args:
        path: The list, with lines such as `cats/001.jpg,cat`.
        root: The folder from which relative paths start. By default it is the list's own.
        path_column: The heading of the paths, if it is not a usual one such as `path` or `file`.
        label_column: The heading of the labels, if it is not a usual one such as `label`.
        grey: Whether the images come out with one channel, and not as RGB.
        skip_bad: Whether to check every image first, and leave out those that do not decode.
        cache_dir: The folder that keeps the result of that check. By default it is
            `CLTOOLKIT_CACHE`, or else the user's cache.
    """
    listing = files.expand(path)
    folder = listing.parent if root is None else files.expand(root)
    parser = ListParser(listing, folder, {"path": path_column, "label": label_column})
    layout = parser.find_layout()
    entries = list(parser.entries(layout))
    if not entries:
        raise InputError(f"{listing} lists no images. Add lines such as: cats/001.jpg,cat")
    numbers, names, labels = zip(*entries, strict=True)
    column = Column(labels, lambda row: f"{listing}, line {numbers[row]}")
    targets, classes = parse_labels(column)
    if classes is not None:
        check_names(column, is_spaced=layout.separator == " " and not layout.header)
    names = _as_on_disk(folder, names)
    spot_check(listing, numbers, names, folder, skip_bad)
    return from_files(
        folder, names, targets, classes, grey=grey, skip_bad=skip_bad, cache_dir=cache_dir
    )


def _as_on_disk(folder: Path, names: tuple[str, ...]) -> tuple[str, ...]:
    """Write accents as the files do: macOS keeps é as two characters, and other systems as one."""

    @cache
    def entries(parent: str) -> dict[str, str]:
        try:
            found = os.listdir(folder / parent)
        except (OSError, ValueError):  # the file is reported as missing later
            return {}
        forms = {unicodedata.normalize(form, e): e for e in found for form in ("NFC", "NFD")}
        return forms | {entry: entry for entry in found}

    def respell(name: str) -> str:
        if name.isascii():
            return name
        parent, slash, last = name.rpartition("/")
        parent = respell(parent) + slash
        return parent + (last if last.isascii() else entries(parent).get(last, last))

    return tuple(map(respell, names))


def spot_check(
    listing: Path, numbers: tuple[int, ...], names: tuple[str, ...], folder: Path, skip_bad: bool
) -> None:
    """Check an even spread of the files, so that a wrong root or a lost folder shows at once."""
    rows = spread(len(names), _SPOT_CHECKS).tolist()
    missing = [row for row in rows if not os.path.isfile(folder / names[row])]
    if len(missing) == len(rows):
        remedy = "Set benchmark.root (root in Python) to the folder that the paths start from."
    elif missing and not skip_bad:
        remedy = (
            "Correct or remove the line, or skip such files with benchmark.skip_bad = true "
            "(skip_bad=True in Python)."
        )
    else:
        return
    row = missing[0]
    raise InputError(
        f"{listing}, line {numbers[row]}: there is no file {folder / names[row]}. {remedy}"
    )
