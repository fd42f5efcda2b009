"""The labels of a file list: which are missing, which are one class, and each one's number."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cltoolkit.base.errors import InputError

NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)*|\.\d+)([eE][+-]?\d+)?")
SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation", "dev", "eval"}

_CLASS_OR_NONE = (
    "may mean no label. If so, remove the line. If it is a class, give it another name."
)
_MAX_LABEL = 2**31 - 1
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}|.*[.,].*[.,].*")
_INVISIBLE = re.compile("[\u200b\u2060\ufeff]")
# What pandas, R, databases and spreadsheets (in several languages) write where there is no value.
_MISSING = re.compile(
    r"|NA|None|NaT|\\N|Err:\d+|#(NV|NA|N/A N/A|GETTING_DATA)|-?1\.#(IND|QNAN)"
    r"|#[¡¿]?[^\W\d_]+(/0)?[!?]|#N/[A-Z]|#{3,}"
    r"|(?i:n/a|n\.a\.?|-?nan|null|[<(\[](na|n/a|null|none|blank|empty|missing)[>)\]])"
)
_BLANK_MARK = re.compile(r"[-\u2013\u2014?.]+")  # a class only in an alphabet
_DOUBTFUL = {"na", "none", "nil", "missing", "undefined", "unlabeled", "unlabelled"}


def is_missing(label: str) -> bool:
    return _MISSING.fullmatch(label) is not None


class _Column(NamedTuple):
    listing: Path
    line_numbers: Sequence[int]
    labels: Sequence[str]

    def about(self, label: str, problem: str) -> str:
        line = self.line_numbers[self.labels.index(label)]
        return f"{self.listing}, line {line}: the label {label!r} {problem}"

    def refusal(self, label: str, problem: str) -> InputError:
        return InputError(self.about(label, problem))


def number_labels(
    listing: Path, line_numbers: Sequence[int], labels: Sequence[str], is_spaced: bool
) -> tuple[np.ndarray, list[str] | None]:
    """Each row's target, and the sorted class names if the labels are names.

    `is_spaced` says that only spaces end a column, and that no header says how many there are.
    """
    column = _Column(listing, line_numbers, labels)
    distinct = list(dict.fromkeys(labels))
    numeric = [label for label in distinct if NUMBER.fullmatch(label)]
    named = [label for label in distinct if not NUMBER.fullmatch(label)]
    if numeric and named:
        rare, common = sorted((named, numeric), key=len)
        raise column.refusal(
            rare[0],
            f"stands among labels such as {common[0]!r}. Use only numbers or only names; a name "
            "needs more than digits, as in digit_7.",
        )
    if numeric:
        target_of = _values(column, numeric)
        return np.array([target_of[label] for label in labels]), None
    _check_marks(column, named)
    if is_spaced:
        _check_last_words(column, named)
    name_of = _names(column, named)
    classes = sorted(set(name_of.values()), key=lambda name: (_folded(name), name))
    target_of = {name: target for target, name in enumerate(classes)}
    return np.array([target_of[name_of[label]] for label in labels]), classes


def _values(column: _Column, labels: list[str]) -> dict[str, int]:
    target_of: dict[str, int] = {}
    spellings: dict[int, str] = {}
    for label in labels:
        if _GROUPED_DIGITS.fullmatch(label):
            raise column.refusal(
                label, "could be in thousands or have decimals. Write it in digits only."
            )
        value = float(label.replace(",", "."))
        if not (0 <= value <= _MAX_LABEL and value.is_integer()):
            raise column.refusal(
                label, f"is not a whole number from 0 to {_MAX_LABEL}. Use one, or a name."
            )
        target_of[label] = int(value)
        spelling = re.sub(r"[.,]0*$", "", label)
        if (first := spellings.setdefault(int(value), spelling)) != spelling:
            raise column.refusal(
                label,
                f"is the same number as {first!r}. If they are one class, write it one way. If "
                "they are two, give the classes names.",
            )
    return target_of


def _check_marks(column: _Column, labels: list[str]) -> None:
    is_alphabet = 2 * sum(len(label) == 1 and label.isalnum() for label in labels) > len(labels)
    for label in labels:
        if _BLANK_MARK.fullmatch(label) and any(map(str.isalnum, "".join(labels))):
            if not is_alphabet:
                raise column.refusal(label, "marks a missing value. Give one, or remove the line.")
            raise column.refusal(label, _CLASS_OR_NONE)
        if label.casefold() in _DOUBTFUL:
            raise column.refusal(label, _CLASS_OR_NONE)


def _check_last_words(column: _Column, labels: list[str]) -> None:
    """A name may hold spaces, so a third column looks like the end of the label."""
    remedy = "Save the list as CSV, or give it a header such as: path label split"
    ends = {label: re.split(r"[\s,;|]+", label)[1:][-1:] for label in labels}
    splits = [label for label, end in ends.items() if end and end[0].lower() in SPLITS]
    held_out = [label for label in splits if ends[label][0].lower() != "train"]
    # A freight train is a class, and so is a blood test.
    is_column = len(splits) == len(labels) or any(
        re.split(r"[\s,;|]+\S+$", label)[0] in ends for label in held_out
    )
    if is_column:
        raise column.refusal((held_out or splits)[0], f"ends in a third column. {remedy}")
    if all(ends.values()) and len({end[0] for end in ends.values()}) < len(labels):
        raise column.refusal(labels[0], f"may be one name, or end in a third column. {remedy}")


def _names(column: _Column, labels: list[str]) -> dict[str, str]:
    """Labels are one class only where they are the same text, however it was encoded."""
    name_of = {}
    spellings: dict[str, str] = {}
    for label in labels:
        name = unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", label).split()))
        if any(unicodedata.category(character) == "Cc" for character in name):
            raise column.refusal(label, "holds a control character. Remove it.")
        name_of[label] = name
        first = spellings.setdefault(_folded(name).casefold().rstrip(".,;"), name)
        if first != name and _folded(first) == _folded(name):
            raise column.refusal(
                label, f"looks like {first!r}. Use one, or set them further apart."
            )
        if first != name and len(name) > 1:  # in an alphabet, a and A are two classes
            raise column.refusal(
                label, f"differs from {first!r} only in case or punctuation. Use one."
            )
    return name_of


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name)
