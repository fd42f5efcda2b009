"""Datasets of image files: class folders, and what they share with file lists."""

import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from cltoolkit import distributed
from cltoolkit.base import files, stopping
from cltoolkit.base.console import progress_bar, say
from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.base.threads import in_order
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.file_names import FileNames
from cltoolkit.data.formats.image_files import ImageFiles
from cltoolkit.data.images.decoding import Encoding, checked
from cltoolkit.data.locations import Location

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".ppm", ".pgm", ".jp2", ".heic", ".heif"),
)
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found")
_CHECK_THREADS = 16


def image_folder(
    path: Location,
    *,
    nested: bool = False,
    grey: bool = False,
    skip_bad: bool = False,
    cache_dir: Location | None = None,
) -> Dataset:
    """The images in a folder that has a subfolder for each class. Labels follow the sorted names.

    Args:
        path: The folder. Images may lie at any depth in their class's subfolder.
        nested: Whether the top folders are the classes, though all have the same subfolders.
        grey: Whether the images come out with one channel, and not as RGB.
        skip_bad: Whether to check every image first, and leave out those that do not decode.
        cache_dir: The folder that keeps the result of that check. By default it is
            `CLTOOLKIT_CACHE`, or else the user's cache.
    """
    root = files.expand(path)
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give a folder with one subfolder per class.")
    found = {name: list(image_names(root, name)) for name in subfolders(root)}
    for name in [name for name, members in found.items() if not members]:
        say(f"{root / name} holds no images, so it is not a class.", logging.WARNING)
        del found[name]
    if not found:
        raise InputError(
            f"{root} has no subfolder with images. Put each class in a folder of its own, as in "
            f"{root / 'cat' / '001.jpg'}."
        )
    if not nested:
        _refuse_classes_below(root, found)
    return from_files(
        root,
        [name for members in found.values() for name in members],
        np.repeat(np.arange(len(found)), [len(members) for members in found.values()]),
        found,
        grey=grey,
        skip_bad=skip_bad,
        cache_dir=cache_dir,
    )


def from_files(
    root: Path,
    names: Sequence[str],
    labels: np.ndarray,
    classes: Iterable[str] | None = None,
    *,
    grey: bool = False,
    skip_bad: bool = False,
    cache_dir: Location | None = None,
) -> Dataset:
    """The files `names` below the absolute path `root`, with their labels."""
    source = ImageFiles(FileNames.of(root, names), 1 if grey else 3, cache_dir)
    if skip_bad and (bad := _bad_rows(source, files.cache_folder(cache_dir))):
        if len(bad) == len(names):
            raise InputError(f"None of the {len(bad)} files below {root} is a readable image.")
        examples = ", ".join(names[row] for row in bad[:5])
        say(f"Skipped {len(bad)} unreadable files in {root}: {examples}", logging.WARNING)
        source = source.without(bad)
        labels = np.delete(labels, bad)
    images = Dataset.of(source, labels, names=classes)
    source.labels = images.known_targets
    source.classes = images.names
    return images


def _refuse_classes_below(root: Path, found: dict[str, list[str]]) -> None:
    """One folder, or several with the same subfolders, may well be no classes."""
    inner = []
    for members in found.values():
        parts = (member.split("/", 2) for member in members)
        inner.append({names[1] if len(names) == 3 else None for names in parts})
        if None in inner[-1] or len(inner[-1]) < 2 or inner[-1] != inner[0]:
            return
    raise InputError(
        f"The classes of {root} would be {', '.join(list(found)[:5])}, but all images lie in the "
        f"same {len(inner[0])} folders below. If those are the classes, give "
        f"{root / next(iter(found))} as the root. If not, set benchmark.nested = true (nested=True "
        "in Python)."
    )


def below_wrappers(root: Path) -> Path:
    """The first folder from `root` down with images in several subfolders, or else `root`."""
    folder = root
    passed = set()
    while folder.resolve() not in passed:  # a link may lead back up
        passed.add(folder.resolve())
        with_images = (name for name in subfolders(folder) if any(image_names(folder, name)))
        first = next(with_images, None)
        second = next(with_images, None)
        if second is not None:
            return folder
        if first is None:
            break
        folder /= first
    return root


def subfolders(folder: Path) -> list[str]:
    """The sorted names of the folders in `folder`, without those that programs leave behind."""
    with os.scandir(folder) as entries:
        return sorted(e.name for e in entries if _is_visible(e.name) and e.is_dir())


def image_names(root: Path, folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """The sorted images at any depth in `root / folder`, as paths from `root`."""
    real = os.path.realpath(root / folder)
    if real in above:  # a link back to a parent
        return
    with os.scandir(real) as entries:
        visible = sorted((e.name, e.is_dir()) for e in entries if _is_visible(e.name))
    for name, is_folder in visible:
        if is_folder:
            yield from image_names(root, f"{folder}/{name}", above | {real})
        elif name.lower().endswith(SUFFIXES):
            yield f"{folder}/{name}"


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _SYSTEM_FOLDERS


def _bad_rows(source: ImageFiles, cache: Path) -> list[int]:
    """Find the files that do not decode. One rank does so, once for each state of the files."""
    verdict = cache / "checked" / f"{key_of(source.fingerprint(), source.channels):016x}.json"

    def is_bad(row: int) -> bool:
        try:
            checked(source[row].x, Encoding("jpeg"))
        except InputError:
            return True
        return False

    def check_all() -> list[int]:
        with suppress(OSError, ValueError):
            return json.loads(verdict.read_text())
        bad = []
        with progress_bar() as show:
            for row, has_failed in enumerate(in_order(is_bad, range(len(source)), _CHECK_THREADS)):
                bad += [row] * has_failed
                show(f"Checking {source.names.root.name}", row + 1, len(source), "")
                stopping.check()
        try:
            verdict.parent.mkdir(parents=True, exist_ok=True)
            files.write_text(verdict, json.dumps(bad))
        except OSError as error:
            why = f"{verdict.parent} cannot be written ({error.strerror})"
            say(f"{why}, so the files are checked again at each start.", logging.WARNING)
        return bad

    return distributed.once(f"bad/{key_of(source._title, source.names.key)}", check_all)
