"""From a row of a user's dataset, a tuple or a dict, to its input, label and task."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cltoolkit.base.errors import InputError
from cltoolkit.data.source import Sample

INPUT_KEYS = ("image", "img", "pixel_values", "x", "input", "inputs", "features")
LABEL_KEYS = ("label", "labels", "fine_label", "y", "target", "targets", "mask")


class DictItem(Sample):
    """An item that remembers its dict, which a collate_fn gets whole."""

    row: Mapping[Any, Any]
    x_key: str
    y_key: str


class UnusualKeysError(InputError):
    """A dict row whose input and label cannot be told. Only a collate_fn can use it."""

    row: Mapping[Any, Any]


def as_sample(value: Any) -> Sample:
    if isinstance(value, Mapping):
        return _from_dict(value)
    if not isinstance(value, tuple | list) or len(value) not in (2, 3):
        raise InputError(
            f"A dataset returned a {type(value).__name__} that is not (x, y), (x, y, task) or a "
            "dict. Wrap it in a dataset that returns one of those."
        )
    return Sample(*value)


def _from_dict(row: Mapping[Any, Any]) -> DictItem:
    x_keys = [key for key in INPUT_KEYS if key in row]
    y_keys = [key for key in LABEL_KEYS if key in row]
    if len(x_keys) != 1 or len(y_keys) != 1:
        error = UnusualKeysError(
            f"A dataset returned a dict with the keys {list(row)}, which do not say which is the "
            'input and which the label. Name them: cl.data.from_rows(dataset, x="image", '
            'y="label").'
        )
        error.row = row
        raise error
    task = row.get("task")
    item = DictItem(row[x_keys[0]], row[y_keys[0]], None if whole(task) is None else task)
    item.row = row
    item.x_key = x_keys[0]
    item.y_key = y_keys[0]
    return item


def whole(value: Any) -> int | None:
    """`value` as an int, if it is one whole number from 0."""
    if type(value) is int:
        return value if value >= 0 else None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    if array.size != 1 or array.dtype.kind not in "biuf" or array < 0 or array % 1 != 0:
        return None
    return int(array.item())
