"""Assemble a run's identity: its objects' settings, the user's code, and what that code reads."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from cltoolkit.base import migrations
from cltoolkit.benchmarks.benchmark import Benchmark
from cltoolkit.checkpointing.attributes import attributes_of
from cltoolkit.parallel import sharded
from cltoolkit.recording.differences import ARGUMENT, BUILT, CODE, VALUE
from cltoolkit.strategies.base import Callback, not_saved_by
from cltoolkit.training.identity import code, first_weights, objects
from cltoolkit.training.identity.values import Describer, Scope
from cltoolkit.training.setup import Setup


class Identity:
    """Make it before training changes the objects. Code is read again at each `fit`."""

    def __init__(self, setup: Setup, output: Path | None) -> None:
        owners = dict(_owners_in(setup))
        known = {id(layer): "in the model" for layer in setup.model.modules()}
        known |= {id(owner): name for name, owner in owners.items()}
        known[id(setup.optimizer)] = "the optimizer"
        self._held = [*setup.model.modules(), *owners.values()]  # so that no id is used again
        kinds = [type(part) for part in (*owners.values(), setup.objective)]
        packages = {kind.__module__.partition(".")[0] for kind in kinds}
        ignored = {name for owner in owners.values() for name in not_saved_by(owner)}
        self._scope = Scope(output, known, packages, ignored)
        self._describers = {name: self._of_owner(name, owner) for name, owner in owners.items()}
        self._describers["model"] = self._of_model(setup.model)
        self._describers["optimizer"] = self._of("optimizer", type(setup.optimizer))
        self._describers["step hooks"] = self._of(
            "step hooks", _users_hooks(setup.optimizer, self._scope)
        )
        self._describers["objective"] = self._of("objective", setup.objective)
        self._describers["scheduler"] = self._of("scheduler", setup.scheduler)
        self._describers["collate_fn"] = self._of("collate_fn", setup.collate_fn)
        for name, metric in setup.metrics.items():
            self._describers[f"metrics.{name}"] = self._of(f"metrics.{name}", metric)
        self._settings = objects.of_setup(setup)
        self._first_weights = first_weights.of("the model", setup.model)
        for name, owner in owners.items():
            for key, value in attributes_of(owner).items():
                is_new = not owner._has_trained and key not in ignored
                if is_new and isinstance(value, nn.Module | torch.Tensor):
                    self._first_weights |= first_weights.of(f"{name}.{key}", value)

    def with_benchmark(self, benchmark: Benchmark) -> dict[str, Any]:
        """Return the whole identity, by keys that `Settings.with_built` takes."""
        describers = self._describers | {
            name: self._of(name, getattr(benchmark, name))
            for name in ("transform", "eval_transform")
        }
        found: dict[str, Any] = {migrations.IDENTITY_VERSION: 1} | self._first_weights
        scope = replace(self._scope, is_untouched=not first_weights.has_any_been_used())
        for name, describer in describers.items():
            fingerprint = code.of_code(describer.code, scope)
            found |= describer.found
            found |= _below(f"{CODE}{name}: ", fingerprint.code)
            found |= _below(f"{VALUE}{name}: ", fingerprint.values)
        details = {key.removeprefix(BUILT): value for key, value in found.items()}
        return self._settings | objects.of_benchmark(benchmark) | details

    def _of(self, name: str, value: Any) -> Describer:
        describer = Describer(self._scope)
        describer.add(f"{VALUE}{name}", value)
        return describer

    def _of_owner(self, name: str, owner: Callback) -> Describer:
        describer = Describer(self._scope)
        describer.note_code(type(owner))
        is_users = self._scope.is_users(type(owner).__module__)
        skipped = not_saved_by(owner)
        for key, value in owner._arguments.items():
            if key not in skipped and not isinstance(value, str | int | float | None):
                describer.add(f"{ARGUMENT}{name}.{key}", value)
        if owner._has_trained:
            return describer
        own = {key: value for key, value in attributes_of(owner).items() if key not in skipped}
        for key, value in own.items():
            if callable(value) or (is_users and _is_choice(value)):
                describer.add(f"{VALUE}{name}.{key}", value)
        describer.found[f"{VALUE}what is set on {name}"] = _set_by_user(owner, own, self._scope)
        return describer

    def _of_model(self, model: nn.Module) -> Describer:
        describer = Describer(self._scope)
        set_by_user = []
        with sharded.as_plain(model):
            for path, layer in model.named_modules(prefix="model"):
                describer.note_code(type(layer))
                is_users = self._scope.is_users(type(layer).__module__)
                compared = objects.numbers_of(layer, "")
                own = describer.attributes_of(layer)
                set_by_user += [f"{path}.{key}" for key in _set_by_user(layer, own, self._scope)]
                for key, value in own.items():
                    is_setting = is_users or key == "hooks" or callable(value) or _is_choice(value)
                    if is_setting and f".{key}" not in compared:
                        describer.add(f"{VALUE}{path}.{key}", value)
        if not first_weights.is_used(model):
            describer.found[f"{VALUE}what is set on the model"] = set_by_user
        return describer


def _owners_in(setup: Setup) -> Iterator[tuple[str, Callback]]:
    """Yield the strategy, the callbacks, and those that they hold, each with its name."""

    def with_inner(name: str, owner: Callback) -> Iterator[tuple[str, Callback]]:
        if not any(owner is other for other in seen):
            seen.append(owner)
            yield name, owner
            for key, value in (attributes_of(owner) | owner._arguments).items():
                if isinstance(value, Callback):
                    yield from with_inner(f"{name}.{key}", value)

    seen: list[Callback] = []
    yield from with_inner("strategy", setup.strategy)
    for number, callback in enumerate(setup.callbacks):
        yield from with_inner(f"callback_{number}", callback)


def _set_by_user(holder: Any, attributes: Mapping[str, Any], scope: Scope) -> list[str]:
    """Name the attributes whose coming or going is an edit, and no new release of a library.

    Those are the user's hooks and functions, and values for which the user's class has a default.
    """
    theirs = [base for base in type(holder).__mro__ if scope.is_users(base.__module__)]

    def counts(name: str, value: Any) -> bool:
        if name == "hooks" and isinstance(holder, nn.Module):
            return any(_is_users_function(hook, scope) for hook in value)
        is_function = isinstance(value, FunctionType | MethodType | partial)
        return (is_function and _is_users_function(value, scope)) or _has_default(name, theirs)

    return sorted(name for name, value in attributes.items() if counts(name, value))


def _is_users_function(function: Any, scope: Scope) -> bool:
    return scope.is_users(getattr(getattr(function, "func", function), "__module__", "torch"))


def _has_default(name: str, classes: list[type]) -> bool:
    """Return whether a class has this member, or a method that passes its name to `getattr`."""
    members = (member for kind in classes for member in vars(kind).values())
    is_named = any(isinstance(m, FunctionType) and name in m.__code__.co_consts for m in members)
    return is_named or any(name in vars(kind) for kind in classes)


def _users_hooks(optimizer: Optimizer, scope: Scope) -> list[Any]:
    tables = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return [hook for table in tables for hook in table.values() if _is_users_function(hook, scope)]


def _is_choice(value: Any) -> bool:
    """Return whether an attribute is a word, or a list or dict of words and numbers."""
    if isinstance(value, dict):
        return not value or _is_choice(list(value.values()))
    if isinstance(value, list | tuple):
        return bool(value) and all(
            isinstance(part, int | float) or _is_choice(part) for part in value
        )
    return isinstance(value, str) and value.replace("-", "_").isidentifier()


def _below(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}{key}": value for key, value in values.items()}
