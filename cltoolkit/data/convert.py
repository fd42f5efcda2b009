"""From what users have (arrays, torch datasets) to `Dataset`."""

import os
import sys
from collections.abc import Iterable, Mapping, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from cltoolkit.base.errors import InputError
from cltoolkit.data.class_names import matched
from cltoolkit.data.dataset import Dataset, as_labels, join
from cltoolkit.data.formats.image_files import ImageFiles
from cltoolkit.data.formats.torch_datasets import TorchDataset
from cltoolkit.data.source import UNREAD, ImageArray, Source

# Subsets of one dataset share a source. The source keeps its dataset alive, so the id holds.
_sources: WeakValueDictionary[int, TorchDataset] = WeakValueDictionary()
# Those that stand for a stock torchvision dataset, whose transforms expect PIL images.
pil_sources: WeakSet[Source] = WeakSet()


def from_arrays(x: Any, y: Any, classes: Iterable[str] | None = None) -> Dataset:
    """A dataset of images that are in memory. The array is read in place, so do not change it.

    Args:
        x: A uint8 array or tensor of shape (N, H, W), or (N, H, W, C) with 1 or 3 channels.
        y: A label for each image: a whole number from 0.
        classes: The name of each label.
    """
    try:
        pixels = np.asarray(x)
    except ValueError:
        raise InputError(
            "The images differ in shape. Resize them, or pass a list of (x, y) where the images go."
        ) from None
    if pixels.dtype != np.uint8:
        raise InputError(
            f"from_arrays takes uint8 pixels, not {pixels.dtype}. Convert them to 0..255, or pass "
            "a torch TensorDataset where the images go."
        )
    if pixels.ndim == 3:
        pixels = pixels[..., None]
    if pixels.ndim != 4 or pixels.shape[3] not in (1, 3) or 0 in pixels.shape[1:]:
        raise InputError(
            f"The images have shape {np.shape(x)}. They must be (N, H, W), or (N, H, W, C) with 1 "
            "or 3 channels last."
        )
    images = Dataset.of(ImageArray(pixels), as_labels(y, len(pixels)), names=classes)
    if images.names is not None and images.targets.max(initial=-1) >= len(images.names):
        raise InputError(
            f"There is a label {images.targets.max()}, but classes has {len(images.names)} names. "
            "Labels count from 0: give each a name."
        )
    return images


def concat(datasets: Iterable[Any]) -> Dataset:
    """Join datasets into one, in order. No pixel is copied.

    Classes that have names are matched by name. Other labels keep their numbers.

    Args:
        datasets: `Dataset`, or map-style torch datasets.
    """
    parts = [as_dataset(dataset) for dataset in datasets]
    if not parts:
        raise InputError("concat needs at least one dataset.")
    return join(matched(parts))


def as_dataset(dataset: Any) -> Dataset:
    """View any map-style dataset of (x, y), (x, y, task) or dicts as `Dataset`."""
    if isinstance(dataset, Dataset):
        return dataset
    if type(dataset) is Subset:
        return as_dataset(dataset.dataset).subset(dataset.indices)
    if type(dataset) is ConcatDataset:
        return concat(dataset.datasets)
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
    plain = _plain_torchvision(dataset)
    if plain is not None:
        pil_sources.update(plain.sources)
        return plain
    source = _source_of(dataset)
    return Dataset.of(source, *_listed_labels(source), names=_class_names(dataset))


def _source_of(dataset: Any) -> TorchDataset:
    """The source that `dataset` has already, unless it has been changed into other data."""
    source = _sources.get(id(dataset))
    if source is not None and source.first_probe is not None and not source.is_outdated:
        listed = source.listed_labels
        has_same_list = listed is None or _lists_targets(source, listed)
        if has_same_list and not source.has_changed(source.first_probe):
            return source
    source = _sources[id(dataset)] = TorchDataset(dataset)
    source.first_probe = source.probe()
    return source


def _lists_targets(source: TorchDataset, expected: np.ndarray) -> bool:
    targets, _ = _lists(source)
    return targets is not None and np.array_equal(targets, expected)


def _plain_torchvision(dataset: Any) -> Dataset | None:
    """The pixels or files behind a stock torchvision dataset that has no transform of its own."""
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
        return Dataset.of(ImageFiles(root, names), labels, names=dataset.classes)
    return None


def _listed_labels(source: TorchDataset) -> tuple[Any, Any]:
    """Labels and tasks that the dataset lists, where its samples bear the list out."""
    targets, tasks = _lists(source)
    probe = source.first_probe
    if targets is None or probe is None or len(source) == 0:
        return UNREAD, UNREAD
    if any(label != targets[row] for row, label in probe.numbers.items()):
        return UNREAD, UNREAD
    if type(source.dataset) is not TensorDataset:  # whose list is its samples
        source.listed_labels = targets
    if tasks is not None:
        return targets, tasks
    return targets, UNREAD if probe.has_tasks else 0


def _lists(source: TorchDataset) -> tuple[np.ndarray | None, np.ndarray | None]:
    dataset = source.dataset
    listed = [getattr(dataset, "targets", None), getattr(dataset, "targets_task_labels", None)]
    if type(dataset) is TensorDataset:
        listed = [*dataset.tensors[1:], None, None][:2]
    if getattr(dataset, "target_transform", None) is not None:
        return None, None
    try:
        targets, tasks = (
            None if values is None else as_labels(_listing(values), len(source))
            for values in listed
        )
    except (ValueError, TypeError):
        return None, None
    return targets, tasks


def _listing(values: Any) -> Any:
    return values if isinstance(values, np.ndarray | torch.Tensor) else list(values)


def _class_names(dataset: Any) -> list[str] | None:
    names = getattr(dataset, "classes", None)
    if isinstance(names, list) and getattr(dataset, "target_transform", None) is None:
        return names if all(isinstance(name, str) for name in names) else None
    return None


def match_classes(images: Dataset, names: Iterable[str], where: str) -> Dataset:
    """Number the classes of `images` as `names` does, so that two splits agree."""
    names = tuple(names)
    if images.names is None or images.names == names:
        return images
    numbers = {name: number for number, name in enumerate(names)}
    renumbered = np.array([numbers.get(name, UNREAD) for name in images.names])[images.targets]
    if (renumbered == UNREAD).any():
        unknown = images.names[images.targets[renumbered.argmin()]]
        raise InputError(
            f"The class {unknown!r} is in {where} but not in the training data. Classes are "
            "matched by name: rename it, or remove it."
        )
    return replace(images, known_targets=renumbered, names=names)


def is_list_of_datasets(value: Any) -> bool:
    """Whether `value` lists datasets, and is not one dataset that is a list of samples."""
    return isinstance(value, list | tuple) and not (value and isinstance(value[0], tuple | Mapping))
