"""Finds what a user's dataset or transform can reach. It only reads.

That is its attributes at any depth, and the closures and globals that its code names.
"""

import io
import pickle
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from cltoolkit.data.digests import bytes_of

Parts = Iterable[tuple[Any, Any]]  # each with its name or place

# Longer containers hold samples, not parts, and a look at each would take as long as the data is.
MAX_ENTRIES = 256
MAX_OBJECTS = 10_000
# To compare more data than this time allows takes longer than to start new workers.
COMPARE_SECONDS = 0.1

_SCALARS = (type(None), int, float, str, bytes, PurePath)
_LEAVES = (*_SCALARS, np.ndarray, torch.Tensor, ModuleType)
_CONTAINERS = (dict, list, tuple, deque, set)
_METHODS = (FunctionType, staticmethod, classmethod, property)
_ENTRY_POINTS = ("__getitem__", "__getattr__", "__call__", "forward", "transform", "make_params")
# Their code draws from the global generators alone, and names no state of the user's.
_KNOWN_PACKAGES = {*sys.stdlib_module_names, "cltoolkit", "torch", "torchvision", "numpy", "PIL"}
_HASH_BYTES = 2**24


def walk(root: Any) -> Iterator[tuple[str, Any]]:
    """Yield `root` and all that it reaches, nearest first, with the path that led to each.

    A class's method is followed once some code that has been reached names it.
    """
    visited = {id(root): root}
    waiting = deque([("", root)])
    named = set(_ENTRY_POINTS)
    unnamed_methods = defaultdict(list)

    def add(path: str, value: Any) -> None:
        if isinstance(value, _LEAVES):
            waiting.append((path, value))
        elif id(value) not in visited:
            visited[id(value)] = value
            waiting.append((path, value))

    while waiting:
        path, value = waiting.popleft()
        yield path, value
        if isinstance(value, _LEAVES) or len(visited) >= MAX_OBJECTS:
            continue
        for name, part in _parts(value):
            if isinstance(value, type) and isinstance(part, _METHODS) and name not in named:
                unnamed_methods[name].append((f"{path}/{name}", part))
            else:
                add(f"{path}/{name}", part)
        for name in _names_in(value.__code__) if _has_own_code(value) else ():
            named.add(name)
            for method in unnamed_methods.pop(name, ()):
                add(*method)


def _parts(value: Any) -> Parts:
    if isinstance(value, MethodType | BuiltinMethodType):
        yield "self", value.__self__
        yield "function", getattr(value, "__func__", None)
    elif isinstance(value, staticmethod | classmethod | property):
        yield "function", value.fget if isinstance(value, property) else value.__func__
    elif isinstance(value, partial):
        yield from enumerate((value.func, value.args, value.keywords))
    elif isinstance(value, FunctionType):
        yield from _named_by(value) if _has_own_code(value) else ()
    elif isinstance(value, type):
        for base in value.__mro__:
            if _package_of(base) not in _KNOWN_PACKAGES:
                own = vars(base).items()
                yield from (pair for pair in own if pair[0] not in ("__slotnames__", "_abc_impl"))
    else:
        yield from _members(value)
        yield "class", type(value)


def _members(value: Any) -> Parts:
    if isinstance(value, dict) and len(value) <= MAX_ENTRIES:
        for place, (key, part) in enumerate(list(dict.items(value))):
            yield key if isinstance(key, str) else place, part
    elif isinstance(value, list | tuple | deque) and len(value) <= MAX_ENTRIES:
        yield from enumerate(value)
    is_holder = isinstance(value, SimpleNamespace | threading.local)
    is_standard = _package_of(type(value)) in sys.stdlib_module_names
    has_dict = type(value).__dictoffset__ and not is_standard  # a file's or a logger's is its own
    if is_holder or has_dict or type(value).__name__ == "Namespace":
        yield "", value.__dict__
    for name in getattr(type(value), "__slots__", ()) if not is_standard else ():
        with suppress(AttributeError):
            yield name, object.__getattribute__(value, name)


def _named_by(function: FunctionType) -> Parts:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            yield name, cell.cell_contents
    yield "defaults", function.__defaults__
    names = _names_in(function.__code__)
    for name in names:
        value = function.__globals__.get(name)
        yield name, value
        if (
            isinstance(value, ModuleType)
            and value.__name__.partition(".")[0] not in _KNOWN_PACKAGES
        ):
            yield from ((f"{name}.{n}", vars(value)[n]) for n in names if n in vars(value))


def _names_in(code: CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for constant in inner for name in _names_in(constant))]


def _has_own_code(value: Any) -> bool:
    return isinstance(value, FunctionType) and _package_of(value) not in _KNOWN_PACKAGES


def _package_of(code: type | FunctionType) -> str:
    return str(code.__module__).partition(".")[0]


class State(NamedTuple):
    """What an object reached at one time. Equal keys mean that nothing has been changed."""

    key: int
    objects: list[Any]  # held, so that no id in the key is used again


class _TooLargeError(Exception):
    pass


class _Hash(io.RawIOBase):
    """A file that only hashes, until its time is up."""

    def __init__(self) -> None:
        self.digest = xxhash.xxh3_64()
        self._seconds_left = COMPARE_SECONDS

    def write(self, data: Any) -> int:
        self.digest.update(data)
        if time.thread_time() > self._deadline:
            raise _TooLargeError
        return len(data)

    def add_contents(self, value: Any) -> None:
        self._deadline = time.thread_time() + self._seconds_left
        if isinstance(value, torch.Tensor) and (value.device.type != "cpu" or value.is_shared()):
            self.write(b"")  # workers cannot use the first, and they see a write to the second
        elif isinstance(value, torch.Tensor):
            self.add_contents(bytes_of(value))
        elif isinstance(value, np.memmap) and value.mode != "c":
            self.write(b"")  # workers see a write to its file
        elif isinstance(value, np.ndarray) and value.dtype != object:
            rows = np.atleast_1d(value)
            step = max(_HASH_BYTES // max(rows[:1].nbytes, 1), 1)
            for start in range(0, len(rows), step):
                self.write(np.ascontiguousarray(rows[start : start + step]).reshape(-1).view("u1"))
        else:
            pickle.dump(value, self)
        self._seconds_left = self._deadline - time.thread_time()


def state_of(roots: list[Any], with_contents: bool) -> State | None:
    """Record which objects `roots` reach and, `with_contents`, what their arrays and lists hold.

    Returns None if the contents cannot be compared, or only slowly.
    """
    found = _Hash()
    objects = []
    for _, value in islice(walk(roots), 1, None):
        if isinstance(value, _SCALARS) and not isinstance(value, bytes):
            found.digest.update(repr(value).encode(errors="replace"))
            continue
        objects.append(value)
        is_container = isinstance(value, _CONTAINERS)
        is_entered = is_container and len(value) <= MAX_ENTRIES and not isinstance(value, set)
        keys = [hash(key) for key in value] if is_entered and isinstance(value, dict) else ()
        found.digest.update(f"{id(value)}{len(value) if is_container else ''}{keys}".encode())
        is_bulk = isinstance(value, np.ndarray | torch.Tensor | bytearray)
        if with_contents and (is_bulk or (is_container and not is_entered)):
            try:
                found.add_contents(value)
            except Exception:
                return None
    is_cut_short = sum(not isinstance(value, _LEAVES) for value in objects) >= MAX_OBJECTS
    return None if with_contents and is_cut_short else State(found.digest.intdigest(), objects)
