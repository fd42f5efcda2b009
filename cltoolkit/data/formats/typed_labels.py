"""Reject the typing mistakes that would add a class to a file list."""

import re

from cltoolkit.data.labels import Column, class_name, folded
from cltoolkit.data.split_names import SPLITS_IN_LISTS

_BLANK_MARK = re.compile(r"[-\u2013\u2014?.]+")  # a class only in an alphabet
_DOUBTFUL = {"na", "none", "nil", "missing", "undefined", "unlabeled", "unlabelled"}
_CLASS_OR_NONE = (
    "may mean no label. If so, remove the line. If it is a class, give it another name."
)


def check_names(column: Column, is_spaced: bool) -> None:
    """Check the class names. `is_spaced` means that the list has only spaces, and no header."""
    labels = list(dict.fromkeys(column.values))
    _check_marks(column, labels)
    if is_spaced:
        _check_last_words(column, labels)
    _check_look_alikes(column, labels)


def _check_marks(column: Column, labels: list[str]) -> None:
    is_alphabet = 2 * sum(len(label) == 1 and label.isalnum() for label in labels) > len(labels)
    for label in labels:
        if _BLANK_MARK.fullmatch(label) and any(map(str.isalnum, "".join(labels))):
            if not is_alphabet:
                raise column.error(label, "marks a missing value. Give one, or remove the line.")
            raise column.error(label, _CLASS_OR_NONE)
        if label.casefold() in _DOUBTFUL:
            raise column.error(label, _CLASS_OR_NONE)


def _check_last_words(column: Column, labels: list[str]) -> None:
    """Reject a third column, which looks like the last word of a name with spaces."""
    remedy = "Save the list as CSV, or give it a header such as: path label split"
    ends = {label: re.split(r"[\s,;|]+", label)[1:][-1:] for label in labels}
    splits = [label for label, end in ends.items() if end and end[0].lower() in SPLITS_IN_LISTS]
    held_out = [label for label in splits if ends[label][0].lower() != "train"]
    # A freight train is a class, and so is a blood test.
    is_column = len(splits) == len(labels) or any(
        re.split(r"[\s,;|]+\S+$", label)[0] in ends for label in held_out
    )
    if is_column:
        raise column.error((held_out or splits)[0], f"ends in a third column. {remedy}")
    if all(ends.values()) and len({end[0] for end in ends.values()}) < len(labels):
        raise column.error(labels[0], f"may be one name, or end in a third column. {remedy}")


def _check_look_alikes(column: Column, labels: list[str]) -> None:
    spellings: dict[str, str] = {}
    for label in labels:
        name = class_name(label)
        first = spellings.setdefault(folded(name).casefold().rstrip(".,;"), name)
        if first != name and folded(first) == folded(name):
            raise column.error(label, f"looks like {first!r}. Use one, or set them further apart.")
        if first != name and len(name) > 1:  # in an alphabet, a and A are two classes
            raise column.error(
                label, f"differs from {first!r} only in case or punctuation. Use one."
            )
