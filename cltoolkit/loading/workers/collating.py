"""Calls a user's collate_fn, and checks what it returns."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from cltoolkit.augment.pipelines import Pipelines
from cltoolkit.base.errors import InputError
from cltoolkit.data import fields
from cltoolkit.data.fields import PerRow
from cltoolkit.data.user_code.samples import LABEL_KEYS, only_key


def collate_with_own(samples: list[Any], ys: list[Any], pipelines: Pipelines) -> tuple[Any, Any]:
    """`ys` is each sample's target."""
    collated = pipelines.collate(list(samples))
    x, y = _pair(collated)
    if not pipelines.keeps_rows:
        return x, y
    has_tasks = "task" in samples[0] if isinstance(samples[0], Mapping) else len(samples[0]) == 3
    if isinstance(collated, tuple | list) and len(collated) == 3 and not has_tasks:
        raise InputError(
            "collate_fn returns three values, and the model gets only the first. Put all of its "
            "inputs into that one, as in ((x, lengths), y)."
        )
    if type(y) in (list, tuple) and all(type(label) is int for label in y):
        y = torch.tensor(y)
    count = len(samples)
    if _is_ambiguous([x, y], count):
        larger = _pair(pipelines.collate([copy.deepcopy(samples[0]) for _ in range(count + 1)]))
    else:
        larger = x, y
    x, y = (_with_rows_marked(*pair, count) for pair in zip((x, y), larger, strict=True))
    _check_rows(x, y, ys)
    return x, y


def _pair(collated: Any) -> tuple[Any, Any]:
    """A dict, as Hugging Face's collators give, is the inputs with the target among them."""
    if isinstance(collated, Mapping) and (key := only_key(collated, LABEL_KEYS)):
        return {name: value for name, value in collated.items() if name != key}, collated[key]
    if not isinstance(collated, tuple | list) or len(collated) not in (2, 3):
        raise InputError(
            'collate_fn must return (x, y) or (x, y, task), or a dict with "labels" in it.'
        )
    return collated[0], collated[1]


def _could_be_columns(value: Any, count: int) -> bool:
    found = [rows for _, rows in fields.row_counts(list(value), "")]
    return bool(found) and set(found) == {count}


def _is_plain_list(value: Any, count: int) -> bool:
    return type(value) in (list, tuple) and len(value) == count


def _is_ambiguous(parts: Any, count: int) -> bool:
    """Whether a list in `parts` could hold rows or columns, as three RGB images could."""
    return any(
        (_is_plain_list(part, count) and _could_be_columns(part, count))
        or _is_ambiguous(fields.parts_of(part).values(), count)
        for part in parts
        if not isinstance(part, torch.Tensor)
    )


def _with_rows_marked(value: Any, larger: Any, count: int) -> Any:
    """`larger` is the same field in a batch of one more row, where that is needed to tell."""
    if _is_plain_list(value, count) and (
        len(larger) > count or not _could_be_columns(value, count)
    ):
        return PerRow(value)
    struct = None if isinstance(value, torch.Tensor | PerRow) else fields.struct_of(value)
    if struct is None:
        return value
    others = fields.parts_of(larger)
    return struct.map(lambda key, part: _with_rows_marked(part, others.get(key, part), count))


def _check_rows(x: Any, y: Any, ys: list[Any]) -> None:
    """Strategies take a group's rows, and store values for them, by their places in the batch."""
    for name, value in ("x", x), ("y", y):
        counts = list(fields.row_counts(value, name)) or [(name, 0)]
        for field, rows in counts:
            if rows != len(ys):
                raise InputError(
                    f"For {len(ys)} samples, collate_fn gives {rows} rows of {field}. Give each "
                    "field one row for each sample, with the rows first (batch_first=True). Pack "
                    "sequences or join graphs in the model."
                )
    are_labels = all(type(label) is int for label in ys)
    if are_labels and isinstance(y, torch.Tensor) and y.shape == (len(ys),) and y.tolist() != ys:
        raise InputError(
            "collate_fn has changed the labels, or the order of the samples. Keep both. To pack "
            "sequences that are not sorted, pass enforce_sorted=False."
        )
