"""Changes how some layers run, for a while. No module is replaced, so state dicts stay the same."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn


class _Wrapped(partial[Any]):
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of the model that is made meanwhile gets the layer's own forward pass."""
        return copy.deepcopy(self.args[1], memo)


@contextmanager
def wrapped_forwards(layers: Sequence[nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    """In the block, each layer's forward pass is `wrapper(layer, its own forward, *arguments)`."""
    own_forwards = [vars(layer).get("forward") for layer in layers]
    for layer in layers:
        vars(layer)["forward"] = _Wrapped(wrapper, layer, layer.forward)
    try:
        yield
    finally:
        for layer, own in zip(layers, own_forwards, strict=True):
            del vars(layer)["forward"]
            if own is not None:
                vars(layer)["forward"] = own
