"""The one parser of labels, for every reader: whole numbers are kept, and names are numbered."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cltoolkit.base.errors import InputError

NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)*|\.\d+)([eE][+-]?\d+)?")

_MAX_LABEL = 2**63 - 1
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}|.*[.,].*[.,].*")
_INVISIBLE = re.compile("[\u200b\u2060\ufeff]")
# What pandas, R, databases and spreadsheets (in several languages) write where there is no value.
_MISSING = re.compile(
    r"|NA|None|NaT|\\N|Err:\d+|#(NV|NA|N/A N/A|GETTING_DATA)|-?1\.#(IND|QNAN)"
    r"|#[¡¿]?[^\W\d_]+(/0)?[!?]|#N/[A-Z]|#{3,}"
    r"|(?i:n/a|n\.a\.?|-?nan|null|[<(\[](na|n/a|null|none|blank|empty|missing)[>)\]])"
)


class MissingLabelError(InputError):
    """A sample has no label."""


class Labels(NamedTuple):
    values: np.ndarray  # int64 [N]
    classes: tuple[str, ...] | None  # the name of each label, if they have names


class Column(NamedTuple):
    """Labels as a file holds them. `where(row)` names a row's place in that file."""

    values: Sequence[Any]
    where: Callable[[int], str]

    def error(self, value: Any, problem: str, kind: type[InputError] = InputError) -> InputError:
        row = next(n for n, own in enumerate(self.values) if own is value or own == value)
        return kind(f"{self.where(row)}: the label {repr(value)[:80]} {problem}")


def is_missing(label: str) -> bool:
    return _MISSING.fullmatch(label) is not None


def parse_labels(column: Column) -> Labels:
    """Keep whole numbers, also where they are text. Number class names in sorted order."""
    for value in column.values:
        if not isinstance(value, str | int | float | None):
            raise column.error(value, "is not one whole number from 0, or one class name. Mend it.")
    parsed = {value: _parsed(column, value) for value in dict.fromkeys(column.values)}
    numbers = [value for value, label in parsed.items() if isinstance(label, int)]
    names = [value for value, label in parsed.items() if isinstance(label, str)]
    if not names:
        _refuse_two_spellings(column, parsed)
        return Labels(np.array([parsed[value] for value in column.values], np.int64), None)
    is_alphabet = len(names) > 2 and all(len(str(label)) == 1 for label in parsed.values())
    if numbers and not is_alphabet:
        rare, common = sorted((names, numbers), key=len)
        raise column.error(
            rare[0],
            f"stands among labels such as {common[0]!r}. Use only numbers or only names; a name "
            "needs more than digits, as in digit_7.",
        )
    classes = sorted(set(map(str, parsed.values())), key=lambda name: (folded(name), name))
    label_of = {name: label for label, name in enumerate(classes)}
    values = [label_of[str(parsed[value])] for value in column.values]
    return Labels(np.array(values, np.int64), tuple(classes))


def labels_of(source: Any) -> Labels:
    """Parse the `labels` and `classes` of a source."""
    name = type(source).__name__
    listed = source.labels
    if callable(listed):
        raise InputError(
            f"{name}.labels is a method. Make it an attribute, with a label for each row."
        )
    if len(listed) != len(source):
        raise InputError(f"{name} has {len(listed)} labels for {len(source)} rows. Give one each.")
    is_integers = isinstance(listed, np.ndarray) and listed.ndim == 1 and listed.dtype.kind in "iu"
    if is_integers and listed.min(initial=0) >= 0:
        labels = Labels(listed.astype(np.int64, copy=False), None)
    else:
        values = [value.item() if getattr(value, "ndim", None) == 0 else value for value in listed]
        labels = parse_labels(Column(values, lambda row: f"{name}.labels[{row}]"))
    if source.classes is None:
        return labels
    if labels.classes is not None or labels.values.max(initial=-1) >= len(source.classes):
        raise InputError(
            f"{name} has {len(source.classes)} classes, and labels that do not count them from 0. "
            "Give a name for each label. If the labels are names, leave classes out."
        )
    return Labels(labels.values, tuple(source.classes))


def _parsed(column: Column, found: Any) -> int | str:
    value = class_name(found) if isinstance(found, str) else found
    if isinstance(value, str) and NUMBER.fullmatch(value):
        if _GROUPED_DIGITS.fullmatch(value):
            problem = "could be in thousands or have decimals. Write it in digits only."
            raise column.error(found, problem)
        value = int(value) if value.isdecimal() else float(value.replace(",", "."))
    is_marked = isinstance(value, str) and is_missing(value)
    if value is None or is_marked or value == -1 or value != value:
        problem = "means that there is no label. Give every sample one, or leave the sample out."
        raise column.error(found, problem, MissingLabelError)
    if not isinstance(value, str):
        if not (0 <= value <= _MAX_LABEL and value % 1 == 0):
            raise column.error(found, "is not a whole number from 0. Use one, or a name.")
        return int(value)
    if "\n" in found.strip() or any(unicodedata.category(letter) == "Cc" for letter in value):
        raise column.error(found, "holds a control character. Remove it.")
    if value[0] + value[-1] in ("{}", "[]", '""') or re.fullmatch(r"\d+([ ,;]+\d+)+", value):
        raise column.error(found, "seems to be a list or JSON. Give one number, or one name.")
    return value


def _refuse_two_spellings(column: Column, parsed: dict[Any, Any]) -> None:
    spellings: dict[int, str] = {}
    for found, label in parsed.items():
        spelling = re.sub(r"[.,]0*$", "", class_name(found)) if isinstance(found, str) else None
        if spelling is not None and (first := spellings.setdefault(label, spelling)) != spelling:
            raise column.error(
                found,
                f"is the same number as {first!r}. If they are one class, write it one way. If "
                "they are two, give the classes names.",
            )


def class_name(label: str) -> str:
    """Labels are one class only where they are the same text, however it was spaced or encoded."""
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", label).split()))


def folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name)


def as_labels(values: Any, size: int) -> np.ndarray:
    """Check a user's array of whole numbers, and return it as int64: [size], or one for all."""
    labels = np.asarray(values)
    if labels.shape == (size, 1):
        labels = labels[:, 0]
    if labels.shape not in ((), (size,)):
        raise InputError(f"The labels have shape {labels.shape} for {size} samples. Give one each.")
    if labels.dtype.kind not in "biuf" or not ((labels >= 0) & (labels % 1 == 0)).all():
        raise InputError("Labels must be whole numbers from 0. Number the classes first.")
    return labels.astype(np.int64)
