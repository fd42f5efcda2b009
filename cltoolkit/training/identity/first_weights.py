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

MAX_SAMPLED = 32  # tensors of a module. One value of each is compared.

_trained: WeakSet[nn.Module] = WeakSet()
_has_trained = False


def note_trained(modules: Iterable[nn.Module]) -> None:
    global _has_trained
    _has_trained = True
    _trained.update(modules)


def has_any_trained() -> bool:
    """Return whether a run has been trained or loaded in this process."""
    return _has_trained


def is_trained(module: nn.Module) -> bool:
    return any(layer in _trained for layer in module.modules())


def of(name: str, module: nn.Module) -> dict[str, list[float]]:
    weights = [weight for weight in module.parameters() if _has_values(weight)]
    if not weights or is_trained(module):
        return {}
    draws = key_of(torch.get_rng_state().numpy().tobytes()) % 16**8
    sampled = (weights[place].detach() for place in spread(len(weights), MAX_SAMPLED))
    values = [float(weight[tuple(side // 2 for side in weight.shape)]) for weight in sampled]
    return {f"{FIRST_WEIGHTS}{draws:08x}: {name}": [v if math.isfinite(v) else 0 for v in values]}


def _has_values(weight: nn.Parameter) -> bool:
    if nn.parameter.is_lazy(weight) or sharded.is_shard(weight) or weight.is_meta:
        return False
    return weight.is_floating_point() and weight.layout is torch.strided and weight.numel() > 0
