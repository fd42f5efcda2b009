"""Users' own parts, by import path."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any

from cltoolkit.base.console import say
from cltoolkit.base.errors import InputError, suggestion


def load(path: str, key: str) -> Any:
    """The object at `module:name` or `folder/file.py:name`. `key` is the setting that names it."""
    module, _, name = path.rpartition(":")
    folder = os.getcwd()
    found = None
    if module.endswith(".py"):
        found = next(
            (p for base in (folder, *sys.path) if (p := Path(base, module)).is_file()), None
        )
        if found is None:
            raise InputError(f"{key} is {path}, but there is no file {module} in {folder}.")
        folder = str(found.parent)
        module = found.stem
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        imported = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{key} is {path}, but importing it fails: {error}. Put the module beside the config "
            "or in the working folder, or install it."
        ) from None
    if found is not None and not found.samefile(imported.__file__ or folder):
        raise InputError(
            f"{key} is {path}, but the module {module} is {imported.__file__}. Rename your file."
        )
    try:
        return reduce(getattr, name.split("."), imported)
    except AttributeError:
        names = [other for other in vars(imported) if not other.startswith("_")]
        raise InputError(
            f"{key} is {path}, but {module} has no {name}. {suggestion(name, names)}"
        ) from None


def refuse_unused(owner: str, table: str, keys: Sequence[str], may_pass_over: bool) -> None:
    """A setting with no effect would be recorded, and reported, as if it had one."""
    if not keys:
        return
    message = f"{owner} does not use {', '.join(f'{table}.{key}' for key in keys)}."
    if not may_pass_over:
        raise InputError(
            f"{message} Remove that; on the command line, with {table}.{keys[0]}=none."
        )
    say(message)


def construct(
    make: Callable[..., Any],
    key: str,
    settings: Mapping[str, Any],
    arguments: Mapping[str, Any],
    offered: Mapping[str, Any] | None = None,
    may_pass_over: bool = False,
) -> Any:
    """Call `make`. It must take all `arguments` and `settings`, and gets the `offered` it takes.

    With `may_pass_over`, it gets only the `settings` that it takes.
    """
    if not callable(make):
        raise InputError(f"{key} names a {type(make).__name__}. Name a class or a function.")
    # A class's own signature may be that of its __new__, which takes anything.
    signature = inspect.signature(partial(make.__init__, None) if inspect.isclass(make) else make)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    unused = [name for name in settings if name not in signature.parameters and not takes_any]
    refuse_unused(make.__name__, key, unused, may_pass_over)
    for name in arguments:
        if name not in signature.parameters and not takes_any:
            raise InputError(
                f"{key}.{name} is not an argument of {make.__name__}. "
                f"{suggestion(name, signature.parameters or ['(it takes none)'])}"
            )
    taken = {name: value for name, value in (offered or {}).items() if name in signature.parameters}
    taken |= {name: value for name, value in settings.items() if name not in unused}
    taken |= arguments
    try:
        signature.bind(**taken)
    except TypeError as error:
        raise InputError(f"{make.__name__} is {error}. Set it in {key}.args.") from None
    return make(**taken)
