"""Keeps FSDP right where ranks take different ways through a model, as with routed experts.

FSDP matches the ranks' collectives by their order alone. Ranks that leave different weights of a
block unused would sum unrelated gradients, and ranks that call different blocks would mix weights.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from cltoolkit import distributed
from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.parallel.order import CallOrder

Place = tuple[nn.Module, str, nn.Parameter]  # a sharded weight, with its layer and its name there


def _block_order() -> CallOrder:
    return CallOrder(
        'With parallel="fsdp", all ranks must call the same blocks in the same order.',
        'Call every expert on every rank, also with no rows, or use parallel="ddp".',
    )


class UsedWeights:
    """Notes which sharded weights a backward pass reaches. FSDP gives all others zeros."""

    def __init__(self) -> None:
        from torch.distributed.fsdp import FSDPModule

        self.shards: list[nn.Parameter] = []
        # An older torch leaves a rank's unused weights out of its sums.
        self.has_zeros = hasattr(FSDPModule, "set_reduce_scatter_unused_params")
        self._used: set[nn.Parameter] = set()
        self._reached: set[nn.Parameter] = set()  # in this pass, also by what does not count
        self._ignored: set[torch.Tensor] = set()
        self._watched: set[nn.Parameter] = set()

    def watch(self, places: list[Place]) -> None:
        """Call it while the layers hold their whole weights, which FSDP makes once for each."""
        for layer, name, shard in places:
            whole: Any = layer._parameters[name]
            if whole.requires_grad and shard not in self._watched:
                self._watched.add(shard)
                whole.register_post_accumulate_grad_hook(partial(self._note, shard))

    def _note(self, shard: nn.Parameter, whole: torch.Tensor) -> None:
        self._reached.add(shard)
        if whole not in self._ignored:
            self._used.add(shard)

    @contextmanager
    def ignoring(self, whole_weights: set[torch.Tensor]) -> Iterator[None]:
        """In the block, a gradient for one of these does not count as a use."""
        self._ignored = whole_weights
        try:
            yield
        finally:
            self._ignored = set()

    def reset(self) -> None:
        """Before a backward pass. A weight that has a gradient already keeps it."""
        self._used = {shard for shard in self.shards if shard.grad is not None}
        self._reached = set()

    def drop_unused_gradients(self, may_be_set_by_hand: bool = False) -> None:
        """After it, so that the optimizer passes over a weight that no rank has used."""
        if not self.has_zeros:
            self._require_same_on_all_ranks()
        is_used = [shard in self._used for shard in self.shards]
        on_some_rank = distributed.all_reduce_max_async(list(map(int, is_used)))
        if is_used == [shard.grad is not None for shard in self.shards]:
            return
        anywhere = on_some_rank()
        pairs = zip(self.shards, anywhere, strict=True)
        unused = [shard for shard, used in pairs if not used and shard.grad is not None]
        if may_be_set_by_hand:
            unused = _with_zero_gradients(unused) if any(anywhere) else []
        for shard in unused:
            shard.grad = None

    def _require_same_on_all_ranks(self) -> None:
        key = key_of(*(int(shard in self._reached) for shard in self.shards))
        highest, lowest = distributed.all_reduce_max([key, -key])
        if highest != -lowest:
            raise InputError(
                f"The ranks use different weights, which FSDP cannot sum in torch "
                f'{torch.__version__}. Upgrade to torch 2.14, or use parallel="ddp".'
            )


def _with_zero_gradients(shards: list[Any]) -> list[nn.Parameter]:
    if not shards:
        return []
    counts = distributed.all_reduce_sum(
        torch.stack([s.grad.to_local().count_nonzero() for s in shards])
    )
    return [shard for shard, count in zip(shards, counts.tolist(), strict=True) if not count]


@dataclass(frozen=True)
class Guards:
    """The guards of one sharded model."""

    order: CallOrder = field(default_factory=_block_order)
    used: UsedWeights = field(default_factory=UsedWeights)
    places: list[Place] = field(default_factory=list)
