"""The generators that users' datasets, transforms and hooks draw from: global, and their own."""

import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import BuiltinMethodType, FunctionType, MappingProxyType, MethodType
from typing import Any

import numpy as np
import torch

from cltoolkit.base.keys import key_of
from cltoolkit.data.user_code import object_graph

Generator = np.random.Generator | np.random.RandomState | random.Random | torch.Generator
Generators = Mapping[str, Generator]  # by where they are held, which is the same in any process

_NONE: Generators = MappingProxyType({})
_GLOBAL = (torch.default_generator, random.seed.__self__, np.random.mtrand._rand)  # type: ignore


def seed_generators(key: int, own: Generators = _NONE) -> None:
    """Seed the global generators, and the `own` ones of a dataset or transform."""
    torch.default_generator.manual_seed(key)
    random.seed(key)
    np.random.seed(key % 2**32)
    for path, generator in own.items():
        _seed(generator, key_of(key, path))


def next_draws() -> tuple[float, ...]:
    """A draw from each global generator. It shows whether any was used since it was seeded."""
    return torch.rand(()).item(), random.random(), np.random.random()


@contextmanager
def seeded(key: int, own: Generators = _NONE) -> Iterator[None]:
    """Seed the generators for a block, and leave them as they were."""
    states = [(generator, _state(generator)) for generator in (*_GLOBAL, *own.values())]
    seed_generators(key, own)
    try:
        yield
    finally:
        for generator, state in states:
            _set_state(generator, state)


def generators_of(holder: Any) -> Generators:
    """The generators that `holder` has as attributes at any depth, or that its code names."""
    return {
        path: value
        for path, value in object_graph.walk(holder, _parts)
        if isinstance(value, Generator)
        and not isinstance(value, random.SystemRandom)
        and not any(value is one for one in _GLOBAL)
    }


def held_by(holder: Any, kind: type) -> list[Any]:
    """The objects of `kind` that are within reach of `holder`, as its generators are."""
    return [value for _, value in object_graph.walk(holder, _parts) if isinstance(value, kind)]


def _parts(value: Any) -> object_graph.Parts:
    if isinstance(value, MethodType | BuiltinMethodType):
        yield "self", value.__self__
    elif isinstance(value, partial):
        yield from enumerate((value.func, value.args, value.keywords))
    elif isinstance(value, FunctionType):
        yield from _named_by(value)
    elif isinstance(value, type):
        for base in filter(_is_users, value.__mro__):
            yield from vars(base).items()
    elif not isinstance(value, Generator):
        yield from object_graph.members(value)
        yield "class", type(value)


def _named_by(function: FunctionType) -> object_graph.Parts:
    if not _is_users(function):
        return
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            yield name, cell.cell_contents
    yield "defaults", function.__defaults__
    yield from ((name, function.__globals__.get(name)) for name in function.__code__.co_names)


def _is_users(code: type | FunctionType) -> bool:
    """Libraries' code is not followed, as it would lead everywhere."""
    module = str(code.__module__)
    if module.startswith(("cltoolkit.", "torch.")) or object_graph.is_standard(module):
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return "site-packages" not in file and "dist-packages" not in file


def _seed(generator: Generator, key: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(key).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(key)
    elif isinstance(generator, random.Random):
        generator.seed(key)
    else:
        bits = generator._bit_generator
        generator.set_state({**type(bits)(key).state, "has_gauss": 0, "gauss": 0.0})


def _state(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
