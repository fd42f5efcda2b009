"""Parse the text of a file list into a path and a label for each row."""

import csv
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cltoolkit.base.errors import InputError, explained
from cltoolkit.data.formats.folders import SUFFIXES
from cltoolkit.data.labels import NUMBER, is_missing
from cltoolkit.data.split_names import SPLITS_IN_LISTS

_SEPARATORS = "\t,;| "
_BOM = "\ufeff"
_MAX_TITLE_LINES = 50
# The usual headings. One that is just "path" or "label" comes before the others.
_HEADINGS = {
    "path": r"(?:image|img|file)(?:[ _-]?file)?(?:[ _-]?(?:path|name))?s?|paths?",
    "label": r"(?:label|class|category|target)(?:[ _-]?(?:name|id|index|idx))?|labels|classes",
}
_WORD = r'"[^"]*"|\S+'
_SUFFIX = "(?i:" + "|".join(map(re.escape, SUFFIXES)) + ")"
_IMAGE_NAME = re.compile(rf"\w{_SUFFIX}\b")
_EXTENSION = re.compile(r"\.[A-Za-z]\w{1,4}$")


class Layout(NamedTuple):
    start: int  # the index of the first line below the title and the header
    separator: str
    header: tuple[str, ...] = ()
    path: int = 0
    label: int = 1

    @property
    def width(self) -> int:
        return len(self.header) or 2


class ListParser:
    """Parse one list. `headings` has the user's own heading, or None, for "path" and "label"."""

    def __init__(self, listing: Path, folder: Path, headings: dict[str, str | None]) -> None:
        self.listing = listing
        self.folder = folder
        self.headings = headings
        self.lines = _read_lines(listing)

    def find_layout(self) -> Layout:
        """Find the header, or else the first `path label` row. The lines above it are a title."""
        filled = [index for index, line in enumerate(self.lines) if line][:_MAX_TITLE_LINES]
        if not filled:
            return Layout(0, ",")
        named = " and ".join(repr(heading) for heading in self.headings.values() if heading)
        for index in filled:
            for separator in _SEPARATORS:
                if layout := self._as_header(index, separator):
                    return layout
                if not named and self._is_row(index, separator):
                    return Layout(index, separator)
            if _IMAGE_NAME.search(self.lines[index]):  # a row must not be skipped as a title
                break
        else:
            index = filled[0]
        problem = f"has no header with {named} above it" if named else "is not a path and a label"
        raise self._error(
            index,
            f"{problem}. Start the list with a header that names one column path and another "
            "label, or give their headings as path_column and label_column (in benchmark.args).",
        )

    def entries(self, layout: Layout) -> Iterator[tuple[int, str, str]]:
        """Yield the line number, the path and the label of each row."""
        titles = set(self.lines[: layout.start])  # lists that were joined repeat them
        headings = [heading.lower() for heading in layout.header]
        splits = set()
        for index, cells in self._rows(layout):
            if not cells or self.lines[index] in titles or self._repeats_header(index, layout):
                continue
            yield index + 1, *self._path_and_label(index, cells, layout)
            splits.add(dict(zip(headings, cells, strict=False)).get("split", "").lower())
        if len(known := sorted(splits & SPLITS_IN_LISTS)) > 1:
            raise InputError(
                f"{self.listing} has the splits {' and '.join(known)}, which would be read as one "
                "set. Give each split a list of its own, or remove that column."
            )

    def _as_header(self, index: int, separator: str) -> Layout | None:
        """Return the layout that a line gives, if it has headings for the path and the label."""
        header = _split_header(self.lines[index], separator)
        found = {role: _places(header, role, own) for role, own in self.headings.items()}
        if not all(found.values()):
            return None
        layout = Layout(index + 1, separator, tuple(header), found["path"][0], found["label"][0])
        if separator == " " and layout.width > 2 and self._is_title(layout):
            return None
        for role, places in found.items():
            if len(places) > 1:
                raise self._error(
                    index,
                    f"has both {header[places[0]]!r} and {header[places[1]]!r}, which could be the "
                    f"{role}. Choose one with {role}_column (in benchmark.args), or rename one.",
                )
        return layout

    def _is_title(self, layout: Layout) -> bool:
        """Tell a title such as "Images and labels" or "Image label list" from a header."""
        is_prose = not {"and", "&", "with", "of"}.isdisjoint(map(str.lower, layout.header))
        return is_prose or all(len(_split(line, layout)) < 3 for line in self.lines[layout.start :])

    def _is_row(self, index: int, separator: str) -> bool:
        """Return whether a line starts with a path and a further value."""
        cells = [cell for cell in _split(self.lines[index], Layout(index, separator)) if cell]
        if len(cells) < 2:
            return False
        return bool(_EXTENSION.search(cells[0])) or os.path.isfile(self.folder / cells[0])

    def _repeats_header(self, index: int, layout: Layout) -> bool:
        """Return whether a line is the header of a list that was joined on."""
        if _IMAGE_NAME.search(self.lines[index]):
            return False
        other = self._as_header(index, layout.separator)
        if other and (other.path, other.label) != (layout.path, layout.label):
            raise self._error(index, "begins a list with other columns. Save the lists alike.")
        return other is not None

    def _rows(self, layout: Layout) -> Iterator[tuple[int, list[str]]]:
        """Yield the index of each row's first line, and its cells."""
        body = self.lines[layout.start :]
        if layout.separator == " ":
            yield from enumerate((_split(line, layout) for line in body), layout.start)
            return
        # Only a strict reader notices an open quote, and it allows no space after a closing one.
        padded_quote = re.compile(rf'" +(?={re.escape(layout.separator)}|$)')
        body = [padded_quote.sub('"', line) + "\n" for line in body]
        reader = csv.reader(body, delimiter=layout.separator, skipinitialspace=True, strict=True)
        index = layout.start
        try:
            for row in reader:
                yield index, _stripped(row)
                index = layout.start + reader.line_num
        except csv.Error as error:
            problem = f"is not valid CSV ({error}). Close its quotes, or remove them."
            raise self._error(index, problem) from None

    def _path_and_label(self, index: int, cells: list[str], layout: Layout) -> tuple[str, str]:
        if not layout.header:
            cells = [cell for cell in cells if cell]
        # Spaces leave no empty cell, so in a short row they do not say which value is missing.
        is_short = layout.separator == " " and layout.width > max(len(cells), 2)
        if is_short or len(cells) > layout.width:
            raise self._error(
                index,
                f"has {len(cells)} values, not {layout.width}. Put quotes around a value that "
                f"holds {layout.separator!r}, give each column a heading in a header, or break "
                "the line if it is two lines in one.",
            )
        padded = cells + [""] * layout.width
        path, label = padded[layout.path], padded[layout.label]
        if not path or is_missing(label):
            raise self._error(
                index,
                f"lacks a path or a label. Give both, with {layout.separator!r} between them, or "
                "remove the line.",
            )
        ends_in_header = layout.header and label.endswith(" ".join(layout.header))
        if _BOM in "".join(cells) or ends_in_header or _IMAGE_NAME.search(label):
            problem = "seems to be two lines in one, or has an image as its label. Correct it."
            raise self._error(index, problem)
        return path.replace("\\", "/"), label

    def _error(self, index: int, problem: str) -> InputError:
        line = self.lines[index][:200]
        return InputError(f"{self.listing}, line {index + 1}: {line!r} {problem}")


def _read_lines(listing: Path) -> list[str]:
    """Read the lines. Comments and empty rows are made blank, so the others keep their numbers."""
    try:
        with explained(f"{listing} cannot be read", "Give the path of a text or CSV file."):
            text = listing.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{listing}, line {line}: this is not UTF-8 text. Save the list as UTF-8 (in a "
            'spreadsheet, as "CSV UTF-8").'
        ) from None
    # Each of several lists that were joined may begin with a byte-order mark.
    lines = (line.lstrip(_BOM).rstrip() for line in text.split("\n"))
    return [line if line.strip(_SEPARATORS) and not line.startswith("# ") else "" for line in lines]


def _places(header: list[str], role: str, own: str | None) -> list[int]:
    """Return the columns that could hold the "path" or the "label"."""
    headings = [heading.lower().lstrip("#").strip() for heading in header]
    exact = [n for n, heading in enumerate(headings) if heading == (own or role).lower()]
    if exact or own:
        return exact
    return [n for n, heading in enumerate(headings) if re.fullmatch(_HEADINGS[role], heading)]


def _split_header(line: str, separator: str) -> list[str]:
    if separator != " ":
        return _split(line, Layout(0, separator))
    usual = "|".join(_HEADINGS.values())  # "file name" is one heading
    return _stripped(re.findall(rf"(?i:{usual})(?!\S)|{_WORD}", line.rstrip(_SEPARATORS)))


def _split(line: str, layout: Layout) -> list[str]:
    """Split one line. It may be a title, and so need not be valid CSV."""
    if layout.separator == " ":
        return _split_at_spaces(line.strip().rstrip(_SEPARATORS), layout)
    start = line[: csv.field_size_limit()]
    return _stripped(next(csv.reader([start], delimiter=layout.separator, skipinitialspace=True)))


def _split_at_spaces(line: str, layout: Layout) -> list[str]:
    """Split a row at spaces, except those in quotes, in the path, or in a two-column label."""
    words = list(re.finditer(_WORD, line))
    cells = [word[0] for word in words]
    # The path ends at an image's suffix, or else leaves one word for each later column.
    ends = (n for n in range(layout.path, len(cells)) if _has_suffix(cells[n]))
    last = next(ends, len(cells) - layout.width + layout.path)
    if layout.path < len(cells) and re.fullmatch(r'"[^"]*"', cells[layout.path]):
        last = layout.path
    if last > layout.path:
        cells[layout.path : last + 1] = [line[words[layout.path].start() : words[last].end()]]
    if layout.width == 2 and layout.path == 0 and len(cells) > 2:
        label = line[words[last].end() :].strip()
        if not ("\t" in label or '"' in label or any(map(NUMBER.fullmatch, cells[1:]))):
            cells[1:] = [label]
    return _stripped(cells)


def _has_suffix(word: str) -> bool:
    return word.lower().rstrip("\"'").endswith(SUFFIXES)


def _stripped(row: list[str]) -> list[str]:
    """Remove the spaces and quotes around the cells, and the empty cells at the end."""
    cells = [cell.strip().lstrip(_BOM) for cell in row]
    cells = [c[1:-1].strip() if c[:1] in ('"', "'") and c[-1] == c[0] else c for c in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells
