"""Keep what a second call of `fit` needs to know about the user's objects before the first."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from cltoolkit.base.errors import InputError
from cltoolkit.checkpointing import initial_weights
from cltoolkit.checkpointing.attributes import held_by
from cltoolkit.checkpointing.initial_weights import InitialWeights
from cltoolkit.checkpointing.rewind import Rewind
from cltoolkit.parallel.base import Parallelism
from cltoolkit.strategies.base import Callback, members, not_saved_by
from cltoolkit.training.identity import first_weights
from cltoolkit.training.identity.objects import numbers_of
from cltoolkit.training.optim import optimizers
from cltoolkit.training.setup import Setup


class UserObjects:
    """The model, the optimizer, the strategy and the callbacks of one trainer."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._rewind: Rewind | None = None
        self._initial: InitialWeights | None = None
        self._settings: dict[str, Any] | None = None  # as the trainer last left them

    @property
    def are_untrained(self) -> bool:
        return self._rewind is None

    def initial_weights(self, parallelism: Parallelism) -> InitialWeights:
        """Call it before `prepare`, if at all."""
        if self._initial is None:
            self._initial = initial_weights.of(self._setup.model, parallelism.shard_count)
        return self._initial

    def prepare(self, parallelism: Parallelism, is_resumed: bool) -> None:
        """Shard the model. If a checkpoint is to be loaded, make all as a new process would."""
        setup = self._setup
        parallelism.shard(setup.model, optimizers.following_names(setup.optimizer, setup.model))
        if self._rewind is None:
            self._rewind = Rewind([setup.model, setup.optimizer, *setup.owners])
        elif is_resumed:
            self._rewind()
        held = (value for owner in setup.owners for _, value in held_by(owner))
        modules = [setup.model, *(value for value in held if isinstance(value, nn.Module))]
        first_weights.note_used(layer for module in modules for layer in module.modules())
        for owner in setup.owners:
            _claim(owner, is_resumed)

    def note_settings(self) -> None:
        self._settings = self._present_settings()

    @contextmanager
    def changed_by_hooks(self) -> Iterator[None]:
        """Take what changes inside the block as the trainer's doing, and not the user's."""
        before = self._present_settings()
        yield
        after = self._present_settings().items()
        changed = {name: value for name, value in after if before.get(name) != value}
        self._settings = (self._settings or {}) | changed

    def require_same_settings(self) -> None:
        """Refuse a change since `note_settings`, which a checkpoint would silently undo."""
        now = self._present_settings()
        for name, before in (self._settings or {}).items():
            if now.get(name, before) != before:
                raise InputError(
                    f"{name} was {before} when fit last ended, and has been changed. A run goes on "
                    "with the value that it had. Use a hook or a scheduler, or make new objects "
                    "and a new trainer, and pass start_from."
                )

    def _present_settings(self) -> dict[str, Any]:
        rates = [float(group["lr"]) for group in self._setup.optimizer.param_groups]
        found: dict[str, Any] = {"The list of learning rates": rates}
        for member in members(self._setup.strategy):
            found |= numbers_of(member, type(member).__name__, skipped=not_saved_by(member))
        return found


def _claim(owner: Callback, is_resumed: bool) -> None:
    """Refuse a strategy that holds what an earlier run taught it, unless that is overwritten."""
    if owner._has_trained and not is_resumed:
        raise InputError(
            f"This {type(owner).__name__} has been used to train, and would carry that run into "
            "this one. Make a new one, and a new trainer. With an output, a stopped run goes on."
        )
    vars(owner)["_has_trained"] = True
    for argument in owner._arguments.values():
        if isinstance(argument, Callback):
            _claim(argument, is_resumed)
