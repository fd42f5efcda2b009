"""Activation checkpointing: a block keeps only its input, and runs again in the backward pass."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from cltoolkit.base.errors import InputError
from cltoolkit.parallel import sharded
from cltoolkit.parallel.blocks import blocks_of, has_parts
from cltoolkit.parallel.wrapping import wrapped_forwards

# Called as a block begins. It returns a context in which that block draws the same again.
Repeater = Callable[[], AbstractContextManager[Any]]

_CONDITION = (
    "training",
    "forward",
    "_buffers",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
)


def recomputed_blocks(model: nn.Module) -> list[nn.Module]:
    """A single layer would save nothing."""
    blocks = list(filter(has_parts, blocks_of(model)))
    if not blocks:
        raise InputError(
            "train.activation_checkpointing recomputes the blocks in a model's ModuleList or "
            "Sequential, and this model has none. Group its layers into blocks, or set it to false."
        )
    return blocks


def recomputing(blocks: list[nn.Module], repeater: Repeater) -> AbstractContextManager[None]:
    """Around a loss."""
    return wrapped_forwards(blocks, partial(_forward, repeater))


def _forward(
    repeater: Repeater, block: nn.Module, forward: Callable[..., Any], /, *given: Any, **named: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*given, **named)
    again = _Again(block, repeater())
    return checkpoint(
        lambda *_: forward(*given, **named),
        *given,
        *named.values(),  # torch finds in them the devices whose generators it must wind back
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), again),
    )


class _Again(AbstractContextManager[None]):
    """The layers are as they were in the first pass, and BatchNorm does not learn a second time.

    By the backward pass, hooks that put prompts in and `functional_call`'s weights are long gone.
    """

    def __init__(self, block: nn.Module, draws: AbstractContextManager[Any]) -> None:
        self._block = block
        self._first = {layer: _copied(_condition(layer)) for layer in block.modules()}
        floats = (buffer for buffer in block.buffers() if buffer.is_floating_point())
        self._first_values = [(buffer, buffer.clone()) for buffer in floats]  # as of spectral norm
        self._draws = draws

    def __enter__(self) -> None:
        self._present = {layer: _condition(layer) for layer in self._first}
        for layer, condition in self._first.items():
            _set_condition(layer, _copied(condition))
        self._buffers = [(buffer, buffer.clone()) for buffer in self._block.buffers()]
        for buffer, first in self._first_values:
            buffer.data.copy_(first)
        self._draws.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._draws.__exit__(*error)
        for buffer, before in self._buffers:
            buffer.data.copy_(before)
        for layer, condition in self._present.items():
            _set_condition(layer, condition)


def _condition(layer: nn.Module) -> dict[str, Any]:
    """The attributes that decide what its forward pass does. FSDP puts its own weights in place."""
    names = _CONDITION if sharded.is_managed(layer) else (*_CONDITION, "_parameters")
    return {name: vars(layer)[name] for name in names if name in vars(layer)}


def _set_condition(layer: nn.Module, condition: dict[str, Any]) -> None:
    vars(layer).pop("forward", None)  # a layer has one of its own only while it is wrapped
    vars(layer).update(condition)


def _copied(condition: dict[str, Any]) -> dict[str, Any]:
    return {name: copy.copy(value) for name, value in condition.items()}
