"""Datasets from a list of image paths and labels: `path label` text, CSV or TSV."""

import csv
import os
import re
import unicodedata
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cltoolkit.base import files
from cltoolkit.base.errors import InputError
from cltoolkit.data.folders import SUFFIXES, from_files
from cltoolkit.data.images import Images

# Headings are compared in lower case, without spaces, hyphens or underscores.
_PATH_HEADING = re.compile(r"((image|img|file|imagefile)(path|name)?|path)s?")
_LABEL_HEADING = re.compile(r"(label|class|category|target)(name|id|index|idx)?|labels|classes")
_SEPARATORS = "\t,;| "
_PREAMBLE_LINES = 50
_SPOT_CHECKS = 200
_MAX_LABEL = 2**31 - 1
_NO_VALUE = ("", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null")

_EXTENSION = re.compile(r"\.[A-Za-z]\w{1,4}$")
_SUFFIX = "|".join(map(re.escape, SUFFIXES))
_MENTIONS_IMAGE = re.compile(rf"\w({_SUFFIX})\b", re.IGNORECASE)
_SPACED = re.compile(rf"(.*(?:{_SUFFIX})[\"']?)\s+(.+)", re.IGNORECASE)
_LABEL_FIRST = re.compile(r'\s*("[^"]*"|\S+)\s+(.+)')
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)*|\.\d+)([eE][+-]?\d+)?")
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}|.*[.,].*[.,].*")


class _Layout(NamedTuple):
    start: int  # the index of the first line below the title and the header
    separator: str
    header: list[str] | None = None
    path_column: int = 0
    label_column: int = 1


def file_list(
    path: str | os.PathLike[str],
    root: str | os.PathLike[str] | None = None,
    *,
    grey: bool = False,
    skip_bad: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Images:
    """The images that a text, CSV or TSV file lists, one path and one label to a line.

    Paths are absolute, or start from `root`, which is by default the list's folder. Labels are
    whole numbers, which are kept, or class names, which are numbered in sorted order. The other
    arguments are those of `image_folder`.
    """
    listing = files.expand(path)
    folder = listing.parent if root is None else files.expand(root)
    lines = _read_lines(listing)
    entries = list(_entries(listing, lines, _find_layout(listing, lines, folder)))
    if not entries:
        raise InputError(f"{listing} lists no images. Add lines such as: cats/001.jpg,cat")
    numbers, names, labels = zip(*entries, strict=True)
    targets, classes = _number_labels(listing, numbers, labels)
    names = _as_on_disk(folder, names)
    _spot_check(listing, numbers, names, folder, skip_bad)
    return from_files(
        folder, names, targets, classes, grey=grey, skip_bad=skip_bad, cache_dir=cache_dir
    )


def _read_lines(listing: Path) -> list[str]:
    """The file's lines, with comments made blank so that the others keep their numbers."""
    try:
        text = listing.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{listing}, line {line}: this is not UTF-8 text. Save the list as UTF-8 (in a "
            'spreadsheet, as "CSV UTF-8").'
        ) from None
    except OSError as error:
        raise InputError(
            f"{listing} cannot be read: {error.strerror}. Give the path of a text or CSV file."
        ) from None
    return ["" if line.startswith("# ") else line for line in text.split("\n")]


def _find_layout(listing: Path, lines: list[str], folder: Path) -> _Layout:
    """Look for a header, or else for the first row of data. What lies above is a title."""
    filled = ((index, line) for index, line in enumerate(lines) if line.strip(_SEPARATORS))
    preamble = list(islice(filled, _PREAMBLE_LINES))
    if not preamble:
        return _Layout(0, ",")
    suspect = preamble[0][0]
    for index, line in preamble:
        for separator in _SEPARATORS:
            cells = _split_loosely(line, separator)
            columns = _named_columns(f"{listing}, line {index + 1}", cells)
            if columns is not None:
                return _Layout(index + 1, separator, cells, *columns)
            pair = [cell for cell in cells if cell]
            if len(pair) > 1 and (_EXTENSION.search(pair[0]) or os.path.isfile(folder / pair[0])):
                return _Layout(index, separator)
        if _MENTIONS_IMAGE.search(line):  # no title, so it must not be passed over
            suspect = index
            break
    raise InputError(
        f"{listing}, line {suspect + 1}: {lines[suspect][:200]!r} is not an image's path followed "
        "by its label. Write rows such as 'cats/001.jpg,cat', or save the list as CSV with a "
        "header that names one column path and another label."
    )


def _split_loosely(line: str, separator: str) -> list[str]:
    """Split a line that may be a title, and so need not be valid CSV."""
    if separator == " ":
        return _split_spaced(line)
    start = line[: csv.field_size_limit()]
    return _trimmed(next(csv.reader([start], delimiter=separator, skipinitialspace=True)))


def _named_columns(where: str, cells: list[str]) -> tuple[int, int] | None:
    """The places of the path and the label, if `cells` is a header."""
    headings = [re.sub(r"[\s_#-]", "", cell.lower()) for cell in cells]
    found = {
        name: [place for place, heading in enumerate(headings) if heading == name]
        or [place for place, heading in enumerate(headings) if pattern.fullmatch(heading)]
        for name, pattern in (("path", _PATH_HEADING), ("label", _LABEL_HEADING))
    }
    if not all(found.values()):
        return None
    for name, places in found.items():
        if len(places) > 1:
            raise InputError(
                f"{where}: both {cells[places[0]]!r} and {cells[places[1]]!r} could be the {name} "
                f"column. Name the right one, and no other, {name}."
            )
    return found["path"][0], found["label"][0]


def _entries(listing: Path, lines: list[str], layout: _Layout) -> Iterator[tuple[int, str, str]]:
    """The line number, path and label of each row."""
    width = 2 if layout.header is None else len(layout.header)
    for number, cells in _rows(listing, lines, layout):
        if layout.header is None:
            cells = [cell for cell in cells if cell]
        if not cells or cells == layout.header:  # lists that were joined repeat their header
            continue
        if len(cells) > width:
            raise InputError(
                f"{listing}, line {number}: {lines[number - 1][:200]!r} has {len(cells)} values, "
                f"not {width}. Put quotes around a value that holds {layout.separator!r}. With "
                "more columns, save the list as CSV with a header that names path and label."
            )
        cells += [""] * (width - len(cells))
        name, label = cells[layout.path_column], cells[layout.label_column]
        if not name or label in _NO_VALUE:
            raise InputError(
                f"{listing}, line {number}: {lines[number - 1][:200]!r} lacks a path or a label. "
                f"Give both, with {layout.separator!r} between them, or remove the line."
            )
        yield number, name.replace("\\", "/"), label


def _rows(listing: Path, lines: list[str], layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    body = lines[layout.start :]
    if layout.separator == " ":
        for number, line in enumerate(body, layout.start + 1):
            if layout.path_column and (match := _LABEL_FIRST.fullmatch(line)):
                yield number, _trimmed(list(match.groups()))
            else:
                yield number, _split_spaced(line)
        return
    padded_quote = re.compile(rf'" +(?={re.escape(layout.separator)}|$)')
    body = [padded_quote.sub('"', line) + "\n" if '"' in line else line for line in body]
    reader = csv.reader(body, delimiter=layout.separator, skipinitialspace=True, strict=True)
    number = layout.start + 1
    try:
        for row in reader:
            yield number, _trimmed(row)
            number = layout.start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{listing}, line {number}: {lines[number - 1][:200]!r} is not valid CSV ({error}). "
            "Close its quotes, or remove them."
        ) from None


def _split_spaced(line: str) -> list[str]:
    """Split `path label` where the image's name ends, as either may hold spaces."""
    line = line.strip().rstrip(_SEPARATORS)
    match = _SPACED.fullmatch(line)
    if match is None:
        return _trimmed([line] if line.lower().endswith(SUFFIXES) else line.rsplit(None, 1))
    name, label = match.groups()
    words = label.split()
    more_columns = len(words) > 1 and label[0] not in "\"'" and any(map(_NUMBER.fullmatch, words))
    return _trimmed([name, *words] if more_columns else [name, label])


def _trimmed(row: list[str]) -> list[str]:
    """The cells without spaces or quotes around them, and without empty ones at the end."""
    cells = [cell.strip() for cell in row]
    cells = [c[1:-1].strip() if c[:1] in ('"', "'") and c[-1] == c[0] else c for c in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _number_labels(
    listing: Path, numbers: tuple[int, ...], labels: tuple[str, ...]
) -> tuple[np.ndarray, list[str] | None]:
    """Each row's target, and the sorted class names if the labels are names."""

    def refuse(label: str, problem: str) -> InputError:
        line = numbers[labels.index(label)]
        return InputError(f"{listing}, line {line}: the label {label!r} {problem}")

    distinct = list(dict.fromkeys(labels))
    numeric = [label for label in distinct if _NUMBER.fullmatch(label)]
    named = [label for label in distinct if not _NUMBER.fullmatch(label)]
    if numeric and named:
        rare, common = sorted((named, numeric), key=len)
        raise refuse(
            rare[0],
            f"stands among labels such as {common[0]!r}. Use only numbers or only names; a name "
            "needs more than digits, as in digit_7.",
        )
    target_of: dict[str, int] = {}
    for label in numeric:
        if _GROUPED_DIGITS.fullmatch(label):
            raise refuse(label, "could be in thousands or have decimals. Write it in digits only.")
        value = float(label.replace(",", "."))
        if not (0 <= value <= _MAX_LABEL and value.is_integer()):
            raise refuse(
                label, f"is not a whole number from 0 to {_MAX_LABEL}. Use one, or a name."
            )
        target_of[label] = int(value)
    name_of = {label: unicodedata.normalize("NFKC", " ".join(label.split())) for label in named}
    spellings: dict[str, str] = {}
    for label, name in name_of.items():
        if any(unicodedata.category(character) == "Cc" for character in name):
            raise refuse(label, "holds a control character. Remove it.")
        first = spellings.setdefault(name.casefold().rstrip(".,;"), name)
        if first != name and len(name) > 1:  # in an alphabet, a and A are two classes
            raise refuse(label, f"differs from {first!r} only in case or punctuation. Use one.")
    classes = {name: target for target, name in enumerate(sorted(set(name_of.values())))}
    target_of.update({label: classes[name] for label, name in name_of.items()})
    return np.array([target_of[label] for label in labels]), list(classes) or None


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


def _spot_check(
    listing: Path, numbers: tuple[int, ...], names: tuple[str, ...], folder: Path, skip_bad: bool
) -> None:
    """Look for an even spread of the images. A wrong root or a lost folder shows at once."""
    rows = np.unique(np.linspace(0, len(names) - 1, _SPOT_CHECKS).round().astype(int)).tolist()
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
