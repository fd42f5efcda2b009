"""One module that holds all that trains: the model, and what strategies attach."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from cltoolkit.base.errors import InputError


class Trained(nn.Module):
    """Its forward pass calls the loss, so DDP serves a loss that uses any layer in any way."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.attached = nn.Module()

    def forward(self, work: Callable[[], torch.Tensor]) -> torch.Tensor:
        return work()

    def by_name(self) -> dict[str, nn.Parameter]:
        """The model's parameters have their own names, since strategies' stored state uses them."""
        return {name.removeprefix("model."): p for name, p in self.named_parameters()}


class Layers:
    """The layers of a module at one time. Asking whether they have changed is cheap."""

    def __init__(self, root: nn.Module) -> None:
        self._modules = list(root.modules())
        self._parameters = list(root.parameters())
        self._members = self._listed()  # held, so that no id is used again
        self._ids = list(map(id, self._members))
        self._trains = [parameter.requires_grad for parameter in self._parameters]

    def _listed(self) -> list[Any]:
        members: list[Any] = []
        for module in self._modules:
            members += module._modules.values()
            members += module._parameters.values()
        return members

    def have_changed(self) -> bool:
        trains = [parameter.requires_grad for parameter in self._parameters]
        return trains != self._trains or list(map(id, self._listed())) != self._ids


def modes_of(root: nn.Module) -> dict[nn.Module, bool]:
    return {module: module.training for module in root.modules()}


def set_modes(modes: dict[nn.Module, bool]) -> None:
    for module, is_training in modes.items():
        module.training = is_training


def switch_modes(modes: dict[nn.Module, bool]) -> None:
    """As `set_modes`, but through `train`, in which a layer may act: loralib's unmerge there."""
    for module, is_training in modes.items():  # parents come first
        if module.training != is_training:
            module.train(is_training)
    set_modes(modes)


@contextmanager
def evaluating(root: nn.Module) -> Iterator[dict[nn.Module, bool]]:
    """Evaluation mode, after which each module is as it was. It yields those modes."""
    modes = modes_of(root)
    root.eval()
    try:
        with torch.no_grad():
            yield modes
    finally:
        switch_modes(modes)


def start_training_mode(model: nn.Module) -> None:
    """A mix of modes is the user's choice, and stays.

    A model that is all in evaluation mode is taken to be fresh from `from_pretrained`. Its parts
    that have no weight to train stay as they are.
    """
    before = modes_of(model)
    model.train()  # a model's own `train` may keep some layers in evaluation mode
    if any(before.values()):
        switch_modes({module: module.training and was for module, was in before.items()})
        return
    for module in model.modules():
        own = list(module.parameters())
        if own and not any(parameter.requires_grad for parameter in own):
            switch_modes(dict.fromkeys(module.modules(), False))


def outside_of(
    trained: Trained, parts: nn.Module | Iterable[nn.Module | nn.Parameter]
) -> tuple[list[str], list[str]]:
    """The names of the parameters that train, and of the modules in training mode, elsewhere."""
    own = {id(member) for member in (*trained.modules(), *trained.parameters())}
    inside: set[int] = set()
    for part in [parts] if isinstance(parts, nn.Module | nn.Parameter) else parts:
        if id(part) not in own:
            raise InputError(
                f"A phase's `trains` has a {type(part).__name__} that is neither the model's nor "
                "attached. List modules or parameters, such as [context.model.head]."
            )
        members = [*part.modules(), *part.parameters()] if isinstance(part, nn.Module) else [part]
        inside.update(map(id, members))
    parameters = [
        name
        for name, parameter in trained.named_parameters()
        if parameter.requires_grad and id(parameter) not in inside
    ]
    modules = [
        name
        for name, module in trained.named_modules()
        if module.training and inside.isdisjoint(map(id, (module, *module.parameters())))
    ]
    return parameters, modules
