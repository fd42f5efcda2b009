"""One label for each class name, across datasets that number their classes each by itself."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from cltoolkit.base.console import say
from cltoolkit.base.errors import InputError
from cltoolkit.data.dataset import Dataset


class ClassNames:
    """Gives each name the next free label when it first comes.

    With `by_task`, data that is all of one task is numbered within that task, which has its own
    head.
    """

    def __init__(self, by_task: bool) -> None:
        self._by_task = by_task
        self._names: dict[int, tuple[str, ...]] = {}

    def match(self, images: Dataset, where: str) -> Dataset:
        if images.names is None or not len(images):
            return images
        is_one_task = self._by_task and np.ptp(images.known_tasks) == 0
        task = max(int(images.known_tasks[0]), 0) if is_one_task else 0
        known = self._names.get(task, ())
        if all(own == other for own, other in zip(images.names, known, strict=False)):
            self._names[task] = max(known, images.names, key=len)
            return images
        if images.targets.max() >= len(images.names):  # its labels do not count its names
            return images
        earlier = set(known)
        known += tuple(name for name in dict.fromkeys(images.names) if name not in earlier)
        self._names[task] = known
        label_of = {name: label for label, name in enumerate(known)}
        labels = np.array([label_of[name] for name in images.names])
        moved = images.names[np.argmax(labels != np.arange(len(labels)))]
        say(f"Classes are matched by name, so {moved!r} in {where} is label {label_of[moved]}.")
        return images.with_labels(labels[images.targets], known)


def matched(parts: Sequence[Dataset]) -> list[Dataset]:
    """Datasets that are to be joined. Tasks have a head each, so their labels stay apart."""
    if not any(part.names for part in parts):
        return list(parts)
    names = ClassNames(by_task=True)
    found = [names.match(part, f"dataset {place}") for place, part in enumerate(parts)]
    if len({int(part.known_tasks.max(initial=0)) for part in found}) > 1:
        return found
    longest = max((part.names or () for part in found), key=len)
    has_first = [part.names and part.names == longest[: len(part.names)] for part in found]
    return [replace(part, names=longest) for part in found] if all(has_first) else found


def match_classes(images: Dataset, names: Iterable[str], where: str) -> Dataset:
    """Number the classes of `images` as `names` does, so that two splits agree."""
    names = tuple(names)
    if images.names is None or images.names == names:
        return images
    numbers = {name: number for number, name in enumerate(names)}
    renumbered = np.array([numbers.get(name, -1) for name in images.names])[images.targets]
    if renumbered.min(initial=0) < 0:
        unknown = images.names[images.targets[renumbered.argmin()]]
        raise InputError(
            f"The class {unknown!r} is in {where} but not in the training data. Classes are "
            "matched by name: rename it, or remove it."
        )
    return images.with_labels(renumbered, names)
