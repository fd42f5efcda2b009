"""Working on an optimizer's state: by parameter name, across devices, and as heads grow."""

import math
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from cltoolkit.base.options import TrainOptions

STEP_DECAYS = (0.7, 0.9)  # the "step" schedule divides by 10 at these shares of an experience


def rate_factor(options: TrainOptions, step: int, steps: int) -> float:
    """The multiple of the learning rate at `step` of an experience's `steps`."""
    if step < options.warmup_steps:
        return (step + 1) / options.warmup_steps
    done = (step - options.warmup_steps) / (steps - options.warmup_steps)
    if options.schedule == "cosine":
        return (1 + math.cos(math.pi * done)) / 2
    if options.schedule == "step":
        return 0.1 ** sum(done >= share for share in STEP_DECAYS)
    return 1 - done if options.schedule == "linear" else 1


def state_by_name(optimizer: Optimizer, model: nn.Module) -> dict[str, Any]:
    names = _names(optimizer, model)
    return {names[number]: state for number, state in optimizer.state_dict()["state"].items()}


def load_by_name(optimizer: Optimizer, model: nn.Module, state: dict[str, Any]) -> None:
    """Load a copy of `state`, on each parameter's device and in its memory layout."""
    numbers = {name: number for number, name in enumerate(_names(optimizer, model))}
    numbered = {numbers[name]: dict(values) for name, values in state.items()}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": numbered})
    for group in optimizer.param_groups:
        counts_on_device = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            values = optimizer.state.get(parameter, {})
            for key, value in values.items():
                if key == "step" and isinstance(value, torch.Tensor):
                    values[key] = value.to(parameter.device if counts_on_device else "cpu").clone()
                elif _is_per_weight(value, parameter):  # fused kernels walk raw memory
                    values[key] = torch.empty_like(parameter).copy_(value)
            # Fused SGD leaves it uninitialised if fp16 overflows at once, or a layer thaws later.
            if group.get("fused") and group.get("momentum") and not (values or group["dampening"]):
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def replace_parameter(optimizer: Optimizer, old: nn.Parameter, new: nn.Parameter) -> None:
    """`new` is `old`, grown. The weights that it gained start with a state of zero."""
    for group in optimizer.param_groups:
        group["params"] = [new if p is old else p for p in group["params"]]
    for key, value in optimizer.state.pop(old, {}).items():
        optimizer.state[new][key] = padded(value, new) if _is_per_weight(value, old) else value


def padded(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`tensor` in a corner of zeros that have the shape of `like`."""
    if tensor.shape == like.shape:
        return tensor
    result = torch.zeros_like(like)
    result[tuple(map(slice, tensor.shape))] = tensor
    return result


def _names(optimizer: Optimizer, model: nn.Module) -> list[str]:
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [names[p] for group in optimizer.param_groups for p in group["params"]]


def _is_per_weight(value: Any, parameter: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and value.shape == parameter.shape
