"""Tell weights that a program has loaded from elsewhere from those that it has drawn anew.

A program that does not seed its model draws other weights at each start, and must still resume. So
weights are compared only between starts at which torch's generator was in the same state.
"""

import math
from collections.abc import Iterable
from weakref import WeakSet

import torch
from torch import nn

from cltoolkit.base.keys import key_of
from cltoolkit.data.index import spread
from cltoolkit.parallel import sharded
from cltoolkit.recording.differences import FIRST_WEIGHTS

MAX_SAMPLED = 200  # tensors of a module. One number of each is compared.
_MAX_AVERAGED = 1024  # of a larger tensor, that number is its middle value

_used: WeakSet[nn.Module] = WeakSet()
_has_been_used = False


def note_used(modules: Iterable[nn.Module]) -> None:
    global _has_been_used
    _has_been_used = True
    _used.update(modules)


def has_any_been_used() -> bool:
    """Return whether a run has been trained or loaded in this process."""
    return _has_been_used


def is_used(module: nn.Module) -> bool:
    return any(layer in _used for layer in module.modules())


def of(name: str, holder: nn.Module | torch.Tensor) -> dict[str, list[float]]:
    """Return a sample of a tensor, or of a module's parameters and buffers."""
    if isinstance(holder, torch.Tensor):
        tensors = [holder]
    else:
        tensors = [] if is_used(holder) else [*holder.parameters(), *holder.buffers()]
    if not (tensors := [tensor for tensor in tensors if _has_values(tensor)]):
        return {}
    draws = key_of(torch.get_rng_state().numpy().tobytes()) % 16**8
    values = [_sample(tensors[place].detach()) for place in spread(len(tensors), MAX_SAMPLED)]
    return {f"{FIRST_WEIGHTS}{draws:08x}: {name}": [v if math.isfinite(v) else 0 for v in values]}


def _sample(tensor: torch.Tensor) -> float:
    if tensor.numel() <= _MAX_AVERAGED:
        return float(tensor.cpu().double().mean())
    return float(tensor[tuple(side // 2 for side in tensor.shape)])


def _has_values(tensor: torch.Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or sharded.is_shard(tensor) or tensor.is_meta:
        return False
    return tensor.is_floating_point() and tensor.layout is torch.strided and tensor.numel() > 0
