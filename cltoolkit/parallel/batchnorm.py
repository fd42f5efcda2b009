"""BatchNorm with the statistics of all ranks' rows, on any device.

torch's SyncBatchNorm needs GPUs, waits for them in every layer, and takes the place of layers that
may do more than normalise, as timm's do. This takes the place of `functional.batch_norm` alone.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch.nn import functional

from cltoolkit import distributed
from cltoolkit.base.errors import InputError
from cltoolkit.parallel import graph

_is_filler: ContextVar[bool] = ContextVar("is_filler", default=False)


class GlobalStatistics(torch.overrides.TorchFunctionMode):
    """In this mode, `functional.batch_norm` is this module's `batch_norm`."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (batch_norm if func is functional.batch_norm else func)(*args, **kwargs or {})


def batch_norm(
    input: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    """All ranks call this together in training. `input` may have no rows.

    One value in each channel has no batch statistics, and is normalised by the running ones.
    """
    if not training:
        return functional.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    precise = torch.promote_types(input.dtype, torch.float32)
    is_filler = _is_filler.get()
    with torch.no_grad():
        count, mean, variance = _global_moments(input[:0] if is_filler else input, precise)
        share = 1 / count  # of one value in its channel's statistics
        if running_mean is not None and running_var is not None:
            is_batch = count > 1
            mean = mean.where(is_batch, running_mean)
            unbiased = (variance * count / (count - 1)).where(is_batch, running_var)
            variance = variance.where(is_batch, running_var)
            share = share.where(is_batch, 0)
            running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.data.lerp_(unbiased.to(running_var.dtype), momentum)
        if is_filler:
            share = torch.zeros_like(share)
        mean, variance, share = mean.to(precise), variance.to(precise), share.to(precise)
    weight = torch.ones_like(mean) if weight is None else weight.to(precise)
    bias = torch.zeros_like(mean) if bias is None else bias.to(precise)
    if input.requires_grad and torch.is_grad_enabled():
        graph.contents.has_collectives = True
        weight, bias = _ThroughStatistics.apply(input, weight, bias, mean, variance, share, eps)
    return functional.batch_norm(input, mean, variance, weight, bias, eps=eps)


def _global_moments(x: torch.Tensor, precise: torch.dtype) -> tuple[torch.Tensor, ...]:
    """Each channel's count of values, mean and variance. All stay on the device."""
    channels = x.shape[1]
    count = x.numel() // channels
    sums = x.new_zeros(1 + 2 * channels, dtype=torch.float64)
    if count:
        unused = x.new_zeros(2, channels, dtype=precise)  # they decide the type of the results
        mean, variance = torch.batch_norm_update_stats(x, unused[0], unused[1], 0.0)
        mean = mean.double()
        sums[0].fill_(count)
        torch.mul(torch.cat([mean, variance.double().addcmul(mean, mean)]), count, out=sums[1:])
    distributed.all_reduce_sum(sums)
    total = sums[0].clamp(min=1)
    mean, square = (sums[1:] / total).chunk(2)
    return total, mean, (square - mean.square()).clamp(min=0)


class _ThroughStatistics(torch.autograd.Function):
    """Passes the weight and the bias on, and gives x the gradient that comes by the statistics.

    That gradient follows from those of the weight and the bias, summed over ranks. So the
    normalising itself is torch's own kernel, with the statistics as constants.
    """

    @staticmethod
    def forward(
        context: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor,
        mean: torch.Tensor,
        variance: torch.Tensor,
        share: torch.Tensor,
        eps: float,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        context.save_for_backward(x, weight, mean, variance, share)
        context.eps = eps
        return weight.clone(), bias.clone()

    @staticmethod
    def backward(context: Any, of_weight: torch.Tensor, of_bias: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            raise InputError(
                "BatchNorm over several ranks has no second derivative, which create_graph=True "
                "asks for. Set train.sync_batchnorm to false, or use GroupNorm."
            )
        x, weight, mean, variance, share = context.saved_tensors
        sums = distributed.all_reduce_sum(torch.stack([of_weight, of_bias]))
        slope, shift = sums * (weight * (variance + context.eps).rsqrt() * -share)
        of_x = functional.batch_norm(x, mean, variance, slope, shift, eps=context.eps)
        return of_x, of_weight, of_bias, None, None, None, None


def without_filler(normalise: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> Any:
    """For a rank with no rows, whose model runs on one that must not count in the statistics."""
    token = _is_filler.set(True)
    try:
        return normalise(x)
    finally:
        _is_filler.reset(token)


def without_filler_for_torch(normalise: Callable[..., torch.Tensor], x: torch.Tensor) -> Any:
    """The same for a SyncBatchNorm. It sends an empty input's statistics in that input's type."""
    nothing = normalise(x[:0].to(torch.promote_types(x.dtype, torch.float32)))
    return torch.cat([nothing.to(x.dtype), _uneven(x)])


def _uneven(x: torch.Tensor) -> torch.Tensor:
    """Values for the filler. Equal ones could make a later norm 0, and its gradient NaN."""
    return torch.linspace(0.25, 0.75, x.numel(), dtype=x.dtype, device=x.device).view(x.shape)
