"""Every rank holds the whole model: what the copies share, and the checks that they stay alike."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import compress
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from cltoolkit import distributed
from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.parallel import batchnorm, graph
from cltoolkit.parallel.sharded import is_shard
from cltoolkit.parallel.wrapping import wrapped_forwards

_DRIFT = 1e-4  # of a weight's norm. Unlike GPUs may round the same update differently.


def with_sync_batchnorm(layers: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """In the block, these BatchNorm layers take their statistics from the rows of all ranks."""
    return wrapped_forwards(layers, _synced_forward)


@torch.compiler.disable
def _synced_forward(
    layer: nn.Module, forward: Callable[..., Any], /, *given: Any, **named: Any
) -> Any:
    if not layer.training:
        return forward(*given, **named)
    if isinstance(layer, nn.SyncBatchNorm):  # the user's own, which needs no help
        graph.contents.has_collectives = True
        return forward(*given, **named)
    with batchnorm.GlobalStatistics():
        return forward(*given, **named)


def averaged_statistics(module: nn.Module) -> dict[str, torch.Tensor]:
    """BatchNorm's statistics, averaged over ranks. In float64, so a second average is exact."""
    if not distributed.has_peers():
        return {}
    own = {
        name: buffer
        for name, buffer in module.named_buffers()
        if name.endswith(("running_mean", "running_var"))
    }
    means = distributed.all_reduce_mean([buffer.double() for buffer in own.values()])
    return {name: mean.to(own[name].dtype) for name, mean in zip(own, means, strict=True)}


@torch.no_grad()
def share_statistics(module: nn.Module) -> None:
    for name, mean in averaged_statistics(module).items():
        module.get_buffer(name).data.copy_(mean)  # `data` spares a graph that has saved it


def on_some_rank(flags: list[bool]) -> list[bool]:
    """All ranks call this together. One whose own are all true does not wait for the others."""
    answer = distributed.all_reduce_max_async(list(map(int, flags)))
    return flags if all(flags) else list(map(bool, answer()))


@torch.no_grad()
def average_gradients(parameters: Sequence[torch.Tensor]) -> None:
    """For gradients that neither DDP nor FSDP has seen. Some ranks may lack some."""
    whole = [parameter for parameter in parameters if not is_shard(parameter)]
    if not whole:
        return
    gradients = []
    is_used = on_some_rank([parameter.grad is not None for parameter in whole])
    for parameter in compress(whole, is_used):
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradients.append(parameter.grad)
    if gradients:
        torch._foreach_copy_(gradients, distributed.all_reduce_mean(gradients))


def average_users_gradients(parameters: Sequence[torch.Tensor]) -> None:
    """Before an update that a user's code has asked for, which it might not do on all ranks."""
    _require_same("step", *(str(parameter.shape) for parameter in parameters))
    average_gradients(parameters)


@contextmanager
def averaging_before_steps(needs_it: Callable[[torch.optim.Optimizer], bool]) -> Iterator[None]:
    """Give the global gradient to the optimizers that users step themselves."""

    def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if needs_it(optimizer):
            average_users_gradients([p for own in optimizer.param_groups for p in own["params"]])

    with register_optimizer_step_pre_hook(before_step):
        yield


def require_same_layers(parameters: dict[str, nn.Parameter]) -> None:
    if distributed.has_peers():
        _require_same(*(f"{name}{p.shape}{p.requires_grad}" for name, p in parameters.items()))


def _require_same(*facts: str) -> None:
    """One small collective, so that ranks which have parted ways get an error and do not hang."""
    key = key_of(*facts)
    highest, lowest = distributed.all_reduce_max([key, -key])
    if highest != -lowest:
        raise InputError(
            "The ranks differ in their layers, or in the optimizer steps that a hook takes. Make "
            "the same changes on every rank, and decide them from context.gather or context.sum."
        )


@torch.no_grad()
def require_same_weights(parameters: dict[str, nn.Parameter], after: str) -> None:
    parameters = {name: p for name, p in parameters.items() if not is_shard(p)}
    if not distributed.has_peers() or not parameters:
        return
    norms = torch.stack([p.norm(dtype=torch.float64) for p in parameters.values()])
    sums = torch.stack([p.sum(dtype=torch.float64) / p.numel() ** 0.5 for p in parameters.values()])
    own = torch.stack([norms, sums]).cpu()
    (mean,) = distributed.all_reduce_mean([own])
    gaps = distributed.all_reduce_sum((own - mean).abs().sum(0))
    for name, has_drifted in zip(parameters, (gaps > _DRIFT * mean[0]).tolist(), strict=True):
        if has_drifted:
            raise InputError(
                f"The ranks hold different values of {name} after {after}. A hook must change "
                "weights in the same way on all ranks: compute with context.gather or context.sum, "
                "take gradients with step.backward or context.gradient, and return a Phase from "
                "training_phase for more training."
            )
