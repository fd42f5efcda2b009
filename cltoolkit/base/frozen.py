"""In a submitted job: where the user's code was copied to, and importing from there."""

import os
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from cltoolkit.base.errors import InputError

_copies: dict[Path, Path] = {}  # of each folder, by its real path


def copy_of(path: Path, copies: Mapping[Path, Path] = _copies) -> Path:
    """The copy of a file or folder. `path` itself if it has none, as outside a job."""
    real = path.resolve()
    for folder, copy in copies.items():
        if real.is_relative_to(folder):
            found = copy / real.relative_to(folder)
            if found.exists() and found.resolve() != real:  # not a link to the original
                return found
    return path


def import_from(copies: Mapping[Path, Path]) -> None:
    """Let each copy stand in for its folder on `sys.path`, now and when a program adds it later."""
    _copies.update(copies)
    sys.path[:] = [str(copy_of(Path(entry))) for entry in sys.path]  # spawned workers get these
    others = list(sys.path_hooks)

    def finder_of_copy(entry: str) -> Any:
        copy = copy_of(Path(entry))
        if copy == Path(entry) or not os.path.isdir(copy):
            raise ImportError(entry)
        for hook in others:
            try:
                return hook(str(copy))
            except ImportError:
                continue
        raise ImportError(entry)

    sys.path_hooks.insert(0, finder_of_copy)
    sys.path_importer_cache.clear()


def refuse_reading(edited: Collection[str]) -> None:
    """From now on, this process cannot read these configs: they are not those that were submitted.

    A path from the working folder leads to them, and not to their copies.
    """
    names = {os.path.basename(path) for path in edited}
    real = set(map(os.path.realpath, edited))

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(arguments[0], int) or arguments[2] & os.O_ACCMODE:
            return
        path = os.fsdecode(arguments[0])
        if os.path.basename(path) in names and os.path.realpath(path) in real:
            raise InputError(
                f"{path} has been edited since this job was submitted. Submit it again. To be free "
                "to edit it, pass it as an argument, or open it by a path from __file__."
            )

    if edited:
        sys.addaudithook(check)
