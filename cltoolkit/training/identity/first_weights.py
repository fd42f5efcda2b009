"""Take a sample of the weights that a program starts from, if it has seeded torch.

A program that has not draws other weights at each start, and must still resume.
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
_FIRST_RANDOM_SEED = 2**32  # torch seeds itself with 64 bits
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
    """Return torch's seed, a key of its generator's state, and a number for each tensor."""
    if isinstance(holder, torch.Tensor):
        tensors = [holder]
    else:
        tensors = [] if is_used(holder) else [*holder.parameters(), *holder.buffers()]
    tensors = [tensor for tensor in tensors if _has_values(tensor)]
    if not tensors or (seed := torch.initial_seed()) >= _FIRST_RANDOM_SEED:
        return {}
    draws = key_of(torch.get_rng_state().numpy().tobytes()) % 16**8
    values = [_sample(tensors[place].detach()) for place in spread(len(tensors), MAX_SAMPLED)]
    return {FIRST_WEIGHTS + name: [seed, draws, *(v if math.isfinite(v) else 0 for v in values)]}


def _sample(tensor: torch.Tensor) -> float:
    if tensor.numel() <= _MAX_AVERAGED:
        return float(tensor.cpu().double().mean())
    return float(tensor[tuple(side // 2 for side in tensor.shape)])


def _has_values(tensor: torch.Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or sharded.is_shard(tensor) or tensor.is_meta:
        return False
    return tensor.is_floating_point() and tensor.layout is torch.strided and tensor.numel() > 0
