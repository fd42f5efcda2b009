"""Refuses a method that is meant as a hook, and would never be called."""

import inspect
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from types import CodeType
from typing import Any

from cltoolkit.base.errors import InputError
from cltoolkit.strategies.base import (
    CALLBACK_HOOKS,
    STRATEGY_HOOKS,
    Callback,
    Strategy,
    members,
    overrides,
)

_OF_A_STEP = ("train_step", "total_loss", "loss", "extra_loss", "adjust_gradients")
_PREFIXES = ("begin_", "end_", "before_", "after_", "pre_", "post_", "on_")
_OF_OTHER_LIBRARIES = ("compute_loss", "training_step", "observe")


def check_hooks(owners: Sequence[Callback], loggers: Sequence[Any]) -> None:
    kinds = {kind for owner in owners for member in members(owner) for kind in type(member).__mro__}
    used = {name for kind in kinds if not _is_ours(kind) for name in _names_used_by(kind)}
    used |= {logger.__name__ for logger in loggers if inspect.ismethod(logger)}
    for owner in owners:
        _check_names(owner, used - set(STRATEGY_HOOKS))
        _check_that_it_takes_steps(owner)


def _check_names(owner: Callback, used_by_others: set[str]) -> None:
    for member in members(owner):
        hooks = STRATEGY_HOOKS if isinstance(member, Strategy) else CALLBACK_HOOKS
        users = [kind for kind in type(member).__mro__[:-1] if not _is_ours(kind)]
        named = {name for kind in users for name in vars(kind)} | vars(member).keys()
        used = {name for kind in type(member).__mro__[:-1] for name in _names_used_by(kind)}
        used |= used_by_others
        for name in sorted(named):
            if name in hooks:
                _check_arguments(member, name)
            elif name not in used and _looks_like_a_hook(member, name, hooks):
                raise InputError(
                    f"{type(member).__name__}.{name} is not a hook, and nothing calls it. "
                    f"{_suggestion(name, hooks)} If it is a method of your own, start its name "
                    "with an underscore."
                )


def _suggestion(name: str, hooks: tuple[str, ...]) -> str:
    """Only for a misspelling: `after_task` is like `after_step`, and means another moment."""
    close = get_close_matches(name, hooks, 1, 0.85)
    return f"Did you mean {close[0]}?" if close else f"The hooks are {', '.join(hooks)}."


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("cltoolkit.")


def _names_used_by(kind: type) -> Iterator[str]:
    def in_code(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        for inner in code.co_consts:
            yield from in_code(inner) if isinstance(inner, CodeType) else ()

    for value in vars(kind).values():
        function = inspect.unwrap(getattr(value, "fget", value))
        yield from in_code(function.__code__) if inspect.isfunction(function) else ()


def _looks_like_a_hook(owner: Callback, name: str, hooks: tuple[str, ...]) -> bool:
    if name.startswith("_") or not inspect.isroutine(inspect.getattr_static(owner, name)):
        return False
    is_other_librarys = name.startswith(_PREFIXES) or name in _OF_OTHER_LIBRARIES
    is_near = bool(get_close_matches(name, hooks, 1, 0.85))
    return is_other_librarys or is_near or name in STRATEGY_HOOKS


def _check_arguments(owner: Callback, name: str) -> None:
    found: Any = getattr(owner, name)
    _, *expected = inspect.signature(getattr(Strategy, name)).parameters
    try:
        inspect.signature(found).bind(*expected)
    except TypeError:
        raise InputError(
            f"{type(owner).__name__}.{name} has the name of a hook, which is called with "
            f"({', '.join(expected)}). Make it a method that takes those, or give it another name."
        ) from None


def _check_that_it_takes_steps(owner: Callback) -> None:
    method, *_ = members(owner)
    if getattr(method, "takes_steps", True):
        return
    if any(_is_users(method, name) for name in ("groups", "training_phase")):
        return
    for member in members(owner):
        for name in _OF_A_STEP:
            if overrides(member, name):
                raise InputError(
                    f"{type(method).__name__} takes no training steps, so {type(member).__name__}"
                    f".{name} would never be called. Leave it out, or start from another strategy."
                )


def _is_users(owner: Callback, name: str) -> bool:
    return not getattr(getattr(owner, name), "__module__", "").startswith("cltoolkit.")
