"""Compute the gradient of each sample of a dataset by itself."""

from collections.abc import Callable, Iterator
from contextlib import closing

import torch

from cltoolkit import distributed
from cltoolkit.base import heartbeat
from cltoolkit.base.errors import InputError
from cltoolkit.strategies.rows import Rows, Tensors
from cltoolkit.training.eval.reductions import Batches
from cltoolkit.training.optim.learner import Learner


class PerSampleGradients:
    """Implements `strategies.SampleGradients`. Each use makes a new pass over the samples."""

    def __init__(
        self,
        learner: Learner,
        batches: Callable[[], Batches],
        count: int,
        loss: Callable[[Rows], torch.Tensor],
    ) -> None:
        self._learner = learner
        self._batches = batches
        self._count = count
        self._loss = loss

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Tensors]:
        """The other ranks take part in each sample's pass with no rows, as FSDP needs."""
        named = self._learner.parameters
        world = distributed.world_size()
        with closing(self._batches()) as batches:
            for rows in batches:
                for place in range(rows.global_count):
                    own, rank = divmod(place, world)
                    row = rows._alone(slice(own, own + (rank == distributed.rank())))
                    with torch.enable_grad():
                        loss = self._loss_of(row) * world
                        found = self._learner.parallelism.gradient(loss, [*named.values()], False)
                    yield dict(zip(named, found, strict=True))

    def mean(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Tensors:
        is_local = self._learner.parallelism.has_whole_weights
        named = self._learner.parameters
        sums = {name: torch.zeros_like(weight) for name, weight in named.items()}
        for gradients in self._of_own_rows() if is_local else self:
            for name, total in sums.items():
                total += _same_shape(function(gradients[name]), total)
        for total in sums.values() if is_local else ():
            total.copy_(distributed.all_reduce_sum(total.contiguous()))
        return {name: total / self._count for name, total in sums.items()}

    def _of_own_rows(self) -> Iterator[Tensors]:
        named = self._learner.parameters
        with closing(self._batches()) as batches:
            for rows in batches:
                for own in range(len(rows.index)):
                    with torch.enable_grad():
                        loss = self._loss_of(rows._alone(slice(own, own + 1)))
                        found = torch.autograd.grad(loss, [*named.values()], materialize_grads=True)
                    yield dict(zip(named, found, strict=True))

    def _loss_of(self, row: Rows) -> torch.Tensor:
        heartbeat.beat()
        loss = self._loss(row)
        if not isinstance(loss, torch.Tensor) or loss.numel() > 1 or not loss.requires_grad:
            raise InputError(
                "The function of per_sample_gradients must return one sample's loss, as a tensor "
                "with one value that depends on the weights, as in lambda row: row.loss()."
            )
        return loss.sum()


def _same_shape(value: object, total: torch.Tensor) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or value.shape != total.shape:
        raise InputError(
            "mean takes a function that keeps a gradient's shape, such as torch.square. For "
            "anything else, iterate over the gradients."
        )
    return value
