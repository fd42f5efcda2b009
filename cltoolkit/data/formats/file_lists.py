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
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.folders import SUFFIXES, from_files
from cltoolkit.data.formats.typed_labels import SPLITS, check_names
from cltoolkit.data.labels import NUMBER, Column, is_missing, parse_labels
from cltoolkit.data.locations import Location

# Headings are compared in lower case, without spaces, hyphens or underscores.
_PATH_HEADING = re.compile(r"((image|img|file|imagefile)(path|name)?|path)s?")
_LABEL_HEADING = re.compile(r"(label|class|category|target)(name|id|index|idx)?|labels|classes")
_SEPARATORS = "\t,;| "
_PREAMBLE_LINES = 50
_SPOT_CHECKS = 200
_BOM = "\ufeff"

_EXTENSION = re.compile(r"\.[A-Za-z]\w{1,4}$")
_SUFFIX = "|".join(map(re.escape, SUFFIXES))
_MENTIONS_IMAGE = re.compile(rf"\w({_SUFFIX})\b", re.IGNORECASE)
_SPACED = re.compile(rf"(.*(?:{_SUFFIX})[\"']?)\s+(.+)", re.IGNORECASE)
_LABEL_FIRST = re.compile(r'\s*("[^"]*"|\S+)\s+(.+)')
_WORD = re.compile(r'"[^"]*"|\S+')
_TWO_WORD_HEADING = re.compile(
    r"\b(?:(?:image|img|file) (?:path|name)|(?:label|class|category|target) (?:name|id|index|idx))"
    r"\b|\S+",
    re.IGNORECASE,
)


class _Layout(NamedTuple):
    start: int  # the index of the first line below the title and the header
    separator: str
    header: list[str] | None = None
    path_column: int = 0
    label_column: int = 1


def file_list(
    path: Location,
    root: Location | None = None,
    *,
    grey: bool = False,
    skip_bad: bool = False,
    cache_dir: Location | None = None,
) -> Dataset:
    """The images that a text, CSV or TSV file lists, one path and one label to a line.

    Labels are whole numbers, which are kept, or class names, which are numbered in sorted order.

    Args:
        path: The list, with lines such as `cats/001.jpg,cat`.
        root: The folder from which relative paths start. By default it is the list's own.
        grey: Whether the images come out with one channel, and not as RGB.
        skip_bad: Whether to check every image first, and leave out those that do not decode.
        cache_dir: The folder that keeps the result of that check. By default it is
            `CLTOOLKIT_CACHE`, or else the user's cache.
    """
    listing = files.expand(path)
    folder = listing.parent if root is None else files.expand(root)
    lines = _read_lines(listing)
    layout = _find_layout(listing, lines, folder)
    entries = list(_entries(listing, lines, layout))
    if not entries:
        raise InputError(f"{listing} lists no images. Add lines such as: cats/001.jpg,cat")
    numbers, names, labels = zip(*entries, strict=True)
    is_spaced = layout.separator == " " and layout.header is None
    column = Column(labels, lambda row: f"{listing}, line {numbers[row]}")
    targets, classes = parse_labels(column)
    if classes is not None:
        check_names(column, is_spaced)
    names = _as_on_disk(folder, names)
    spot_check(listing, numbers, names, folder, skip_bad)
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
    # Each of several lists that were joined may begin with a byte-order mark.
    lines = (line.lstrip(_BOM) for line in text.split("\n"))
    return ["" if line.startswith("# ") else line for line in lines]


def _find_layout(listing: Path, lines: list[str], folder: Path) -> _Layout:
    """Look for a header, or else for the first row of data. What lies above is a title."""
    filled = ((index, line) for index, line in enumerate(lines) if line.strip(_SEPARATORS))
    preamble = list(islice(filled, _PREAMBLE_LINES))
    if not preamble:
        return _Layout(0, ",")
    suspect = preamble[0][0]
    for index, line in preamble:
        for separator in _SEPARATORS:
            headings = _headings(line, separator)
            if separator == " " and len(headings) > 2 and not _heads_columns(lines, index):
                headings = []
            columns = _named_columns(f"{listing}, line {index + 1}", headings)
            if columns is not None:
                return _Layout(index + 1, separator, headings, *columns)
            pair = [cell for cell in _split_loosely(line, separator) if cell]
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


def _headings(line: str, separator: str) -> list[str]:
    """The cells of `line`, if it is a header."""
    if separator != " ":
        return _split_loosely(line, separator)
    pair = _split_spaced(line)
    if _named_columns("", pair):
        return pair
    return [] if _MENTIONS_IMAGE.search(line) else _trimmed(_TWO_WORD_HEADING.findall(line))


def _heads_columns(lines: list[str], index: int) -> bool:
    """Whether a row of over two values follows. "Images and labels" may also be a title."""
    below = next((line for line in lines[index + 1 : index + _PREAMBLE_LINES] if line.strip()), "")
    words = below.split()
    return len(words) > 2 and any(word.lower().strip('"').endswith(SUFFIXES) for word in words)


def _bare(heading: str) -> str:
    return re.sub(r"[\s_#-]", "", heading.lower())


def _split_loosely(line: str, separator: str) -> list[str]:
    """Split a line that may be a title, and so need not be valid CSV."""
    if separator == " ":
        return _split_spaced(line)
    start = line[: csv.field_size_limit()]
    return _trimmed(next(csv.reader([start], delimiter=separator, skipinitialspace=True)))


def _named_columns(where: str, cells: list[str]) -> tuple[int, int] | None:
    """The places of the path and the label, if `cells` is a header."""
    headings = [_bare(cell) for cell in cells]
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
    # Spaces leave no empty cell, so in a short row they do not say which value is missing.
    least = width if layout.separator == " " and width > 2 else 0
    titles = {line.strip() for line in lines[: layout.start]}
    headings = [_bare(heading) for heading in layout.header or ()]
    split_column = headings.index("split") if "split" in headings else None
    splits = set()
    for number, cells in _rows(listing, lines, layout):
        line = lines[number - 1]
        if layout.header is None:
            cells = [cell for cell in cells if cell]
        if not cells or line.strip() in titles:  # lists that were joined repeat them
            continue
        where = f"{listing}, line {number}"
        if not _MENTIONS_IMAGE.search(line) and _is_another_header(where, line, layout):
            continue
        if _BOM in line.replace(f'"{_BOM}', "") or not least <= len(cells) <= width:
            raise InputError(f"{where}: {line[:200]!r} {_misfit(line, len(cells), width, layout)}")
        cells += [""] * (width - len(cells))
        name = cells[layout.path_column]
        label = cells[layout.label_column]
        if not name or is_missing(label):
            raise InputError(
                f"{where}: {line[:200]!r} lacks a path or a label. "
                f"Give both, with {layout.separator!r} between them, or remove the line."
            )
        if split_column is not None:
            splits.add(cells[split_column].lower())
        yield number, name.replace("\\", "/"), label
    if len(splits & SPLITS) > 1:
        raise InputError(
            f"{listing} has the splits {' and '.join(sorted(splits & SPLITS))}, which would be "
            "read as one set. Give each split a list of its own, or remove that column."
        )


def _is_another_header(where: str, line: str, layout: _Layout) -> bool:
    """Whether `line` begins a second list that was joined on. It must have the same columns."""
    for separator in dict.fromkeys(layout.separator + _SEPARATORS):
        columns = _named_columns(where, _headings(line, separator))
        if columns is None:
            continue
        if separator != layout.separator or columns != (layout.path_column, layout.label_column):
            raise InputError(
                f"{where}: {line[:200]!r} begins a list with other columns or another separator "
                "than the lines above it. Save the lists alike before you join them."
            )
        return True
    return False


def _misfit(line: str, count: int, width: int, layout: _Layout) -> str:
    """Why a row has the wrong number of values, and what to do."""
    ends_in_header = layout.header and line.endswith(layout.separator.join(layout.header))
    if _BOM in line or ends_in_header or len(_MENTIONS_IMAGE.findall(line)) > 1:
        return (
            "seems to be two lines in one, as when a list with no line break at its end is joined "
            "to another. Break the line."
        )
    return (
        f"has {count} values, not {width}. Put quotes around a value that holds "
        f"{layout.separator!r}. With more columns, save the list as CSV with a header that names "
        "path and label."
    )


def _rows(listing: Path, lines: list[str], layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    body = lines[layout.start :]
    if layout.separator == " ":
        for number, line in enumerate(body, layout.start + 1):
            if layout.header is not None and len(layout.header) > 2:
                yield number, _split_columns(line, layout.path_column)
            elif layout.path_column and (match := _LABEL_FIRST.fullmatch(line)):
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


def _split_columns(line: str, path_column: int) -> list[str]:
    """Split at spaces, but for those in quotes, and those before the end of the image's name."""
    words = list(_WORD.finditer(line))
    cells = [word[0] for word in words]
    ends = (n for n in range(path_column, len(words)) if cells[n].lower().endswith(SUFFIXES))
    last = next(ends, None)
    if last is not None and not cells[path_column].startswith('"'):
        cells[path_column : last + 1] = [line[words[path_column].start() : words[last].end()]]
    return _trimmed(cells)


def _split_spaced(line: str) -> list[str]:
    """Split `path label` where the image's name ends, as either may hold spaces."""
    line = line.strip().rstrip(_SEPARATORS)
    match = _SPACED.fullmatch(line)
    if match is None:
        return _trimmed([line] if line.lower().endswith(SUFFIXES) else line.rsplit(None, 1))
    name, label = match.groups()
    words = label.split()
    if len(_MENTIONS_IMAGE.findall(name)) > 1 and re.search(rf"({_SUFFIX})\s", name):
        return _trimmed(line.split())  # two rows in one, or a second image's column
    if label[0] in "\"'" and label[-1] == label[0] and label.count(label[0]) == 2:
        return _trimmed([name, label])
    more_columns = "\t" in label or label[0] == '"' or any(map(NUMBER.fullmatch, words))
    return _trimmed([name, *words] if more_columns else [name, label])


def _trimmed(row: list[str]) -> list[str]:
    """The cells without spaces or quotes around them, and without empty ones at the end."""
    cells = [cell.strip().lstrip(_BOM) for cell in row]
    cells = [c[1:-1].strip() if c[:1] in ('"', "'") and c[-1] == c[0] else c for c in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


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
