"""Gets sources and transforms to the workers: by the fork, or by a pickle if they came later."""

import contextlib
import io
import itertools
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
from cltoolkit.data.user_code import script_classes
from cltoolkit.data.user_code.object_graph import State, state_of
from cltoolkit.data.user_code.torch_dataset import TorchDataset


class Reference(NamedTuple):
    number: int
    path: str | None = None  # of its pickle; None if the worker has inherited it


class UnpicklingError(Exception):
    """A worker could not unpickle what it was sent."""


class Registry:
    """What workers may be asked to read. A forked worker inherits all that it holds by then."""

    def __init__(self) -> None:
        self.values: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._next = itertools.count()
        self._unpickled: dict[int, Any] = {}  # in a worker

    def __reduce__(self) -> tuple[Any, ...]:
        return Registry, ()  # a spawned worker inherits nothing

    def add(self, value: Any) -> Reference:
        if value not in self._numbers:
            self._numbers[value] = number = next(self._next)
            self.values[number] = value
        return Reference(self._numbers[value])

    def get(self, reference: Reference) -> Any:
        if reference.path is None:
            return self.values[reference.number]
        if reference.number not in self._unpickled:
            try:
                with open(reference.path, "rb") as file:
                    self._unpickled[reference.number] = pickle.load(file)
            except Exception as error:
                raise UnpicklingError(repr(error)) from error
        return self._unpickled[reference.number]

    def keep_only(self, alive: frozenset[int]) -> None:
        """Let go of the pickles that the sender has dropped."""
        for number in self._unpickled.keys() - alive:
            del self._unpickled[number]


class _Pickler(cloudpickle.Pickler):
    """For workers that could inherit instead: it refuses what it would read whole."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, io.TextIOWrapper | np.memmap):
            raise pickle.PicklingError(f"it holds a {type(value).__name__}")
        return super().reducer_override(value)


class States:
    """Tells whether users' objects are still as the workers have them.

    With `with_contents`, a write into an array or a long list counts as a change, and an object
    that is too large to compare counts as changed at every pass.
    """

    def __init__(self, with_contents: bool) -> None:
        self._with_contents = with_contents
        self._as_sent: weakref.WeakKeyDictionary[Any, State] = weakref.WeakKeyDictionary()
        self._too_large: weakref.WeakSet[Any] = weakref.WeakSet()

    def note(self, value: Any) -> None:
        if (state := self._state_of(value)) is not None:
            self._as_sent[value] = state

    def forget(self) -> None:
        self._as_sent.clear()

    def is_too_large(self, value: Any) -> bool:
        return value in self._too_large

    def has_changed(self, value: Any) -> bool:
        if value not in self._as_sent:
            return value in self._too_large
        state = self._state_of(value)
        return state is None or state.key != self._as_sent[value].key

    def _state_of(self, value: Any) -> State | None:
        if isinstance(value, TorchDataset):
            objects = [value.dataset]
        elif isinstance(value, Pipelines) and value.has_own_code:
            objects = value.users_objects
        elif isinstance(value, Pipelines):
            objects = [step for pipeline in value.each for step in pipeline.tail]
        else:
            return None
        state = None if value in self._too_large else state_of(objects, self._with_contents)
        if state is None:
            self._too_large.add(value)
        return state


class Sender:
    """For one set of workers. A value is pickled to a file once, which is deleted with it."""

    def __init__(self, registry: Registry, states: States, inherits: bool) -> None:
        self._registry = registry
        self._states = states
        self._inherited = set(registry.values) if inherits else set()
        self._pickler = _Pickler if inherits else cloudpickle.Pickler
        self._folder = Path(tempfile.mkdtemp(prefix="cltoolkit-"))
        self._sent: weakref.WeakKeyDictionary[Any, Reference] = weakref.WeakKeyDictionary()
        self.close = weakref.finalize(self, _remove, self._folder, os.getpid())
        self._classes = script_classes.defined()
        script_classes.register(self._classes)
        states.forget()
        for value in list(registry.values.values()) if inherits else ():
            states.note(value)

    def lacks_classes(self) -> bool:
        """Whether the script has defined a class since the workers started."""
        return not set(script_classes.defined()) <= set(self._classes)

    def has_sent(self, value: Any) -> bool:
        return value in self._sent or self._registry.add(value).number in self._inherited

    def send(self, value: Any) -> Reference:
        """Raises whatever pickling raises."""
        number = self._registry.add(value).number
        if number in self._inherited:
            return Reference(number)
        if value not in self._sent:
            path = self._folder / str(number)
            with path.open("wb") as file:
                self._pickler(file).dump(value)
            self._states.note(value)
            weakref.finalize(value, _remove, path, os.getpid())
            self._sent[value] = Reference(number, str(path))
        return self._sent[value]

    def alive(self) -> frozenset[int]:
        return frozenset(reference.number for reference in self._sent.values())


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker inherits finalizers too
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
