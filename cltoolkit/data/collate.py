"""`Collate`: the default way from samples to a batch, and the fields that it pads."""

import copy
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from cltoolkit.base.errors import InputError
from cltoolkit.data import fields
from cltoolkit.data.fields import IGNORED, MASK, Padded


@dataclass(frozen=True, kw_only=True)
class Collate:
    """A `collate_fn` that pads the fields that you name. It works in a stock DataLoader too.

    Without arguments it is the default. Arrays and numbers are stacked, strings and other objects
    are listed, and dicts, named tuples and dataclasses keep their type. Where x is a dict with
    `input_ids` or an `attention_mask`, its sequences are padded, and y is padded with -100.

    Attributes:
        x: `Padded(...)`. For an input with several fields, a dict of those by key, attribute or
            position, such as `{"wave": Padded()}`.
        y: The same for the target.
        pad_token_id: What pads `input_ids`. By default a `Trainer` takes it from the config of a
            Hugging Face model, and otherwise it is 0.
    """

    x: Padded | Mapping[Any, Any] | None = None
    y: Padded | Mapping[Any, Any] | None = None
    pad_token_id: int | None = None

    def __post_init__(self) -> None:
        for name in "x", "y":
            _check_schema(getattr(self, name), name)

    def __call__(self, samples: list[Any]) -> tuple[Any, Any]:
        xs = [sample[0] for sample in samples]
        ys = [sample[1] for sample in samples]
        x_schema = self.x
        y_schema = self.y
        if is_tokenised(xs[0]) and not isinstance(x_schema, Padded):
            named = dict(x_schema or {})
            length = getattr(named.get("input_ids"), "length", None)
            xs = _with_masks(xs, length)
            x_schema = self._token_schema(xs, named, length)
            y_schema = _target_schema(y_schema, xs, ys, length)
        return fields.collate(xs, x_schema, "x"), fields.collate(_alike(ys), y_schema, "y")

    def _token_schema(self, xs: list[Any], named: dict[Any, Any], length: int | None) -> Any:
        """Fields that have a value for each token get the `length` that the ids are given."""
        schema = {}
        for key, value in xs[0].items():
            if _is_sequence(value):
                is_ids = str(key).endswith("input_ids")
                fill = (self.pad_token_id or 0) if is_ids else IGNORED if key == "labels" else 0
                is_per_token = length and all(len(x[key]) == len(x["input_ids"]) for x in xs)
                schema[key] = Padded(value=fill, length=length if is_per_token else None)
                if isinstance(own := named.get(key), Padded):
                    schema[key] = replace(own, value=fill) if own.value is None else own
        return named | schema


def is_tokenised(x: Any) -> bool:
    return isinstance(x, Mapping) and any(
        _is_sequence(x.get(key)) and np.ndim(x[key]) == 1 for key in (MASK, "input_ids")
    )


def _is_sequence(value: Any) -> bool:
    if isinstance(value, list):
        return not value or isinstance(value[0], int | float)
    return isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0


def _with_masks(xs: list[Any], length: int | None) -> list[Any]:
    """Ids that are about to be padded need a mask, which a tokenizer would have given."""
    if MASK in xs[0] or (length is None and len({len(x["input_ids"]) for x in xs}) == 1):
        return xs
    masked = [copy.copy(x) if isinstance(x, MutableMapping) else dict(x) for x in xs]
    for x in masked:
        x[MASK] = torch.ones(len(x["input_ids"]), dtype=torch.int64)
    return masked


def _target_schema(own: Any, xs: list[Any], ys: list[Any], length: int | None) -> Any:
    if isinstance(own, Padded):
        return replace(own, value=IGNORED) if own.value is None else own
    if own or not _is_sequence(ys[0]):
        return own
    pairs = zip(xs, ys, strict=True)
    is_per_token = length and all(len(y) == len(x["input_ids"]) for x, y in pairs)
    return Padded(value=IGNORED, length=length if is_per_token else None)


def _alike(ys: list[Any]) -> list[Any]:
    """Labels that were known in advance are ints, which torch cannot stack with tensors."""
    like = next((y for y in ys if type(y) is torch.Tensor and y.numel() == 1), None)
    if like is None:
        return ys
    return [torch.full(like.shape, y) if type(y) is int else y for y in ys]


def _check_schema(schema: Any, name: str) -> None:
    if isinstance(schema, Mapping):
        for key, part in schema.items():
            _check_schema(part, f"{name}[{key!r}]")
    elif not isinstance(schema, Padded | None):
        raise InputError(
            f"Collate's {name} is {schema!r}. Give Padded(), or a dict such as "
            '{"wave": Padded()}. For a tuple, its keys are positions, as in {0: Padded()}.'
        )
