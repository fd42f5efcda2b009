"""Keeps the classes of the user's script the same objects across forked processes.

cloudpickle sends a class of `__main__` by value. The receiver would build a second class of that
name, which fails `isinstance`, and whose objects the standard pickler refuses.
"""

import io
import sys
from typing import Any

import cloudpickle


def defined() -> list[type]:
    values = list(vars(sys.modules["__main__"]).values())
    return [one for one in values if isinstance(one, type) and one.__module__ == "__main__"]


def register(classes: list[type]) -> None:
    """Call this before a fork. The child then takes a class that it is sent for its own one."""
    for one in classes:
        cloudpickle.cloudpickle._get_or_create_tracker_id(one)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        main = vars(sys.modules["__main__"])
        if isinstance(value, type) and main.get(value.__qualname__) is value:
            return NotImplemented  # by name
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    """Pickle samples for a process that has the script's classes already."""
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
