"""Layers that the trainer runs in its own way: BatchNorm over ranks, and recurrent ones."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from cltoolkit import distributed
from cltoolkit.parallel import batchnorm
from cltoolkit.parallel.replicated import with_sync_batchnorm
from cltoolkit.parallel.wrapping import wrapped_forwards


class SpecialLayers:
    def __init__(self, trained: nn.Module, sync_batchnorm: bool) -> None:
        layers = list(trained.modules())
        kind = _BatchNorm if sync_batchnorm else nn.SyncBatchNorm
        self._synced = [m for m in layers if isinstance(m, kind) and distributed.has_peers()]
        self._recurrent = [layer for layer in layers if isinstance(layer, nn.RNNBase)]
        self._is_adjusted = False

    def adjusted(self, is_filler: bool = False) -> AbstractContextManager[None]:
        """Around a step or a forward pass. With `is_filler`, the pass's one row does not count."""
        return self._adjusted(is_filler) if self._synced or self._recurrent else nullcontext()

    @contextmanager
    def _adjusted(self, is_filler: bool) -> Iterator[None]:
        with ExitStack() as stack:
            if not self._is_adjusted:
                self._is_adjusted = True
                stack.callback(setattr, self, "_is_adjusted", False)
                stack.enter_context(with_sync_batchnorm(self._synced))
                stack.enter_context(wrapped_forwards(self._recurrent, _with_backward_pass))
            if is_filler:
                learning = [layer for layer in self._synced if layer.training]
                stack.enter_context(wrapped_forwards(learning, _without_filler))
            yield


def _without_filler(
    _: nn.Module, forward: Callable[..., Any], x: torch.Tensor, /, *given: Any, **named: Any
) -> Any:
    return batchnorm.without_filler(lambda rows: forward(rows, *given, **named), x)


def _with_backward_pass(
    layer: nn.Module, forward: Callable[..., Any], /, *given: Any, **named: Any
) -> Any:
    """cuDNN has no backward pass for a recurrent layer in evaluation mode. torch's kernels have."""
    if layer.training or not torch.is_grad_enabled():
        return forward(*given, **named)
    cudnn = torch.backends.cudnn
    with ExitStack() as stack:
        stack.callback(partial(setattr, cudnn, "enabled", cudnn.enabled))
        cudnn.enabled = False
        return forward(*given, **named)
