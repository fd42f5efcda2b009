"""Runs any model the same way: with task labels if it takes them, and on any number of rows."""

import copy
import inspect
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from cltoolkit import distributed
from cltoolkit.base.errors import InputError
from cltoolkit.models.heads import Head

DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Network:
    def __init__(self, model: nn.Module, device: torch.device, precision: str) -> None:
        self.model, self._device, self._precision = model, device, precision
        self._takes_task = "task" in inspect.signature(model.forward).parameters
        self._paused_modes: dict[str, bool] | None = None
        self._batchnorms = [module for module in model.modules() if isinstance(module, _BatchNorm)]

    def logits(
        self, x: Any, task: torch.Tensor | None, through: Callable[..., Any] | None = None
    ) -> Any:
        """The model's output in float32. `through` is a wrapper to call in its place."""
        rows, dtype = len(x), DTYPES[self._precision]
        if rows == 0:  # a row of weight zero keeps this rank in step with the others
            x = x.new_zeros(1, *x.shape[1:])
            task = None if task is None else task.new_zeros(1)
        arguments = {"task": task} if self._takes_task else {}
        with (
            torch.autocast(self._device.type, dtype) if dtype else nullcontext(),
            self._running_statistics() if rows < 2 else nullcontext(),
        ):
            logits = (self.model if through is None else through)(x, **arguments)
        if not isinstance(logits, torch.Tensor):
            raise InputError(f"The model returns a {type(logits).__name__}. It must return logits.")
        logits = logits.float() if dtype else logits
        return logits if rows else logits[:0]

    def features(
        self, x: Any, task: torch.Tensor | None, through: Callable[..., Any] | None = None
    ) -> Any:
        """What the last linear layer to run takes."""
        layers = [module for module in self.model.modules() if isinstance(module, Head | nn.Linear)]
        if not layers:
            raise InputError(
                "This strategy needs features, so the model must end in a linear layer."
            )
        taken: deque[torch.Tensor] = deque(maxlen=1)
        with ExitStack() as hooks:
            for layer in layers:
                hooks.push(layer.register_forward_pre_hook(lambda _, given: taken.append(given[0])))
            self.logits(x, task, through)
        return taken[0][: len(x)].float()

    @contextmanager
    def _running_statistics(self) -> Iterator[None]:
        """One row has no batch statistics, and must not spoil the running ones."""
        paused = [m for m in self._batchnorms if m.training and not isinstance(m, nn.SyncBatchNorm)]
        for module in paused:
            module.training = False
        try:
            yield
        finally:
            for module in paused:
                module.training = True

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode, after which each module is as it was."""
        modes = self._paused_modes = self.modes()
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self._paused_modes = None
            self.set_modes(modes)

    def modes(self) -> dict[str, bool]:
        """Whether each module is in training mode, when no evaluation is under way."""
        return self._paused_modes or {
            n: module.training for n, module in self.model.named_modules()
        }

    def set_modes(self, modes: dict[str, bool]) -> None:
        for name, module in self.model.named_modules():
            module.training = modes.get(name, module.training)

    def averaged_buffers(self) -> dict[str, torch.Tensor]:
        """BatchNorm's statistics, averaged over ranks. In float64, so a second average is exact."""
        if not distributed.has_peers():
            return {}
        named = self.model.named_buffers()
        own = {name: b for name, b in named if name.endswith(("running_mean", "running_var"))}
        if not own:
            return {}
        flat = distributed.total(torch.cat([buffer.flatten() for buffer in own.values()]).double())
        pieces = (flat / distributed.world_size()).split([b.numel() for b in own.values()])
        return {n: p.view_as(own[n]).to(own[n].dtype) for n, p in zip(own, pieces, strict=True)}

    @torch.no_grad()
    def load_buffers(self, buffers: dict[str, torch.Tensor]) -> None:
        for name, value in buffers.items():
            self.model.get_buffer(name).copy_(value)

    def share_statistics(self) -> None:
        self.load_buffers(self.averaged_buffers())

    def frozen(self) -> "FrozenModel":
        model = copy.deepcopy(self.model).eval().requires_grad_(False)
        return FrozenModel(model, self._device, self._precision)


class FrozenModel(Network):
    def __call__(self, x: torch.Tensor, task: torch.Tensor | None = None) -> torch.Tensor:
        return self.logits(x, task)
