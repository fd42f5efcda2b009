"""Calls the strategy's and the callbacks' hooks: seeded, and with the model watched for changes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.checkpointing.modules import Tracker, not_restorable
from cltoolkit.checkpointing.owners import Owners
from cltoolkit.data.user_code.seeding import seed_generators
from cltoolkit.strategies.base import Callback, members, overrides
from cltoolkit.strategies.phase import Phase
from cltoolkit.strategies.step import Step
from cltoolkit.training.context import TrainingContext
from cltoolkit.training.learner import Learner
from cltoolkit.training.position import Position
from cltoolkit.training.setup import Setup


def seed_torch(key: int, device: torch.device) -> None:
    """On the CPU and on this rank's device. `torch.manual_seed` is far slower."""
    torch.default_generator.manual_seed(key)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(key)


class Hooks:
    def __init__(
        self,
        setup: Setup,
        context: TrainingContext,
        learner: Learner,
        position: Position,
        tracker: Tracker,
        owners: Owners,
        is_saved: bool,
    ) -> None:
        self.adapts = overrides(setup.strategy, "adapt_model")
        self._strategy = setup.strategy
        self._seed = setup.seed
        self._context = context
        self._learner = learner
        self._position = position
        self._tracker = tracker
        self._owners = owners
        self._is_saved = is_saved
        self._everyone = setup.strategy, *setup.callbacks

    def _with(self, name: str) -> list[Callback]:
        return [owner for owner in self._everyone if overrides(owner, name)]

    def seed(self, *occasion: int | str) -> None:
        """A hook draws the same random numbers on all ranks, and after a resume."""
        key = key_of(occasion[0], self._seed, self._context.experience.index, *occasion[1:])
        seed_generators(key)
        seed_torch(key, self._learner.device)

    def begin_experience(self) -> None:
        if not (self.adapts or self._with("begin_experience")):
            return
        with self._learner.changing("begin_experience"):
            if self.adapts:
                self._owners.note_numbers(self._context.experience.index)
                self.adapt_model()
            self.seed("begin")
            self._call("begin_experience")
            self._context.grow_heads()  # the hooks may have made new ones

    def adapt_model(self) -> None:
        self.seed("adapt")
        with self._tracker.adapting(), self._owners.adapting():
            self._strategy.adapt_model(self._context)
        self._context.grow_heads()
        self._learner.place()

    def training_phase(self) -> Phase | None:
        number = self._position.phase
        if number and not overrides(self._strategy, "training_phase"):
            return None
        self.seed("groups", *([number] if number else []))
        phase = self._strategy.training_phase(self._context, number)
        if phase is not None and not isinstance(phase, Phase):
            raise InputError(
                f"training_phase returns a {type(phase).__name__}. It is called with each number "
                "in turn, and returns a Phase, or None after the last one."
            )
        return phase

    def train_step(self, step: Step) -> None:
        invariant = self._context.invariant
        with (
            self._learner.special_layers.adjusted(),
            nullcontext() if invariant is None else invariant.step(),
        ):
            self._strategy.train_step(step)

    def after_step(self, step: Step) -> None:
        for owner in self._everyone:
            owner.after_step(step)

    def end_epoch(self) -> None:
        self._run("end_epoch", ("epoch", self._position.phase, self._position.epoch))

    def end_phase(self) -> None:
        self._run("end_phase", ("phase", self._position.phase))

    def end_experience(self) -> None:
        self._run("end_experience", ("end",))

    def begin_evaluation(self) -> None:
        self._run("begin_evaluation", ("evaluation", self._position.step))

    def end_evaluation(self, figures: dict[str, float]) -> None:
        self._run("end_evaluation", ("evaluated", self._position.step), dict(figures))
        self._context.pairs.clear()

    def _run(self, name: str, occasion: tuple[int | str, ...], *arguments: Any) -> None:
        if self._with(name):
            self.seed(*occasion)
            with self._learner.changing(name):
                self._call(name, *arguments)

    def _call(self, name: str, *arguments: Any) -> None:
        owners: Iterable[Callback] = self._with(name)
        if name == "begin_evaluation":
            owners = self._context.pairs.beginning(owners)
        elif name == "end_evaluation":
            owners = self._context.pairs.ending(owners)
        for owner in owners:
            with self._watching(owner):
                getattr(owner, name)(self._context, *arguments)

    @contextmanager
    def _watching(self, owner: Callback) -> Iterator[None]:
        """Our own strategies set nothing that a checkpoint cannot hold, so they are spared this."""
        if all(type(member).__module__.startswith("cltoolkit.") for member in members(owner)):
            yield
            return
        with self._tracker.watching() as places:
            yield
        if places and self._is_saved:
            raise InputError(f"This run could not resume. {not_restorable(places[0])}")
