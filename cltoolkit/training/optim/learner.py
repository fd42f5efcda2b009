"""Hold all that trains, with its optimizer and precision, on this rank."""

import copy
import itertools
from collections.abc import Collection, Container, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from cltoolkit import distributed
from cltoolkit.base.errors import InputError, suggestion
from cltoolkit.base.keys import key_of
from cltoolkit.base.options import TrainOptions
from cltoolkit.checkpointing.devices import Placer
from cltoolkit.checkpointing.state import State
from cltoolkit.checkpointing.values import Packed, Unpacker, packed_state
from cltoolkit.models.heads import Head
from cltoolkit.parallel import replicated, sharded
from cltoolkit.parallel.base import Parallelism
from cltoolkit.strategies.rows import Tensors
from cltoolkit.training.labels import SeenLabels
from cltoolkit.training.optim import optimizers
from cltoolkit.training.optim.special_layers import SpecialLayers
from cltoolkit.training.optim.trained import (
    Layers,
    Trained,
    outside_of,
    start_training_mode,
    switch_modes,
)


class Learner:
    """Keep the optimizer, the device and DDP in step with a model that hooks may change."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        options: TrainOptions,
        parallelism: Parallelism,
        labels: SeenLabels,
        seed: int,
    ) -> None:
        self.trained = Trained(model)
        self.model = model
        self.optimizer = optimizer
        self.options = options
        self.parallelism = parallelism
        self.device = parallelism.device
        self._labels = labels
        self._seed = seed
        self.revision = 0  # counts the changes to what trains
        self.thawed_outside: dict[str, nn.Parameter] = {}  # of the optimizer
        self._attached: dict[str, dict[str, Any]] = {}  # the optimizer settings of attached modules
        self._own_groups: dict[str, dict[str, Any]] = {}  # those of them that have yet to join it
        self._held_back: tuple[list[str], list[str]] = [], []  # parameters and modules
        start_training_mode(model)
        self.place()
        tensors = itertools.chain(model.parameters(), model.buffers())
        distributed.broadcast(itertools.filterfalse(sharded.is_shard, tensors))
        self._list_parameters()
        self._first_shapes = {name: parameter.shape for name, parameter in self._known.items()}
        self._first_state = copy.deepcopy(optimizers.state_by_name(optimizer, self._known))
        self.reset_optimizer()

    def place(self) -> None:
        """Put any new layers where the others are."""
        self.parallelism.place(self.trained)

    def _list_parameters(self) -> None:
        self.parallelism.require_own_weights()
        self._known = self.trained.by_name()
        self._layers = Layers(self.trained)
        self.special_layers = SpecialLayers(self.trained, self.options)
        self._trainable = _trainable(self._known)
        self.revision += 1

    @property
    def has_changed(self) -> bool:
        return self._layers.have_changed()

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        """Those that train now, also in the middle of a hook that changes them."""
        return _trainable(self.trained.by_name()) if self.has_changed else self._trainable

    @property
    def heads(self) -> list[Head]:
        return [module for module in self.trained.modules() if isinstance(module, Head)]

    def follow(self) -> None:
        """Catch up with what has been added, replaced, removed, frozen or thawed."""
        if not self.has_changed:
            return
        self.place()
        before = self._known
        was_trainable = set(self._trainable.values())
        self._list_parameters()
        replicated.require_same_layers(self._known)
        old = set(before.values())
        distributed.broadcast(p for p in self._known.values() if p not in old)
        optimizers.follow(self.optimizer, before, self._known, self._own_groups)
        optimizers.separate_kernels(self.optimizer)
        optimizers.start_fused_momentum(self.optimizer)
        self._forget_joined_groups()
        held = set(optimizers.members(self.optimizer))
        for name, parameter in self._known.items():
            if not parameter.requires_grad:
                parameter.grad = None  # or the optimizer would go on applying it
            elif parameter in old and parameter not in held | was_trainable:
                self.thawed_outside[name] = parameter

    def _forget_joined_groups(self) -> None:
        """A container that was attached empty keeps its settings for what is put into it."""
        for prefix in list(self._own_groups):
            if optimizers.below(prefix, self._known):
                del self._own_groups[prefix]

    @contextmanager
    def changing(self, hook: str) -> Iterator[None]:
        """Around users' hooks, which may do anything to the model, so long as all ranks do."""
        yield
        replicated.require_same_layers(self.trained.by_name())
        self.follow()
        replicated.require_same_weights(self._known, after=hook)

    def attach(self, name: str, part: nn.Module | nn.Parameter, group: dict[str, Any]) -> None:
        if not isinstance(part, nn.Module | nn.Parameter) or not str(name).isidentifier():
            raise InputError(
                f'Attach a module or a parameter under a name, as in attach("projector", layer). '
                f"This was {name!r} and a {type(part).__name__}."
            )
        known = optimizers.settings_of(self.optimizer.param_groups[0])
        for key in group.keys() - known.keys():
            raise InputError(f"The optimizer has no setting {key}. {suggestion(key, known)}")
        setattr(self.trained.attached, name, part)
        if group:
            self._own_groups[f"attached.{name}"] = self._attached[f"attached.{name}"] = group
            earlier = optimizers.below(f"attached.{name}", self._known)
            optimizers.set_apart(self.optimizer, set(earlier.values()), group)
            optimizers.name_members(self.optimizer, self._known)
        self.place()

    def grow_heads(self, experience: int) -> None:
        """Give each head an output for every label that has been seen."""
        seed = key_of("head", self._seed, experience)
        for head in self.heads:
            head.grow(self._labels.outputs_needed, self._labels.tasks_needed, seed)

    def restart(self, weights: Tensors) -> None:
        self.optimizer.state.clear()  # it need not follow a head that shrinks
        sharded.load_weights(self.model, weights)

    def reset_optimizer(self) -> None:
        """Give it the state that it was handed over with, which is usually none."""
        self.follow()
        state = {}
        for group in self.optimizer.param_groups:
            own = set(group["params"])
            # In the same order on all ranks, since a sharded checkpoint matches tensors by it.
            for name, parameter in self._known.items():
                if name in self._first_state and parameter in own:
                    first = copy.deepcopy(self._first_state[name])
                    state[name] = optimizers.resized_state(
                        self.optimizer, group, first, self._first_shapes[name], parameter
                    )
        optimizers.load_by_name(self.optimizer, self._known, state, {})

    @contextmanager
    def training_only(
        self, parts: nn.Module | Iterable[nn.Module | nn.Parameter] | None
    ) -> Iterator[None]:
        """Freeze all but `parts`, and keep it in evaluation mode, until the block ends."""
        if parts is not None and not any(self._held_back):  # a checkpoint may have done it
            self._held_back = outside_of(self.trained, parts)
            self._set_held_back(False)
        try:
            yield
        finally:
            self._set_held_back(True)
            self._held_back = [], []

    def _set_held_back(self, is_on: bool) -> None:
        parameters, modules = map(set, self._held_back)
        for name, parameter in self.trained.named_parameters() if parameters else ():
            if name in parameters:
                parameter.requires_grad_(is_on)
        layers = self.trained.named_modules() if modules else ()
        switch_modes({m: is_on if name in modules else m.training for name, m in layers})

    def require_same_weights(self) -> None:
        """Check the ranks after an experience's steps. Each alone is too short for that."""
        self.follow()
        replicated.require_same_weights(self._known, after="the steps of an experience")

    def share_statistics(self) -> None:
        """Average BatchNorm's statistics over ranks."""
        replicated.share_statistics(self.trained)

    def has_finite_weights(self) -> bool:
        return self.parallelism.are_finite(list(self.parameters.values()))

    def state_dict(self) -> State:
        """Return all but the modules themselves."""
        self.follow()
        optimizer = optimizers.state_dict(self.optimizer, self._known)
        return {
            "optimizer": packed_state(optimizer | {"waiting": self._own_groups}, "the optimizer"),
            "attached": self._attached,
            "held_back": self._held_back,
        }

    @torch.no_grad()
    def load_state_dict(self, state: State) -> None:
        """Call it once the modules have their saved layers."""
        self.place()
        saved = _unpacked(state["optimizer"], self.trained.by_name(), Placer(self.device))
        self._attached = state["attached"] | self._attached
        new_settings = state.get("new_settings", ())
        groups = saved.get("groups", ())
        for group, before in zip(groups, state.get("unscheduled", ()), strict=False):
            optimizers.set_settings(group, before)
        if groups and not new_settings:
            self._list_parameters()
            self._own_groups = saved["waiting"]
            optimizers.load_groups(self.optimizer, self._known, groups)
        else:
            self._own_groups = dict(self._attached)
            self.follow()
            optimizers.load_group_state(self.optimizer, self._known, groups, new_settings)
        vars(self.optimizer).update(saved.get("attributes", {}))
        optimizers.load_by_name(self.optimizer, self._known, saved["state"], saved.get("rest", {}))
        self._held_back = state["held_back"]


def adapt_state(state: State, unscheduled: list[State], keys: Collection[str]) -> None:
    """Undo a schedule in a learner's state, and let the program's values of `keys` count."""
    state["unscheduled"] = unscheduled
    state["new_settings"] = keys


def _unpacked(packed: Packed, names: Container[str], place: Placer) -> State:
    """Unpack an optimizer. Each weight's own state stays on the host, until that is copied."""
    saved = Unpacker().unpack(packed, None, "the optimizer")
    by_weight = saved.pop("state")
    state = {key: own if key in names else place.tree(own) for key, own in by_weight.items()}
    return place.tree(saved) | {"state": state}


def _trainable(named: dict[str, nn.Parameter]) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in named.items() if parameter.requires_grad}
