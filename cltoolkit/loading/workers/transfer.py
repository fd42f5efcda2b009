"""Gets datasets and transforms to workers that were started before they existed."""

import contextlib
import io
import os
import pickle
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from cltoolkit.augment.pipelines import Pipelines
from cltoolkit.data.source import serials
from cltoolkit.data.user_code.object_graph import Snapshot

# What a forked worker inherits, and so need not be sent.
_known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class Parcel(NamedTuple):
    number: int
    path: str | None  # None if the worker inherited it


class UnopenedError(Exception):
    """A worker could not unpickle its parcel."""


class _Packer(cloudpickle.Pickler):
    """For workers that could inherit instead: it refuses what it would read whole."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, io.TextIOWrapper | np.memmap):
            raise pickle.PicklingError(f"it holds a {type(value).__name__}")
        return super().reducer_override(value)


def register(value: Any) -> int:
    """Let workers that are forked from now on inherit `value`."""
    if value not in _numbers:
        _numbers[value] = next(serials)
        _known[_numbers[value]] = value
    return _numbers[value]


class Post:
    """The sender. A parcel is pickled to a file once, which is deleted with its contents."""

    def __init__(self, inherits: bool) -> None:
        self._inherited = dict.fromkeys(_known) if inherits else {}
        self._pickler = _Packer if inherits else cloudpickle.Pickler
        self._as_sent = weakref.WeakKeyDictionary(
            {value: _snapshot(value) for value in _known.values() if inherits}
        )
        self._folder = Path(tempfile.mkdtemp(prefix="cltoolkit-"))
        self._sent: weakref.WeakKeyDictionary[Any, Parcel] = weakref.WeakKeyDictionary()
        self.close = weakref.finalize(self, _remove, self._folder, os.getpid())

    def send(self, value: Any) -> Parcel:
        """Raises whatever pickling raises."""
        number = register(value)
        if number in self._inherited:
            return Parcel(number, None)
        if value not in self._sent:
            path = self._folder / str(number)
            with path.open("wb") as file:
                self._pickler(file).dump(value)
            self._as_sent[value] = _snapshot(value)
            weakref.finalize(value, _remove, path, os.getpid())
            self._sent[value] = Parcel(number, str(path))
        return self._sent[value]

    def is_behind(self, value: Any) -> bool:
        """Whether the user has set an attribute of `value` since the workers got their copies."""
        return value in self._as_sent and bool(self._as_sent[value].changes())

    def alive(self) -> frozenset[int]:
        return frozenset(parcel.number for parcel in self._sent.values())


class Mailbox:
    """The receiver. It keeps what it has opened until the sender has dropped that."""

    def __init__(self) -> None:
        self._opened: dict[int, Any] = {}

    def open(self, parcel: Parcel) -> Any:
        if parcel.path is None:
            return _known[parcel.number]
        if parcel.number not in self._opened:
            try:
                with open(parcel.path, "rb") as file:
                    self._opened[parcel.number] = pickle.load(file)
            except Exception as error:
                raise UnopenedError(repr(error)) from error
        return self._opened[parcel.number]

    def keep_only(self, alive: frozenset[int]) -> None:
        for number in self._opened.keys() - alive:
            del self._opened[number]


def _snapshot(value: Any) -> Snapshot:
    if isinstance(value, Pipelines):
        return Snapshot([pipeline.steps for pipeline in value.each])
    return Snapshot(getattr(value, "dataset", None))


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker inherits finalizers too
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
