"""Labels as shards hold them: whole numbers, or the names of classes."""

import re
import unicodedata
from pathlib import Path
from typing import Any

from cltoolkit.base.errors import InputError
from cltoolkit.data.formats.shard_index import Unlabelled
from cltoolkit.data.labels import is_missing

_NUMBER = re.compile(r"[+-]?\d+(\.\d*)?([eE][+-]?\d{1,2})?")
_LETTER = re.compile(r"[^\W\d_]")
_MAX_LABEL = 2**63 - 1


def checked_labels(values: list[Any], titles: list[str], shard: Path) -> list[Any]:
    """All as ints or all as names. `titles` says where each was found."""
    labels = [_label(value, title, shard) for value, title in zip(values, titles, strict=True)]
    first_of = {type(label): row for row, label in reversed(list(enumerate(labels)))}
    if len(first_of) > 1:
        name = first_of[str]
        number = first_of[int]
        raise InputError(
            f"{shard} has the label {labels[name]!r} in {titles[name]}, and the number "
            f"{labels[number]} in {titles[number]}. Use names for all samples, or numbers."
        )
    return labels


def _label(found: Any, title: str, shard: Path) -> int | str:
    value = found.strip() if isinstance(found, str) else found
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        value = int(value) if value.isdecimal() else float(value)
    is_marked = isinstance(value, str) and is_missing(value)
    if value is None or is_marked or value == -1 or value != value:
        raise Unlabelled(
            f"{shard} has no label in {title}: it holds {found!r}. Give every sample a label, or "
            "leave the unlabelled ones out of the shard."
        )
    if isinstance(value, int | float) and 0 <= value <= _MAX_LABEL and value % 1 == 0:
        return int(value)
    if isinstance(value, str) and _is_name(value):
        return unicodedata.normalize("NFC", value)
    raise InputError(
        f"{shard} has the label {repr(found)[:60]} in {title}. A label is one whole number from 0, "
        "or one class name. Mend it, or choose another field with label=."
    )


def _is_name(text: str) -> bool:
    is_one_line = not re.search(r"[\0-\x1f]", text)
    return is_one_line and bool(_LETTER.search(text)) and text[0] not in "{[\"'"
