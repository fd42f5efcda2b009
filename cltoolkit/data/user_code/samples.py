"""From a row of a user's dataset, a tuple or a dict, to its input, label and task."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cltoolkit.base.errors import InputError
from cltoolkit.data.images import forms
from cltoolkit.data.source import DictRow, Sample

INPUT_KEYS = ("image", "img", "pixel_values", "x", "input", "inputs", "features")
LABEL_KEYS = ("label", "labels", "fine_label", "y", "target", "targets", "mask")


def as_sample(value: Any) -> Sample:
    if isinstance(value, Mapping):
        return _from_dict(value)
    if not isinstance(value, tuple | list) or len(value) not in (2, 3):
        raise InputError(
            f"A dataset returned a {type(value).__name__} that is not (x, y), (x, y, task) or a "
            "dict. Wrap it in a dataset that returns one of those."
        )
    return Sample(*value)


def _from_dict(fields: Mapping[Any, Any]) -> Sample:
    y_key = only_key(fields, LABEL_KEYS)
    x_key = None if y_key is None else only_key(fields, INPUT_KEYS)
    task = fields.get("task")
    return Sample(
        x=fields if x_key is None else fields[x_key],
        y=None if y_key is None else fields[y_key],
        task=None if whole(task) is None else task,
        row=DictRow(fields, x_key, y_key),
    )


def only_key(fields: Mapping[Any, Any], keys: tuple[str, ...]) -> str | None:
    found = [key for key in keys if key in fields]
    return found[0] if len(found) == 1 else None


def is_whole_row(sample: Sample) -> bool:
    """Whether x is a dict row whose input cannot be told. Only a collate_fn can use it."""
    return sample.row is not None and sample.row.x_key is None


def require_input(sample: Sample) -> Sample:
    if is_whole_row(sample):
        label = only_key(sample.x, LABEL_KEYS) or "label"
        inputs = [key for key in sample.x if key != label]
        raise InputError(
            f"A dataset returned a dict with the keys {list(sample.x)}, which do not say which is "
            f"the input and which the label. Name them, as in cl.data.from_rows(dataset, "
            f"x={inputs}, y={label!r}). With one key in place of a list, x is that value."
        )
    return sample


def with_record(sample: Sample) -> Sample:
    """Return it with an ImageRecord as x, if its x is an image for the kernels."""
    record = forms.as_record(sample.x)
    return sample if record is None else sample._replace(x=record, form=forms.form_of(sample.x))


def whole(value: Any) -> int | None:
    """Return `value` as an int, if it is one whole number from 0."""
    if type(value) is int:
        return value if value >= 0 else None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    if array.size != 1 or array.dtype.kind not in "biuf" or array < 0 or array % 1 != 0:
        return None
    return int(array.item())
