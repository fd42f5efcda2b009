"""From what users have, such as torch datasets and sources of their own, to a `Dataset`."""

import os
import sys
from collections.abc import Hashable, Iterable, Mapping, Sized
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from cltoolkit.base.errors import InputError
from cltoolkit.data.class_names import matched
from cltoolkit.data.dataset import Dataset, join
from cltoolkit.data.file_names import FileNames
from cltoolkit.data.formats.arrays import from_arrays
from cltoolkit.data.formats.image_files import ImageFiles
from cltoolkit.data.images import forms
from cltoolkit.data.labels import as_labels, labels_of
from cltoolkit.data.source import UNREAD, Gatherable, Packable, Source
from cltoolkit.data.user_code.torch_dataset import TorchDataset, UserSource

# Subsets of one dataset share a source. The source keeps its dataset alive, so the id holds.
_sources: WeakValueDictionary[int, TorchDataset] = WeakValueDictionary()


def concat(datasets: Iterable[Any]) -> Dataset:
    """Join datasets into one, in order. No sample is copied.

    Classes that have names are matched by name. Other labels keep their numbers.

    Args:
        datasets: Our datasets, sources, or map-style torch datasets.
    """
    parts = [as_dataset(dataset) for dataset in datasets]
    if not parts:
        raise InputError("concat needs at least one dataset.")
    return join(matched(parts))


def as_dataset(dataset: Any) -> Dataset:
    """Return a `Source`, or a map-style torch dataset, as a `Dataset`. No sample is copied.

    Every function that takes a dataset calls this. Call it yourself for `subset`, `targets` and
    the other members of `Dataset`.

    Args:
        dataset: A `Source`, or a dataset of (x, y), (x, y, task) or dicts.
    """
    if isinstance(dataset, Dataset):
        return dataset
    if isinstance(dataset, Packable | Gatherable):
        return _of_fast_source(dataset)
    if type(dataset) is Subset:
        return as_dataset(dataset.dataset).subset(dataset.indices)
    if type(dataset) is ConcatDataset:
        return concat(dataset.datasets)
    _require_map_style(dataset)
    plain = _plain_torchvision(dataset)
    if plain is not None:
        plain.sources[0]._form = forms.pil  # which its transforms expect
        return plain
    source = _source_of(dataset)
    labels, names = _listed_labels(dataset)
    return Dataset.of(source, *_borne_out(source, labels), names=names)


def _require_map_style(dataset: Any) -> None:
    if isinstance(dataset, IterableDataset):
        raise InputError(
            "An IterableDataset has no rows to sample. Cut it into experiences with "
            "cltoolkit.benchmarks.cut(dataset, size)."
        )
    arrays = np.ndarray | torch.Tensor | str | dict
    if isinstance(dataset, arrays) or not (
        isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    ):
        if hasattr(dataset, "dataset"):  # a DataLoader, or an experience of Avalanche's
            raise InputError(f"A {type(dataset).__name__} is not a dataset. Pass its `.dataset`.")
        raise InputError(
            f"A {type(dataset).__name__} is not a dataset. Use cltoolkit.data.from_arrays, "
            "cltoolkit.data.image_folder, or a map-style torch dataset of (x, y)."
        )


def _of_fast_source(source: Packable | Gatherable) -> Dataset:
    name = type(source).__name__
    if not isinstance(source, Hashable) or type(source).__eq__ is not object.__eq__:
        raise InputError(
            f"{name} compares by value, and sources are told apart by identity. Remove its __eq__. "
            "For a dataclass, write @dataclass(eq=False)."
        )
    if not len(source):
        raise InputError(f"{name} has no rows. Check its __len__, and the path of its data.")
    targets = []
    if isinstance(source, Gatherable):
        targets = source._first_row[1:]
        source._check_order(source._spot_rows)
    if targets and targets[0].ndim == 1 and targets[0].dtype.kind in "iub":
        raise InputError(
            f"{name}.gather returns a whole number as each row's target. Classes are split and "
            "renumbered by self.labels: put them there, and let gather return x alone."
        )
    if source.labels is not None:
        labels = labels_of(source)
        dataset = Dataset.of(source, labels.values, names=labels.classes)
        return Dataset(dataset.sources, dataset.index, dataset.names, bool(targets))
    if not targets:
        raise InputError(
            f"{name} has no labels. Set self.labels to a whole number or a class name for each row."
        )
    return Dataset.without_labels(source)


def _source_of(dataset: Any) -> TorchDataset:
    """Return the source that `dataset` has already, unless it has been changed into other data."""
    source = _sources.get(id(dataset))
    if source is not None and not source.is_outdated:
        listed = source.listed_labels
        has_same_list = listed is None or np.array_equal(_listed_labels(dataset)[0], listed)  # type: ignore[arg-type]
        if has_same_list and not source.has_changed(source.first_probe):
            vars(source).pop("_content_key", None)  # samples that the probe misses may differ
            return source
    source = UserSource(dataset) if isinstance(dataset, Source) else TorchDataset(dataset)
    _sources[id(dataset)] = source
    return source


def _plain_torchvision(dataset: Any) -> Dataset | None:
    """Return the pixels or files behind a stock torchvision dataset that has no transform."""
    stock = sys.modules.get("torchvision.datasets")
    if stock is None or not isinstance(dataset, stock.VisionDataset):
        return None
    if dataset.transform is not None or dataset.target_transform is not None:
        return None
    in_memory = stock.MNIST, stock.FashionMNIST, stock.KMNIST, stock.CIFAR10, stock.CIFAR100
    if type(dataset) in in_memory:
        return from_arrays(dataset.data, dataset.targets, dataset.classes)
    if type(dataset) is stock.ImageFolder and dataset.loader is stock.folder.default_loader:
        root = Path(dataset.root).absolute()
        names = [os.path.relpath(path, root) for path, _ in dataset.samples]
        labels = [label for _, label in dataset.samples]
        return Dataset.of(ImageFiles(FileNames.of(root, names)), labels, names=dataset.classes)
    return None


def _listed_labels(dataset: Any) -> tuple[np.ndarray | None, Iterable[str] | None]:
    """Return the labels and class names that a dataset lists, as far as it does."""
    if isinstance(dataset, Source):
        return (None, dataset.classes) if dataset.labels is None else labels_of(dataset)
    if getattr(dataset, "target_transform", None) is not None:
        return None, None
    names = getattr(dataset, "classes", None)
    has_names = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return _listed(dataset, "targets", 1), names if has_names else None


def _listed(dataset: Any, attribute: str, tensor: int) -> np.ndarray | None:
    values = getattr(dataset, attribute, None)
    if type(dataset) is TensorDataset:
        values = dataset.tensors[tensor] if tensor < len(dataset.tensors) else None
    try:
        values = values if isinstance(values, np.ndarray | torch.Tensor) else list(values)  # type: ignore[arg-type]
        return as_labels(values, len(dataset))
    except (ValueError, TypeError):
        return None


def _borne_out(source: TorchDataset, labels: np.ndarray | None) -> tuple[Any, Any]:
    """Return the listed labels and tasks, where the samples of the probe agree with them."""
    probe = source.first_probe
    if labels is None or len(source) == 0:
        return UNREAD, UNREAD
    agrees = all(label == labels[row] for row, label in probe.labels.items())
    if isinstance(source, UserSource):  # its labels hold, whatever else its samples' y is
        source.listed_labels = None if source.has_targets else labels
    elif not agrees:
        return UNREAD, UNREAD
    elif type(source.dataset) is not TensorDataset:  # whose list is its samples
        source.listed_labels = labels
    tasks = _listed(source.dataset, "targets_task_labels", 2)
    if tasks is not None:
        return labels, tasks
    return labels, UNREAD if probe.has_tasks else 0


def is_list_of_datasets(value: Any) -> bool:
    """Whether `value` lists datasets, and is not one dataset that is a list of samples."""
    return isinstance(value, list | tuple) and not (value and isinstance(value[0], tuple | Mapping))
