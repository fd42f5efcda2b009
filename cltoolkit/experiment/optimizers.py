"""From a config to an optimizer and its scheduler."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from cltoolkit.base.errors import InputError, suggestion
from cltoolkit.experiment import imports
from cltoolkit.experiment.schema import (
    ModelPart,
    OptimizerSection,
    SchedulerSection,
    is_import_path,
)

# Arguments of schedulers that mean the length of the phase, unless the config sets them.
_LENGTHS = ("T_max", "total_steps", "total_iters", "num_training_steps", "steps")


def build_optimizer(section: OptimizerSection, model: nn.Module) -> torch.optim.Optimizer:
    if is_import_path(section.name):
        make = imports.load(section.name, "optimizer.name")
    else:
        classes = {n.lower(): v for n, v in vars(torch.optim).items() if isinstance(v, type)}
        make = classes[section.name]
    settings = section.model_dump(include={"lr", "momentum", "weight_decay"}, exclude_none=True)
    arguments = {key: _as_tuple(value) for key, value in section.args.items()}
    arguments[next(iter(inspect.signature(make).parameters))] = _groups(section, model)
    try:
        optimizer = imports.construct(
            make, "optimizer", settings, arguments, {"fused": section.fused}
        )
    except InputError:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{section.name} refuses the settings in [optimizer]: {error}") from None
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"optimizer.name is {section.name}, which must make a torch optimizer.")
    for path, part in (section.parts or {}).items():
        for key in part.model_dump(exclude_none=True).keys() - optimizer.defaults.keys():
            raise InputError(f"{section.name} has no {key}. Remove optimizer.parts.{path}.{key}.")
    return optimizer


def _as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _groups(section: OptimizerSection, model: nn.Module) -> list[dict[str, Any]]:
    """Return the groups: first the rest of the model, then `parts` in the config's order."""
    parts = section.parts or {}
    named = list(model.named_parameters())
    groups = []
    for path in (None, *parts):
        own = [(name, p) for name, p in named if _part_of(name, parts) == path]
        if path is not None and not own:
            raise _unknown_part(path, [name for name, _ in named])
        settings = {} if path is None else _settings_of(path, parts)
        if not section.spare_biases_and_norms:
            groups.append({"params": [p for _, p in own], **settings})
            continue
        # A head for each task has a row of biases for each.
        biases = {p for name, p in own if p.ndim < 2 or name.endswith("bias")}
        groups.append({"params": [p for _, p in own if p not in biases], **settings})
        groups.append(
            {"params": [p for _, p in own if p in biases], **settings, "weight_decay": 0.0}
        )
    return [group for group in groups if group["params"] or not parts]


def _is_inside(name: str, path: str) -> bool:
    return f"{name}.".startswith(f"{path}.")


def _part_of(name: str, paths: Iterable[str]) -> str | None:
    return max((path for path in paths if _is_inside(name, path)), key=len, default=None)


def _settings_of(path: str, parts: Mapping[str, ModelPart]) -> dict[str, Any]:
    """Return a part's settings, over those of the parts that hold it."""
    settings: dict[str, Any] = {}
    for outer in sorted(parts, key=len):
        if _is_inside(path, outer):
            settings |= parts[outer].model_dump(exclude_none=True)
    return settings


def _unknown_part(path: str, names: list[str]) -> InputError:
    if any(_is_inside(name, path) for name in names):
        return InputError(
            f"optimizer.parts.{path} sets nothing: each of its parameters is in a smaller part. "
            "Move its settings to those."
        )
    outer = path.rpartition(".")[0]
    while outer and not any(_is_inside(name, outer) for name in names):
        outer = outer.rpartition(".")[0]
    depth = outer.count(".") + 2 if outer else 1
    inside = (name for name in names if not outer or _is_inside(name, outer))
    choices = dict.fromkeys(".".join(name.split(".")[:depth]) for name in inside)
    return InputError(
        f"optimizer.parts names {path}, and the model has no such part with parameters. "
        f"{suggestion(path, choices)}"
    )


def build_scheduler(
    section: SchedulerSection, optimizer: torch.optim.Optimizer
) -> Callable[..., Any]:
    if is_import_path(section.name):
        make = imports.load(section.name, "scheduler.name")
    else:
        make = getattr(torch.optim.lr_scheduler, section.name)

    def by_step(optimizer: torch.optim.Optimizer, steps: int) -> Any:
        offered = dict.fromkeys(_LENGTHS, steps)
        arguments = section.args | {"optimizer": optimizer}
        try:
            return imports.construct(make, "scheduler", {}, arguments, offered)
        except InputError:
            raise
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{section.name} refuses the settings in [scheduler]: {error}"
            ) from None

    def by_epoch(optimizer: torch.optim.Optimizer, epochs: int) -> Any:
        return by_step(optimizer, epochs)

    groups = [{"params": [torch.zeros(1)]} for _ in optimizer.param_groups]
    by_step(torch.optim.SGD(groups, momentum=0.9), 100)  # mistakes show before any work
    return by_step if section.every == "step" else by_epoch
