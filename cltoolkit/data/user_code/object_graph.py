"""What a user's dataset or transform holds, and what has changed in that."""

import io
import operator
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

Parts = Iterable[tuple[Any, Any]]  # each with its name or place

_BULK = np.ndarray | torch.Tensor | bytes
_LEAVES = (type(None), int, float, str, bytes, PurePath, np.ndarray, torch.Tensor, ModuleType)
_CONTAINERS = (dict, list, deque, set)
# Longer containers hold samples, not parts, and a look at each would take as long as the data is.
_MOST_ENTERED = 256
_MOST_COPIED = 4096
_MOST_VISITED = 10_000
_ABSENT = object()


def walk(root: Any, parts_of: Callable[[Any], Parts]) -> Iterator[tuple[str, Any]]:
    """`root` and all that it holds, nearest first, each once and with the path that led to it."""
    visited = {id(root): root}
    waiting = deque([("", root)])
    while waiting:
        path, value = waiting.popleft()
        yield path, value
        for name, part in parts_of(value) if len(visited) < _MOST_VISITED else ():
            if not isinstance(part, _LEAVES) and id(part) not in visited:
                visited[id(part)] = part
                waiting.append((f"{path}/{name}", part))


def members(value: Any) -> Parts:
    """A short container's items, and an object's dict of attributes."""
    if isinstance(value, dict) and len(value) <= _MOST_ENTERED:
        for place, (key, part) in enumerate(list(dict.items(value))):
            yield key if isinstance(key, str) else place, part
    elif type(value) in (list, tuple, deque):
        yield from enumerate(value if len(value) <= _MOST_ENTERED else ())
    if isinstance(_attributes(value), dict):
        yield "", _attributes(value)


def _attributes(value: Any) -> Any:
    has_dict = type(value).__dictoffset__ or isinstance(value, threading.local)
    return value.__dict__ if has_dict else None


def _own_members(value: Any) -> Parts:
    """As `members`, but not the insides of files, queues and the like, which are theirs to keep."""
    is_holder = isinstance(value, (*_CONTAINERS, tuple, SimpleNamespace, threading.local))
    is_closed = is_standard(type(value).__module__) and not is_holder
    return () if is_closed or isinstance(value, io.IOBase) else members(value)


def is_standard(module: str) -> bool:
    return str(module).partition(".")[0] in sys.stdlib_module_names


class Change(NamedTuple):
    container: Any
    before: Any
    after: Any

    def additions(self) -> list[Any]:
        earlier = set(map(id, _values(self.before)))
        return [value for value in _values(self.after) if id(value) not in earlier]

    def undo(self) -> None:
        """Put back what was there, except where something else has been put since."""
        container = self.container
        if isinstance(container, dict):
            for key in {*self.before, *self.after}:
                if container.get(key, _ABSENT) is not self.after.get(key, _ABSENT):
                    continue
                if key in self.before:
                    container[key] = self.before[key]
                else:
                    del container[key]
        elif _is_same(container, self.after):
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(self.before)


class Snapshot:
    """Which objects `root` holds now. A write into an array is not seen."""

    def __init__(self, root: Any) -> None:
        self._copies = [
            (value, _copy(value))
            for _, value in walk(root, _own_members)
            if (isinstance(value, dict) or type(value) in _CONTAINERS)
            and len(value) <= _MOST_COPIED
        ]

    def changes(self) -> list[Change]:
        return [
            Change(container, before, _copy(container))
            for container, before in self._copies
            if not _is_same(container, before)
        ]

    def openings(self) -> list[Change]:
        """The changes if a handle is among them, as the flags that go with it are then too."""
        changes = self.changes()
        return [] if all(is_plain_data(change.additions()) for change in changes) else changes


def _copy(container: Any) -> Any:
    return dict(dict.items(container)) if isinstance(container, dict) else list(container)


def _values(container: Any) -> Iterable[Any]:
    return dict.values(container) if isinstance(container, dict) else container


def _is_same(container: Any, copy: Any) -> bool:
    if len(container) != len(copy):
        return False
    return all(map(operator.is_, _values(container), _values(copy)))


class _Trial(pickle.Pickler):
    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, np.memmap):
            raise pickle.PicklingError("It lies in a file.")
        return 0 if isinstance(value, _BULK | Image.Image) else None


def is_plain_data(value: Any) -> bool:
    """Whether `value` could go to another process. Open files and connections cannot."""
    try:
        _Trial(io.BytesIO()).dump(value)
    except Exception:
        return False
    return True
