"""Backward passes that leave every rank with the global batch's gradient: alone, DDP or FSDP.

Any rank may leave any weight out of a step. As in one process, a weight that no rank has used gets
no gradient, so that momentum and weight decay leave it alone. The ranks tell each other over the
host, where torch's `find_unused_parameters` would search the graph and wait for the GPU.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from cltoolkit import distributed
from cltoolkit.parallel import graph, replicated
from cltoolkit.parallel.fsdp_guards import Guards

Loss = Callable[[], torch.Tensor]


class Averaging(Protocol):
    """For one set of weights that train. All ranks call each method together."""

    def backward(self, losses: Sequence[Loss]) -> None:
        """Compute each loss in turn, add its gradient, and average the sum over the ranks."""

    def restart(self) -> None:
        """The gradients have been cleared, or replaced by copies."""

    def average_users_gradients(self) -> None:
        """For gradients that a strategy has made with torch's `backward`, or has set."""


def of(module: nn.Module, guards: Guards | None) -> Averaging:
    """`module`'s forward pass calls the function that it is given. A sharded one has `guards`."""
    if guards is not None:
        return Sharded(module, guards)
    return Replicated(module) if distributed.has_peers() else Alone()


def _local_backward(loss: torch.Tensor) -> None:
    unused = graph.used_by_fillers_alone(loss)
    loss.backward()
    for weight in unused:
        weight.grad = None


class Alone:
    def backward(self, losses: Sequence[Loss]) -> None:
        for loss in losses:
            _local_backward(loss())

    def restart(self) -> None:
        pass

    def average_users_gradients(self) -> None:
        pass


class Sharded:
    def __init__(self, module: nn.Module, guards: Guards) -> None:
        self._parameters = [weight for weight in module.parameters() if weight.requires_grad]
        self._guards = guards

    def backward(self, losses: Sequence[Loss]) -> None:
        for loss in losses:
            sharded_backward(loss(), self._guards)
        replicated.average_gradients(self._parameters)

    def restart(self) -> None:
        self._guards.used.reset()

    def average_users_gradients(self) -> None:
        replicated.average_users_gradients(self._parameters)
        self._guards.used.drop_unused_gradients(may_be_set_by_hand=True)


def sharded_backward(loss: torch.Tensor, guards: Guards, retain_graph: bool = False) -> None:
    """FSDP averages the sharded weights' gradients. The others' are left as this rank's."""
    guards.order.note("begins the backward pass")
    guards.used.reset()
    unused = graph.used_by_fillers_alone(loss)
    with guards.used.ignoring(unused):
        loss.backward(retain_graph=retain_graph)
    for weight in unused:
        weight.grad = None
    guards.used.drop_unused_gradients()


class Replicated:
    """DDP averages during the backward pass where that is safe. Otherwise that follows the pass."""

    def __init__(self, module: nn.Module) -> None:
        self._parameters = [weight for weight in module.parameters() if weight.requires_grad]
        self._has_bucket_views = False  # as gradients, which would hide what DDP has taken
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            self._ddp = DistributedDataParallel(
                module,
                init_sync=False,
                broadcast_buffers=False,  # they would be overwritten between two forward passes
                gradient_as_bucket_view=True,
            )
        self._rehearse()

    @torch.enable_grad()
    def _rehearse(self) -> None:
        """DDP regroups its buckets after its first pass, which changes the order of its sums.

        Without this, a resumed run's first step would round differently.
        """
        earlier = [parameter.grad for parameter in self._parameters]
        self._ddp.zero_grad()
        self._ddp(lambda: sum(parameter.sum() for parameter in self._parameters)).backward()
        self._ddp.zero_grad()
        with self._ddp.no_sync():
            self._ddp(lambda: None)
        for parameter, gradient in zip(self._parameters, earlier, strict=True):
            parameter.grad = gradient

    def backward(self, losses: Sequence[Loss]) -> None:
        with self._ddp.no_sync():
            for loss in losses[:-1]:
                _local_backward(self._ddp(loss))

        def last_loss() -> torch.Tensor:
            value = losses[-1]()
            # Ranks that use different weights fill DDP's buckets at different times, and would
            # disagree on their order among the backward pass's own collectives.
            is_safe = not (graph.contents.has_collectives or self._has_bucket_views)
            self._ddp.require_backward_grad_sync = is_safe
            return value

        self._ddp.require_backward_grad_sync = True
        value = self._ddp(last_loss)
        if self._ddp.require_backward_grad_sync:
            self._overlapped_backward(value)
        else:
            _local_backward(value)
            replicated.average_gradients(self._parameters)

    def _overlapped_backward(self, loss: torch.Tensor) -> None:
        parameters = self._parameters
        before = [parameter.grad for parameter in parameters]
        unused = graph.used_by_fillers_alone(loss)
        loss.backward()
        is_used = [p.grad is not None and p not in unused for p in parameters]
        # DDP waits for every weight. Each `grad` that it has taken is now a view of its bucket.
        awaited = [p for p, earlier in zip(parameters, before, strict=True) if p.grad is earlier]
        if awaited:
            torch.autograd.backward(awaited, [p.new_zeros(()).expand_as(p) for p in awaited])
        for parameter, is_needed in zip(parameters, replicated.on_some_rank(is_used), strict=True):
            if not is_needed:
                parameter.grad = None
        self._has_bucket_views = True

    def restart(self) -> None:
        self._has_bucket_views = False

    def average_users_gradients(self) -> None:
        replicated.average_users_gradients(self._parameters)
