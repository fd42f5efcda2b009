"""Know the weights that the program makes by itself, before any training.

Those that stay frozen are written once, to files that all checkpoints share. If such a file is
damaged, the weights are taken from the model. Any other tensor is in each checkpoint, so no single
damaged file can spoil them all.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from cltoolkit import distributed
from cltoolkit.checkpointing.values import digest
from cltoolkit.parallel import sharded


class InitialWeights(NamedTuple):
    digests: frozenset[str]  # of each tensor, both whole and as it will be sharded
    key: str  # of the whole model


def of(model: nn.Module, shard_count: int) -> InitialWeights:
    """Hash rank 0's weights, before they are sharded. All ranks call this together."""

    def hash_all() -> InitialWeights:
        whole = list(map(digest, _whole_tensors(model)))
        in_shards = by_digest(model, shard_count) if shard_count > 1 else {}
        return InitialWeights(frozenset([*whole, *in_shards]), digest(whole))

    return distributed.run_on_rank0(hash_all)


def by_digest(model: nn.Module, shard_count: int | None = None) -> dict[str, torch.Tensor]:
    """Return the model's tensors by their digests: whole, or as cut into `shard_count` shards."""
    if shard_count is None:
        return {digest(tensor): tensor for tensor in _whole_tensors(model)}
    return {
        digest_of_shards(map(digest, _shards(tensor, shard_count))): tensor
        for tensor in _whole_tensors(model)
        if tensor.ndim and isinstance(tensor, nn.Parameter)
    }


def digest_of_shards(local_digests: Iterable[str]) -> str:
    return digest(list(local_digests))


def _whole_tensors(model: nn.Module) -> list[torch.Tensor]:
    return [t for t in (*model.parameters(), *model.buffers()) if not sharded.is_shard(t)]


def _shards(tensor: torch.Tensor, count: int) -> Iterator[torch.Tensor]:
    """Cut a tensor as FSDP does. The last shards may be short, or empty."""
    rows = -(-len(tensor) // count)
    return (tensor.detach()[rank * rows : (rank + 1) * rows] for rank in range(count))
