"""Field types. Each knows how its values are collated into a batch, and how a batch is indexed.

A sample's x and y are each a field: an array, a sequence to pad, a Python object such as a string,
or a struct of further fields. The functions at the end serve any batch, and a model's outputs too.
"""

import copy
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import reduce
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils.data import default_collate

from cltoolkit.base.errors import InputError, whole_number

MASK = "attention_mask"
IGNORED = -100  # a target that does not count, as torch's losses have it

Where = slice | torch.Tensor


class Array:
    """Numbers of one shape in every sample, such as an image. A batch is a tensor [rows, ...]."""

    def collate(self, values: list[Any], name: str) -> Any:
        shapes = sorted({tuple(value.shape) for value in values if hasattr(value, "shape")})
        if len(shapes) > 1:
            raise InputError(
                f"Samples whose {name} has the shapes {shapes[0]} and {shapes[-1]} cannot share a "
                f"batch. {_how_to_pad(name, shapes[0], shapes[-1])}"
            )
        return default_collate(values)

    def take(self, batch: Any, where: Where) -> Any:
        if not batch.ndim:  # such as a model's loss, which has no rows
            return batch
        is_on_host = isinstance(batch, np.ndarray) and isinstance(where, torch.Tensor)
        return batch[where.cpu().numpy() if is_on_host else where]  # type: ignore[union-attr]

    def concat(self, batches: list[Any]) -> Any:
        if isinstance(batches[0], np.ndarray):
            return np.concatenate(batches)
        return torch.cat(batches) if batches[0].ndim else batches[0]

    def to(self, batch: Any, move: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        if isinstance(batch, np.ndarray):
            return move(torch.from_numpy(batch)) if batch.dtype.kind in "biufc" else batch
        return move(batch)

    def placeholder(self, batch: Any, name: Any) -> Any:
        """Return one row of zeros. A mask is ones, since attention to nothing can be NaN."""
        if isinstance(batch, np.ndarray):
            return np.zeros((1, *batch.shape[1:]), batch.dtype)
        is_size = isinstance(name, str) and name.endswith(("mask", "length", "lengths"))
        return batch.new_full((1, *batch.shape[1:]), is_size) if batch.ndim else batch


def _how_to_pad(name: str, shape: tuple[int, ...], other: tuple[int, ...]) -> str:
    """`name` is such as x['wave']."""
    if name.endswith(("input_ids']", f"{MASK}']")):
        return "Give a sample's tokens one dimension: call the tokenizer without return_tensors."
    dim = next((dim for dim, (a, b) in enumerate(zip(shape, other, strict=False)) if a != b), 0)
    schema = f"cltoolkit.data.Padded({f'dim={dim}' * bool(dim)})"
    for key in reversed(re.findall(r"\[(.*?)\]", name)):
        schema = f"{{{key}: {schema}}}"
    return (
        "Resize images in the transform. To pad sequences, pass "
        f"collate_fn=cltoolkit.data.Collate({name[0]}={schema}), or a collate_fn of your own."
    )


@dataclass(frozen=True, kw_only=True)
class Padded(Array):
    """A field whose samples differ in length along one dimension. They are padded at their ends.

    Attributes:
        value: What fills the rest of each row. By default it is 0, or `Collate`'s value for tokens.
        length: The length of every row. By default it is that of the batch's longest, and the
            model must then ignore the padding. A longer sample raises an error.
        dim: The dimension of a sample that varies, such as -1 for audio [channels, time].
    """

    value: float | None = None
    length: int | None = None
    dim: int = 0

    def __post_init__(self) -> None:
        if self.length is not None:
            whole_number("length", self.length, 1)

    def collate(self, values: list[Any], name: str) -> torch.Tensor:
        try:
            rows = [torch.as_tensor(value).movedim(self.dim, 0) for value in values]
        except (IndexError, RuntimeError, TypeError, ValueError):
            raise InputError(
                f"{name} is a {type(values[0]).__name__} with no dimension {self.dim} to pad. "
                'Name the field that is a sequence, as in Collate(x={"wave": Padded()}).'
            ) from None
        longest = max(map(len, rows))
        if longest > (self.length or longest):
            raise InputError(
                f"A sample's {name} has the length {longest}, and is to be padded to "
                f"{self.length}. Raise that length, or crop the samples."
            )
        if len(shapes := sorted({tuple(row.shape[1:]) for row in rows})) > 1:
            raise InputError(
                f"The samples' {name} also differs in other dimensions than {self.dim}, where it "
                f"has the sizes {shapes[0]} and {shapes[-1]}. Set Padded's dim to the one that "
                "varies."
            )
        types = {row.dtype for row in rows if len(row)}  # an empty list has no type of its own
        dtype = reduce(torch.promote_types, types or {rows[0].dtype})
        shape = (len(rows), self.length or longest, *shapes[0])
        batch = rows[0].new_full(shape, self.value or 0, dtype=dtype)
        for target, row in zip(batch, rows, strict=True):
            target[: len(row)] = row
        return batch.movedim(1, self.dim + (self.dim >= 0)).contiguous()


class PerRow(list[Any]):
    """A list with one entry for each row, where a plain list would be a struct of columns."""


class Objects:
    """Strings and other Python objects. A batch is a list with one for each row."""

    def collate(self, values: list[Any], name: str) -> Any:
        return PerRow(values)

    def take(self, batch: Any, where: Where) -> Any:
        rows = range(len(batch))[where] if isinstance(where, slice) else where.tolist()
        return PerRow(batch[row] for row in rows)

    def concat(self, batches: list[Any]) -> Any:
        return PerRow(value for batch in batches for value in batch)

    def to(self, batch: Any, move: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        return PerRow(to(value, move) for value in batch)

    def placeholder(self, batch: Any, name: Any) -> Any:
        return PerRow([""])


class Constant:
    """A value that is the same for the whole batch, such as None."""

    def collate(self, values: list[Any], name: str) -> Any:
        return None if all(value is None for value in values) else PerRow(values)

    def take(self, batch: Any, where: Where) -> Any:
        return batch

    def concat(self, batches: list[Any]) -> Any:
        return batches[0]

    def to(self, batch: Any, move: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        """An object such as a batch of graphs has its own way to each of its tensors."""
        is_movable = hasattr(batch, "to") and not isinstance(batch, torch.nn.Module)
        return batch.to(move(torch.empty(0)).device) if is_movable else batch

    def placeholder(self, batch: Any, name: Any) -> Any:
        return batch


@dataclass
class Struct:
    """A dict, tuple, list, named tuple or dataclass of fields. A batch is of the same type."""

    parts: dict[Any, Any]  # by key, attribute or position
    rebuild: Callable[[dict[Any, Any]], Any]

    def map(self, function: Callable[[Any, Any], Any]) -> Any:
        """Return the same kind of struct, with `function(key, part)` for each part."""
        return self.rebuild({key: function(key, part) for key, part in self.parts.items()})

    def take(self, batch: Any, where: Where) -> Any:
        return self.map(lambda _, part: take(part, where))

    def concat(self, batches: list[Any]) -> Any:
        each = [parts_of(batch) for batch in batches]
        return self.map(lambda key, _: concat([parts[key] for parts in each]))

    def to(self, batch: Any, move: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        if isinstance(batch, torch.nn.utils.rnn.PackedSequence):  # its sizes stay on the host
            return CONSTANT.to(batch, move)
        return self.map(lambda _, part: to(part, move))

    def placeholder(self, batch: Any, name: Any) -> Any:
        return self.map(lambda key, part: placeholder(part, key))


ARRAY = Array()
OBJECTS = Objects()
CONSTANT = Constant()


def struct_of(value: Any) -> Struct | None:
    """Return the parts of `value`, if it has any. Each kind keeps its type when it is rebuilt."""
    kind: Any = type(value)
    if kind is dict:
        return Struct(value, dict)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Struct(value._asdict(), lambda parts: kind._make(parts.values()))  # type: ignore
    if isinstance(value, list | tuple):
        rebuild = list if isinstance(value, list) else tuple
        return Struct(dict(enumerate(value)), lambda parts: rebuild(parts.values()))
    if isinstance(value, MutableMapping):  # such as a tokenizer's batch, or a Hugging Face output
        return Struct(dict(value), lambda parts: _copy_with(value, parts, kind.__setitem__))
    if isinstance(value, Mapping):
        return Struct(dict(value), dict)
    if dataclasses.is_dataclass(kind):
        declared = [field.name for field in dataclasses.fields(kind) if hasattr(value, field.name)]
        names = [*declared, *getattr(value, "__dict__", ())]  # `__post_init__` may have set more
    elif kind is SimpleNamespace or _is_model_output(value):
        names = list(vars(value))
    elif kind in pytree.SUPPORTED_NODES:
        children, spec = pytree.tree_flatten(value, lambda child: child is not value)
        return Struct(dict(enumerate(children)), lambda parts: spec.unflatten(parts.values()))
    else:
        return None
    attributes = {name: getattr(value, name) for name in names}
    return Struct(attributes, lambda parts: _copy_with(value, parts, object.__setattr__))


def _is_model_output(value: Any) -> bool:
    has_logits = "logits" in getattr(value, "__dict__", ())
    return has_logits and not isinstance(value, torch.distributions.Distribution)


def _copy_with(value: Any, parts: dict[Any, Any], put: Callable[[Any, Any, Any], None]) -> Any:
    result = copy.copy(value)
    for key, part in parts.items():
        put(result, key, part)
    return result


def parts_of(value: Any) -> dict[Any, Any]:
    struct = struct_of(value)
    return {} if struct is None else struct.parts


def field_of(batch: Any) -> Array | Objects | Constant | Struct:
    """Return the type of a field that has been collated."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return ARRAY
    if isinstance(batch, PerRow) or _lists_strings(batch):
        return OBJECTS
    return struct_of(batch) or CONSTANT


def _lists_strings(batch: Any) -> bool:
    is_list = type(batch) in (list, tuple) and len(batch) > 0
    return is_list and all(isinstance(value, str | bytes) for value in batch)


def collate(values: list[Any], schema: Any, name: str) -> Any:
    """Make a batch of one field. `schema` is its type, a dict of its parts' schemas, or None."""
    if isinstance(schema, Array):
        return schema.collate(values, name)
    first = values[0]
    if isinstance(first, torch.Tensor | np.ndarray | np.number | np.bool_ | int | float):
        is_text = isinstance(first, np.ndarray) and first.dtype.kind in "OSU"
        field: Any = OBJECTS if is_text else ARRAY
    elif (struct := struct_of(first)) is not None:
        return _collate_struct(struct, values, schema or {}, name)
    else:
        field = CONSTANT if first is None else OBJECTS
    if schema:
        raise InputError(f"{name} has no fields, so none called {next(iter(schema))!r} to pad.")
    return field.collate(values, name)


def _collate_struct(struct: Struct, values: list[Any], schema: Mapping[Any, Any], name: str) -> Any:
    each = [parts_of(value) for value in values]
    for parts in each:
        if parts.keys() != struct.parts.keys() and type(values[0]) in (list, tuple):
            ARRAY.collate([np.empty(len(parts)), np.empty(len(struct.parts))], name)  # raises
        if parts.keys() != struct.parts.keys():
            raise InputError(
                f"One sample's {name} has the fields {list(struct.parts)}, and another's "
                f"{list(parts)}. Give all the same fields, or pass a collate_fn."
            )
    for key in schema.keys() - struct.parts.keys():
        raise InputError(f"{name} has no field {key!r} to pad. It has {list(struct.parts)}.")
    batch = struct.map(
        lambda key, _: collate([parts[key] for parts in each], schema.get(key), f"{name}[{key!r}]")
    )
    return list(batch) if type(batch) is tuple else batch  # as torch's default_collate has it


def take(batch: Any, where: Where) -> Any:
    """Return the rows `where` of a batch."""
    if type(batch) is torch.Tensor and batch.ndim:
        return batch[where]
    return None if batch is None else field_of(batch).take(batch, where)


def concat(batches: list[Any]) -> Any:
    """Return the rows of all `batches`, in order."""
    return batches[0] if len(batches) == 1 else field_of(batches[0]).concat(batches)


def to(batch: Any, move: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Return a batch whose tensors have been through `move`."""
    return field_of(batch).to(batch, move)


def placeholder(batch: Any, name: Any = None) -> Any:
    """Return one row that is shaped like those of `batch`, which may have none."""
    return field_of(batch).placeholder(batch, name)


def leaves(value: Any) -> Iterator[Any]:
    """Yield all in a nest that is not a struct."""
    struct = None if isinstance(value, torch.Tensor | np.ndarray) else struct_of(value)
    if struct is None:
        yield value
    else:
        for part in struct.parts.values():
            yield from leaves(part)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    return (leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor))


def first_tensor(value: Any) -> torch.Tensor | None:
    return value if isinstance(value, torch.Tensor) else next(tensors_in(value), None)


def row_counts(batch: Any, name: str) -> Iterator[tuple[str, int]]:
    """Yield the name of each field that has rows, and their number."""
    field = field_of(batch)
    if isinstance(field, Struct):
        for key, part in field.parts.items():
            yield from row_counts(part, f"{name}[{key!r}]")
    elif field is OBJECTS or (field is ARRAY and batch.ndim):
        yield name, len(batch)


def row_count(batch: Any) -> int:
    if isinstance(batch, torch.Tensor):
        return batch.shape[0]
    found: Sequence[Any] | None = next(row_counts(batch, ""), None)
    return len(batch) if found is None else found[1]


def uploaded(values: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy host values to `device`, with no wait for the work that is queued there."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
