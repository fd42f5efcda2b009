"""Find what a strategy or a callback holds in its attributes."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from cltoolkit.checkpointing import values
from cltoolkit.strategies.base import Callback

_BOOKKEEPING = ("_arguments", "_has_trained")


def held_by(owner: Callback) -> Iterator[tuple[str, Any]]:
    """Yield each value in the attributes, and in their containers and strategies, with its name."""

    def inside(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if type(value) not in values.SCALARS:
            yield name, value
        if isinstance(value, Callback):
            yield from held_by(value)
        elif isinstance(value, dict | list | tuple):
            for key, part in value.items() if isinstance(value, dict) else enumerate(value):
                yield from inside(f"{name}[{key}]", part)
        elif is_record(value):
            for key, part in vars(value).items():
                yield from inside(f"{name}.{key}", part)

    for name, value in attributes_of(owner).items():
        yield from inside(f"{type(owner).__name__}.{name}", value)


def attributes_of(owner: Callback) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if name not in _BOOKKEEPING}


def is_record(value: Any) -> bool:
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_instance and hasattr(value, "__dict__") and not value.__dataclass_params__.frozen
