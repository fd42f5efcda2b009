"""Keeps our kernels compiling in a process that has an FFCV Loader of the user's own.

numba keeps one object for each type, and a Loader marks the one for byte arrays as read-only. Its
own compiled code relies on that mark, so we lift it only while one of our kernels compiles.
"""

from typing import Any

from numba.core import event, types
from numba.core.types.abstract import _typecache  # type: ignore[attr-defined]


def marked_types() -> list[Any]:
    """Array types that were made writable, and marked as read-only afterwards."""
    known = (reference() for reference in list(_typecache))
    read_only = (each for each in known if isinstance(each, types.Array) and not each.mutable)
    return [each for each in read_only if "readonly" not in each.name]


class _Unmarking(event.Listener):
    def __init__(self) -> None:
        self._lifted: list[list[Any]] = []  # compiles nest, and numba runs one at a time

    def on_start(self, compiling: Any) -> None:
        module = compiling.data["dispatcher"].py_func.__module__ or ""
        self._lifted.append(marked_types() if module.startswith("cltoolkit.") else [])
        for each in self._lifted[-1]:
            each.mutable = True

    def on_end(self, compiling: Any) -> None:
        for each in self._lifted.pop() if self._lifted else []:
            each.mutable = False


def guard_compiles() -> None:
    event.register("numba:compile", _Unmarking())
