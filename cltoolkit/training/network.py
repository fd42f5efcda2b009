"""Runs any model the same way: with task labels if it takes them, and on any number of rows."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from cltoolkit.base.errors import InputError
from cltoolkit.models.heads import Head

DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Network:
    def __init__(self, model: nn.Module, device: torch.device, precision: str) -> None:
        self.model, self._device, self._precision = model, device, precision
        self._takes_task = "task" in inspect.signature(model.forward).parameters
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
        """What the model's last linear layer takes."""
        layers = [module for module in self.model.modules() if isinstance(module, Head | nn.Linear)]
        if not layers:
            raise InputError(
                "This strategy needs features, so the model must end in a linear layer."
            )
        taken: list[torch.Tensor] = []
        with layers[-1].register_forward_pre_hook(lambda _, inputs: taken.append(inputs[0])):
            self.logits(x, task, through)
        return taken[-1][: len(x)].float()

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
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module, training in modes:
                module.training = training

    def frozen(self) -> "FrozenModel":
        model = copy.deepcopy(self.model).eval().requires_grad_(False)
        return FrozenModel(model, self._device, self._precision)


class FrozenModel(Network):
    def __call__(self, x: torch.Tensor, task: torch.Tensor | None = None) -> torch.Tensor:
        return self.logits(x, task)
