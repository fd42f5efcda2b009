"""Assemble a run's identity: its objects' settings, the user's code, and what that code reads."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from cltoolkit.base import migrations
from cltoolkit.benchmarks.benchmark import Benchmark
from cltoolkit.checkpointing.attributes import attributes_of
from cltoolkit.parallel import sharded
from cltoolkit.recording.settings import ARGUMENT, BUILT, CODE, VALUE
from cltoolkit.strategies.base import Callback, not_saved_by
from cltoolkit.training.identity import code, objects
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
        self._scope = Scope(output, known, packages)
        self._describers = {name: self._of_owner(name, owner) for name, owner in owners.items()}
        self._describers["model"] = self._of_model(setup.model)
        self._describers["optimizer"] = self._of("optimizer", type(setup.optimizer))
        self._describers["objective"] = self._of("objective", setup.objective)
        self._describers["scheduler"] = self._of("scheduler", setup.scheduler)
        self._describers["collate_fn"] = self._of("collate_fn", setup.collate_fn)
        for name, metric in setup.metrics.items():
            self._describers[f"metrics.{name}"] = self._of(f"metrics.{name}", metric)
        self._settings = objects.of_setup(setup)

    def with_benchmark(self, benchmark: Benchmark) -> dict[str, Any]:
        """Return the whole identity, by keys that `Settings.with_built` takes."""
        describers = self._describers | {
            name: self._of(name, getattr(benchmark, name))
            for name in ("transform", "eval_transform")
        }
        found: dict[str, Any] = {migrations.IDENTITY_VERSION: 1}
        for name, describer in describers.items():
            fingerprint = code.of_code(describer.code, self._scope)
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
        for key, value in () if owner._has_trained else attributes_of(owner).items():
            is_setting = callable(value) or (is_users and _is_choice(value))
            if is_setting and key not in skipped:
                describer.add(f"{VALUE}{name}.{key}", value)
        return describer

    def _of_model(self, model: nn.Module) -> Describer:
        describer = Describer(self._scope)
        with sharded.as_plain(model):
            for path, layer in model.named_modules(prefix="model"):
                describer.note_code(type(layer))
                is_users = self._scope.is_users(type(layer).__module__)
                compared = objects.numbers_of(layer, "")
                for key, value in describer.settings_of(layer).items():
                    is_setting = is_users or key == "hooks" or callable(value) or _is_choice(value)
                    if is_setting and f".{key}" not in compared:
                        describer.add(f"{VALUE}{path}.{key}", value)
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


def _is_choice(value: Any) -> bool:
    """Return whether an attribute is a word, or a list of words and numbers, as settings are."""
    if isinstance(value, list | tuple):
        return bool(value) and all(
            isinstance(part, int | float) or _is_choice(part) for part in value
        )
    return isinstance(value, str) and value.replace("-", "_").isidentifier()


def _below(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}{key}": value for key, value in values.items()}
