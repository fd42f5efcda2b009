"""Keep an optimizer in step with parameters that change, and save it by their names."""

import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from cltoolkit.base.errors import InputError
from cltoolkit.models.heads import overlaid
from cltoolkit.parallel import sharded

Named = Mapping[str, nn.Parameter]

# These choose a kernel, and may change on a resume.
FREE_KEYS = ("fused", "foreach", "capturable")
# torch's schedulers add these to a group.
SCHEDULERS_KEYS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum")
_LISTS = ("params", "param_names")


def members(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a parameter group, without its parameters."""
    own = {key: value for key, value in group.items() if key not in _LISTS}
    return {key: v.clone() if isinstance(v, torch.Tensor) else v for key, v in own.items()}


def set_settings(group: dict[str, Any], settings: Mapping[str, Any]) -> None:
    """A scheduler's own key is removed if its value is None."""
    group.update(settings)
    for key in SCHEDULERS_KEYS:
        if key in settings and settings[key] is None:
            del group[key]


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def follow(
    optimizer: Optimizer, before: Named, after: Named, own_groups: Mapping[str, dict[str, Any]]
) -> None:
    """New parameters join, replaced ones keep their place and state, and removed ones leave.

    `own_groups` has the settings for new parameters whose names start with each key.
    """
    old_names = {parameter: name for name, parameter in before.items()}
    present = set(after.values())
    held = set(members(optimizer))
    new = {n: p for n, p in after.items() if p not in old_names and p not in held}
    if needs_closure(optimizer) and (new or not held <= present):
        raise InputError(
            f"{type(optimizer).__name__} cannot follow a model whose parameters change. Give the "
            "model all its layers and classes at the start, or use another optimizer."
        )
    for group in optimizer.param_groups:
        staying = []
        for old in group["params"]:
            name = old_names.get(old, "")
            if old in present:
                staying.append(old)
            elif name in new:
                staying.append(new.pop(name))
                _carry_state(optimizer, group, old, staying[-1])
            else:
                optimizer.state.pop(old, None)
        group["params"] = staying
    # What replaces a parameter that the user left out is left out too.
    joining = {n: p for n, p in new.items() if n not in before or before[n] in held | present}
    _join(optimizer, joining, after, own_groups)
    name_members(optimizer, after)


def _join(
    optimizer: Optimizer, new: Named, named: Named, own_groups: Mapping[str, dict[str, Any]]
) -> None:
    waiting = dict(new)
    for prefix, settings in own_groups.items():
        _add_group(optimizer, [waiting.pop(name) for name in below(prefix, waiting)], settings)
    for name, parameter in waiting.items():
        _nearest_group(optimizer, name, parameter, named)["params"].append(parameter)
    joined = set(new.values())
    for group in optimizer.param_groups:
        for parameter in (member for member in group["params"] if member in joined):
            if state := _new_state(optimizer, group, parameter, after_a_step=False):
                optimizer.state[parameter] = state


def separate_kernels(optimizer: Optimizer) -> None:
    """One kernel cannot update sharded weights together with whole ones."""
    for group in optimizer.param_groups:
        if len(set(map(sharded.is_shard, group["params"]))) > 1:
            group.update({key: False for key in ("fused", "foreach") if key in group})


def below(prefix: str, named: Named) -> Named:
    return {name: p for name, p in named.items() if f"{name}.".startswith(f"{prefix}.")}


def set_apart(optimizer: Optimizer, own: set[nn.Parameter], settings: dict[str, Any]) -> None:
    """Give `settings` to those of `own` that it holds, and to no other parameter."""
    moving = []
    for group in optimizer.param_groups:
        if group["params"] and own.issuperset(group["params"]):
            group.update(settings)
        else:
            moving += [parameter for parameter in group["params"] if parameter in own]
            group["params"] = [parameter for parameter in group["params"] if parameter not in own]
    _add_group(optimizer, moving, settings)


def _add_group(optimizer: Optimizer, own: list[nn.Parameter], settings: dict[str, Any]) -> None:
    if own:
        first = optimizer.param_groups[0]
        inherited = {k: v for k, v in settings_of(first).items() if k != "initial_lr"}
        optimizer.param_groups.append(inherited | settings | {"params": own})


def _nearest_group(
    optimizer: Optimizer, name: str, parameter: nn.Parameter, named: Named
) -> dict[str, Any]:
    """That of the parameter which shares most of its path, and then is a matrix or not as it is."""
    if len(optimizer.param_groups) == 1:
        return optimizer.param_groups[0]
    names = {other: own for own, other in named.items()}

    def nearness(other: nn.Parameter) -> tuple[int, bool]:
        pairs = zip(names[other].split(".")[:-1], name.split(".")[:-1], strict=False)
        shared = list(takewhile(lambda pair: pair[0] == pair[1], pairs))
        return len(shared), (other.ndim > 1) == (parameter.ndim > 1)

    return max(
        optimizer.param_groups,
        key=lambda group: max(map(nearness, group["params"]), default=(-1, False)),
    )


def name_members(optimizer: Optimizer, named: Named) -> None:
    if any("param_names" in group for group in optimizer.param_groups):
        names = {parameter: name for name, parameter in named.items()}
        for group in optimizer.param_groups:
            group["param_names"] = [names[parameter] for parameter in group["params"]]


def _carry_state(
    optimizer: Optimizer, group: dict[str, Any], old: nn.Parameter, new: nn.Parameter
) -> None:
    state = optimizer.state.pop(old, {})
    if state and old.ndim == new.ndim:
        optimizer.state[new] = resized_state(optimizer, group, state, old.shape, new)


def resized_state(
    optimizer: Optimizer,
    group: dict[str, Any],
    state: dict[str, Any],
    old_shape: torch.Size,
    new: nn.Parameter,
) -> dict[str, Any]:
    """The weights that were there keep their state. Those gained start as a new parameter's."""
    if old_shape == new.shape:
        return state
    fresh = _new_state(optimizer, group, new, after_a_step=True)
    resized = {}
    for key, value in state.items():
        if not isinstance(value, torch.Tensor) or value.ndim == 0:
            resized[key] = value
        elif key in fresh or value.shape == old_shape:
            start = fresh[key] if key in fresh else torch.zeros_like(new, dtype=value.dtype)
            resized[key] = overlaid(start, value)
        else:
            raise InputError(
                f"A layer has grown, and {type(optimizer).__name__}'s {key} cannot grow with it. "
                "Give the model all its classes at the start, or set train.reset_optimizer."
            )
    return resized


def _new_state(
    optimizer: Optimizer, group: dict[str, Any], parameter: nn.Parameter, after_a_step: bool
) -> dict[str, Any]:
    """What one of torch's optimizers keeps for such a parameter, found on one that is all zeros."""
    kinds = (kind for kind in type(optimizer).__mro__ if kind.__module__.startswith("torch.optim"))
    kind = next(kinds, Optimizer)
    if kind in (Optimizer, torch.optim.SparseAdam) or not parameter.is_floating_point():
        return {}
    if not after_a_step and kind is not torch.optim.Adagrad:  # the others start with no state
        return {}
    probe = nn.Parameter(torch.zeros_like(parameter))
    taken = inspect.signature(kind).parameters
    twin = kind(
        [probe], **{key: value for key, value in group.items() if key in taken and key != "params"}
    )
    if after_a_step:
        probe.grad = torch.zeros_like(probe)
        twin.step()
    return dict(twin.state[probe])


def state_by_name(optimizer: Optimizer, named: Named) -> dict[str, Any]:
    """torch's own function for this takes a step with an optimizer that has no state yet."""
    names = _member_names(optimizer, named)
    state = optimizer.state_dict()["state"]
    return {names[key] if isinstance(key, int) else key: value for key, value in state.items()}


def state_dict(optimizer: Optimizer, named: Named) -> dict[str, Any]:
    names = {parameter: name for name, parameter in named.items()}
    own = optimizer.state_dict()
    return {
        "state": state_by_name(optimizer, named),
        "groups": [
            settings_of(group) | {"params": [names[parameter] for parameter in group["params"]]}
            for group in optimizer.param_groups
        ],
        "rest": {key: value for key, value in own.items() if key not in ("state", "param_groups")},
        "attributes": {
            key: value
            for key, value in vars(optimizer).items()
            if isinstance(value, int | float | torch.Tensor) and not _is_torchs(key)
        },
    }


def _is_torchs(attribute: str) -> bool:
    return attribute.startswith(("_opt_", "_step_supports", "_warned", "_need_", "_numel"))


def load_groups(optimizer: Optimizer, named: Named, saved: Sequence[Mapping[str, Any]]) -> None:
    """Give the optimizer the saved groups, with their members and settings."""
    kernels = {k: v for k, v in optimizer.param_groups[0].items() if k in FREE_KEYS}
    has_names = "param_names" in optimizer.param_groups[0]
    del optimizer.param_groups[len(saved) :]
    for number, settings in enumerate(saved):
        if number == len(optimizer.param_groups):
            optimizer.param_groups.append(dict(kernels))
        group = optimizer.param_groups[number]
        fixed = {*FREE_KEYS, *(key for key, value in group.items() if callable(value))}
        group.update({key: value for key, value in settings.items() if key not in fixed})
        group["params"] = [named[name] for name in settings["params"]]
        group.update({"param_names": list(settings["params"])} if has_names else {})


def load_group_state(
    optimizer: Optimizer,
    named: Named,
    saved: Sequence[Mapping[str, Any]],
    new_settings: Collection[str],
) -> None:
    """Keep the optimizer's own groups, and load each key that the program does not decide.

    It decides those that it sets otherwise than it did, and those that differ between its groups.
    """
    groups = optimizer.param_groups
    first = settings_of(groups[0])
    uneven = {key for key in first for group in groups if repr(group.get(key)) != repr(first[key])}
    own = {*_LISTS, *FREE_KEYS, *SCHEDULERS_KEYS, *new_settings, *uneven}
    saved_for = {named[name]: settings for settings in saved for name in settings["params"]}
    for group in groups:
        settings = next((saved_for[p] for p in group["params"] if p in saved_for), {})
        state = {k: v for k, v in settings.items() if k not in own and not callable(group.get(k))}
        group.update(state)


@contextmanager
def following_names(optimizer: Optimizer, model: nn.Module) -> Iterator[None]:
    """Let the block replace all of the model's weights. The optimizer holds none meanwhile."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    groups = [[names[id(p)] for p in group.pop("params")] for group in optimizer.param_groups]
    state = {names[id(parameter)]: own for parameter, own in optimizer.state.items()}
    optimizer.state.clear()
    yield
    named = dict(model.named_parameters())
    for group, own_names in zip(optimizer.param_groups, groups, strict=True):
        group["params"] = [named[name] for name in own_names]
    separate_kernels(optimizer)
    load_by_name(optimizer, named, state, {})


def load_by_name(
    optimizer: Optimizer, named: Named, state: Mapping[str, Any], rest: Mapping[str, Any]
) -> None:
    """Load a copy of `state`, on each parameter's device and in its memory layout."""
    numbers = {name: number for number, name in enumerate(_member_names(optimizer, named))}
    numbered = {
        numbers.get(name, name): dict(values) if name in numbers else values
        for name, values in state.items()
        if name in numbers or name not in named  # a weight may have left the optimizer
    }
    for name in state.keys() & named.keys() & numbers.keys():  # or torch would move them whole
        own = numbered[numbers[name]]
        own.update({key: sharded.like(value, named[name]) for key, value in own.items()})
    separate_kernels(optimizer)
    groups = optimizer.param_groups
    optimizer.state.clear()
    optimizer.load_state_dict(optimizer.state_dict() | dict(rest) | {"state": numbered})
    # torch makes new groups, but a strategy may hold one, to set its rate.
    for group, loaded in zip(groups, optimizer.param_groups, strict=True):
        group.update(loaded)
    optimizer.param_groups = groups
    for group in groups:
        counts_on_device = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            values = optimizer.state.get(parameter, {})
            for key, value in values.items():
                if key == "step" and isinstance(value, torch.Tensor):
                    values[key] = value.to(parameter.device if counts_on_device else "cpu").clone()
                elif isinstance(value, torch.Tensor) and value.shape == parameter.shape:
                    # Fused kernels walk raw memory.
                    room = torch.empty_like(parameter, dtype=value.dtype)
                    values[key] = room.copy_(value)
    start_fused_momentum(optimizer)


def start_fused_momentum(optimizer: Optimizer) -> None:
    """Fused SGD leaves it uninitialised if fp16 overflows at once, or if a layer joins later."""
    for group in optimizer.param_groups:
        if group.get("fused") and group.get("momentum") and not group["dampening"]:
            for parameter in group["params"]:
                if parameter.requires_grad and not optimizer.state.get(parameter):
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _member_names(optimizer: Optimizer, named: Named) -> list[str]:
    names = {parameter: name for name, parameter in named.items()}
    return [names[parameter] for parameter in members(optimizer)]
