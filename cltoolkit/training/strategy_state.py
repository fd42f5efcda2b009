"""Saves and restores a strategy's attributes, so that no strategy needs code for it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from cltoolkit.base.errors import InputError
from cltoolkit.strategies.base import Strategy
from cltoolkit.training.network import FrozenModel

_PLAIN = (bool, int, float, str, bytes, type(None))
_BOOKKEEPING = ("_arguments", "_has_trained")


def claim(strategy: Strategy, is_resumed: bool) -> None:
    """Refuse a strategy that holds what an earlier run taught it, unless that is overwritten."""
    if strategy._has_trained and not is_resumed:
        raise InputError(
            f"This {type(strategy).__name__} has been used to train, and would carry that run "
            "into this one. Make a new strategy and a new trainer."
        )
    strategy._has_trained = True
    for argument in strategy._arguments.values():
        if isinstance(argument, Strategy):
            claim(argument, is_resumed)


def parts_of(strategy: Strategy) -> set[str]:
    """The attributes that hold modules or buffers. Only those of a new strategy can be restored."""
    parts: set[str] = set()
    capture(strategy, parts, learning=True)
    return parts


def capture(strategy: Strategy, parts: set[str], learning: bool = False) -> dict[str, Any]:
    """The attributes as tensors and plain values, each tagged with its kind."""
    given = [id(value) for value in strategy._arguments.values()]

    def pack(value: Any, name: str) -> tuple[str, Any]:
        if isinstance(value, np.generic):
            return "plain", value.item()
        if type(value) in _PLAIN or isinstance(value, torch.Tensor):
            return "plain", value
        if isinstance(value, np.ndarray):
            return "array", torch.from_numpy(value.copy())
        if isinstance(value, Strategy):
            return "strategy", capture(value, parts, learning)
        if isinstance(value, FrozenModel):
            return "frozen", value.model.state_dict()
        if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
            if name not in parts and not learning:
                raise _not_restorable(name)
            parts.add(name)
            return "part", value.state_dict()
        if type(value) in (list, tuple, set):
            return type(value).__name__, [pack(part, name) for part in value]
        if type(value) is dict:
            return "dict", [(pack(key, name), pack(part, name)) for key, part in value.items()]
        if callable(value) or id(value) in given:  # a setting, which the constructor makes again
            return "kept", None
        raise InputError(
            f"{name} holds a {type(value).__name__}, which cannot be checkpointed. Keep state in "
            "numbers, tensors, arrays, lists and dicts."
        )

    own = {name: v for name, v in vars(strategy).items() if name not in _BOOKKEEPING}
    return {name: pack(value, f"{type(strategy).__name__}.{name}") for name, value in own.items()}


def _not_restorable(name: str) -> InputError:
    return InputError(
        f"{name} cannot be restored after a stop, as the constructor does not make it. Make it "
        "there; for a copy of the model, use context.frozen_model()."
    )


def restore(
    strategy: Strategy,
    state: dict[str, Any],
    device: torch.device,
    frozen: Callable[[], FrozenModel],
) -> None:
    def unpack(packed: tuple[str, Any], present: Any, name: str) -> Any:
        kind, value = packed
        if kind == "plain":
            return value
        if kind == "array":
            return value.cpu().numpy()
        if kind in ("list", "tuple", "set"):
            parts = list(present) if isinstance(present, list | tuple) else []
            parts += [None] * len(value)
            container = {"list": list, "tuple": tuple, "set": set}[kind]
            return container(unpack(p, part, name) for p, part in zip(value, parts, strict=False))
        if kind == "dict":
            pairs = [(unpack(key, None, name), part) for key, part in value]
            return {key: unpack(part, (present or {}).get(key), name) for key, part in pairs}
        if kind == "frozen":
            present = frozen()
            present.model.load_state_dict(value)
        elif present is None:
            raise _not_restorable(f"{type(strategy).__name__}.{name}")
        elif kind == "strategy":
            restore(present, value, device, frozen)
        elif kind == "part":
            present.load_state_dict(value)
            if isinstance(present, torch.nn.Module):
                present.to(device)
        return present

    for name, packed in state.items():
        vars(strategy)[name] = unpack(packed, vars(strategy).get(name), name)
