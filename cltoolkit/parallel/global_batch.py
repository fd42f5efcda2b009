"""Values of the whole global batch, on every rank, with their gradients."""

from typing import Any

import torch

from cltoolkit import distributed
from cltoolkit.parallel import graph


def gathered(values: torch.Tensor, places: torch.Tensor, global_count: int) -> torch.Tensor:
    """`values` [rows, ...] of all ranks, as [global_count, ...]. This rank's go to `places`."""
    if not distributed.has_peers():
        return values
    summable = values.long() if values.dtype == torch.bool else values
    whole = summable.new_zeros(global_count, *values.shape[1:])
    return all_reduce_sum(whole.index_copy(0, places, summable)).to(values.dtype)


def all_reduce_sum(values: torch.Tensor) -> torch.Tensor:
    """Sum `values` over ranks, with a backward pass."""
    summed = _SumOverRanks.apply(values)
    graph.contents.has_collectives |= summed.requires_grad
    return summed


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, values: torch.Tensor) -> torch.Tensor:
        return distributed.all_reduce_sum(values.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(_: Any, gradient: torch.Tensor) -> torch.Tensor:
        return distributed.all_reduce_sum(gradient.clone(memory_format=torch.contiguous_format))
