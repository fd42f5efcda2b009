"""Datasets whose rows are dicts, as Hugging Face's are, and datasets of tensors."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import IterableDataset, TensorDataset

from cltoolkit.base.errors import InputError
from cltoolkit.data.convert import as_dataset
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats import hugging_face
from cltoolkit.data.images.forms import as_tensor
from cltoolkit.data.labels import Labels
from cltoolkit.data.user_code import isolation


def from_tensors(x: Any, y: Any) -> Dataset:
    """A dataset whose row `i` is `(x[i], y[i])`. For uint8 images, `from_arrays` is faster.

    Args:
        x: The inputs: a tensor, an array or a list.
        y: A label or another target for each input.
    """
    tensors = {}
    for name, values in ("x", x), ("y", y):
        try:
            tensors[name] = torch.as_tensor(values)
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"{name} cannot be made a tensor ({error}). Give numbers, with rows of one shape."
            ) from None
    shapes = [tuple(tensor.shape) for tensor in tensors.values()]
    if () in shapes or shapes[0][0] != shapes[1][0]:
        raise InputError(f"x has shape {shapes[0]} and y {shapes[1]}. Give one y for each x.")
    return as_dataset(TensorDataset(*(tensor.detach().cpu() for tensor in tensors.values())))


def from_rows(
    dataset: Any, x: str | Sequence[str] = "image", y: str = "label", *, grey: bool | None = None
) -> Dataset:
    """A dataset from one whose rows are dicts, as Hugging Face's are.

    A Hugging Face column of images stays encoded, and is served by the fast backends.

    Args:
        dataset: A map-style dataset of dicts.
        x: The key of the input. With a list of keys, each input is a dict of them.
        y: The key of the label.
        grey: For a Hugging Face column of images: whether they come out with one channel. By
            default they do if all of a small sample of them are grey.
    """
    _check_rows(dataset)
    keys = [x] if isinstance(x, str) else list(x)
    if not keys:
        raise InputError('x is empty. Name the keys of the inputs, as in x=["input_ids"].')
    labels = None
    if hugging_face.is_plain(dataset):
        _check_keys(dataset.features, keys, y, "The dataset")
        labels = hugging_face.labels_of(dataset, y)
        if labels is not None and isinstance(x, str) and hugging_face.has_image_files(dataset, x):
            source = hugging_face.ImageColumn(dataset, x, labels, grey)
            return Dataset.of(source, labels.values, names=labels.classes)
        dataset = dataset.select_columns(list({*keys, y}))  # or each row would decode the others
    if grey is not None:
        raise InputError("grey is for a Hugging Face column of images. Use a transform.")
    rows = Rows(dataset, x if isinstance(x, str) else keys, y, labels)
    if len(rows):
        isolation.call(lambda: rows[0] and None)  # a wrong key is refused now
    return as_dataset(rows)


class Rows:
    """Dict rows as (x, y)."""

    def __init__(
        self,
        dataset: Any,
        x: str | list[str],
        y: str,
        labels: Labels | None,
    ) -> None:
        self.rows = dataset
        self.x = x
        self.y = y
        self.targets = labels and labels.values
        self.classes = list(labels.classes) if labels and labels.classes else None
        self.fork_safe = getattr(dataset, "fork_safe", True)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        row = self.rows[index]
        if not isinstance(row, Mapping):
            raise InputError(
                f"Row {index} is a {type(row).__name__}, not a dict. A dataset of (x, y) needs no "
                "from_rows: pass it as it is."
            )
        _check_keys(row, [self.x] if isinstance(self.x, str) else self.x, self.y, f"Row {index}")
        y = _stackable(row[self.y]) if self.targets is None else int(self.targets[index])
        if isinstance(self.x, str):
            return _stackable(row[self.x]), y
        return {key: as_tensor(_stackable(row[key])) for key in self.x}, y


def _stackable(value: Any) -> Any:
    """A list of numbers as a tensor. torch would collate it into a list of columns."""
    if isinstance(value, list):
        with suppress(RuntimeError, TypeError, ValueError):
            return torch.tensor(value)
    return value


def _check_rows(dataset: Any) -> None:
    if isinstance(dataset, Mapping):
        names = ", ".join(map(str, dataset))
        raise InputError(f"This is a dict of {names}, not a dataset of rows. Pass one split of it.")
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise InputError(
            f"A {type(dataset).__name__} has no rows to sample. Pass a dataset with a length: "
            "with Hugging Face, leave out streaming=True."
        )
    if hasattr(dataset, "iloc"):
        raise InputError('A DataFrame is indexed by column. Pass frame.to_dict("records").')


def _check_keys(found: Mapping[str, Any], x: list[str], y: str, where: str) -> None:
    for argument, key in [*(("x", key) for key in x), ("y", y)]:
        if key not in found:
            raise InputError(
                f"{where} has no {key!r}. It has {', '.join(map(str, found))}. Name one with "
                f"{argument}=."
            )
