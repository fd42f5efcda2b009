"""Do what surrounds the hooks of a step: seeding, timing, the buffers and the schedule."""

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from cltoolkit import distributed
from cltoolkit.augment.pipelines import Pipelines
from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.data.user_code.seeding import seed_for_training
from cltoolkit.loading.batch import Batch
from cltoolkit.loading.engine import Engine
from cltoolkit.strategies.base import Strategy
from cltoolkit.strategies.rows import Columns, Context
from cltoolkit.strategies.step import Layout, Step
from cltoolkit.training.batches.feed import Feed, weighted
from cltoolkit.training.checks.unoptimized import UnoptimizedParameterCheck
from cltoolkit.training.monitor import Monitor
from cltoolkit.training.optim.learner import Learner
from cltoolkit.training.optim.schedules import Schedules
from cltoolkit.training.optim.updates import Updates
from cltoolkit.training.position import Position
from cltoolkit.training.runner import ModelRunner
from cltoolkit.training.setup import Setup


class ActivePhase(NamedTuple):
    feed: Feed
    pipelines: Pipelines
    epochs: int


class Steps:
    def __init__(
        self,
        setup: Setup,
        engine: Engine,
        position: Position,
        context: Context,
        runner: ModelRunner,
        learner: Learner,
        updates: Updates,
        schedules: Schedules,
        unoptimized: UnoptimizedParameterCheck,
        monitor: Monitor,
    ) -> None:
        self._strategy = setup.strategy
        self._owners = setup.owners
        self._objective = setup.objective
        self._engine = engine
        self._position = position
        self._context = context
        self._runner = runner
        self._learner = learner
        self._updates = updates
        self._schedules = schedules
        self._unoptimized = unoptimized
        self._monitor = monitor
        self._shared_key = key_of("step", setup.seed)
        self._own_key = key_of("dropout", setup.seed, distributed.rank())

    def of_epoch(self, phase: ActivePhase) -> Iterator[Step]:
        """Yield the steps that are left of this epoch."""
        position = self._position
        asked = time.perf_counter()
        for batch in phase.feed.batches(self._engine, phase.pipelines, position):
            self._monitor.begin_step(sum(batch.local_counts), waited=time.perf_counter() - asked)
            # Python and numpy draw the same on all ranks. torch does not, as dropout is per row.
            key = self._shared_key + position.step
            seed_for_training(key, self._own_key + position.step, self._learner.device)
            self._updates.begin_step(key)
            cut = phase.feed.cut(batch, position, self._objective)
            if self._objective.counts_tokens and cut.layout.weights is not None:
                self._monitor.count_tokens(cut.layout.weights.sum())
            yield Step(self._context, self._runner, self._updates, *cut)
            asked = time.perf_counter()

    def plain_step_on(self, batch: Batch) -> Callable[[], None]:
        """Return a function that trains on `batch` as the base strategy does, to be timed."""
        columns = Columns(batch.x, batch.y, batch.task, batch.index)
        ranks = distributed.rank(), distributed.world_size()
        layout = Layout(batch.local_counts, batch.global_counts, 1, *ranks)
        layout = weighted(layout, columns, self._objective)

        def step() -> None:
            self._updates.begin_step(self._shared_key)
            Strategy().train_step(Step(self._context, self._runner, self._updates, columns, layout))

        return step

    def train(self, step: Step) -> None:
        train_step: Callable[[Step], Any] = self._strategy.train_step
        invariant = self._updates.invariant
        if invariant is None and not self._learner.special_layers.exist:
            returned = train_step(step)
        else:
            with (
                self._learner.special_layers.adjusted(),
                nullcontext() if invariant is None else invariant.step(),
            ):
                returned = train_step(step)
        if returned is not None:
            self._refuse_unused_loss(returned)
        self._updates.end_step()

    def _refuse_unused_loss(self, returned: Any) -> None:
        loss = returned.get("loss") if isinstance(returned, dict) else returned
        has_gradients = any(p.grad is not None for p in self._learner.parameters.values())
        is_used = has_gradients or self._updates.has_updated
        if isinstance(loss, torch.Tensor) and loss.requires_grad and not is_used:
            raise InputError(
                "train_step returned a loss, and took no step. Rename the method to loss, or call "
                "step.backward and step.update in it."
            )

    def call_after_step(self, step: Step) -> None:
        for owner in self._owners:
            owner.after_step(step)

    def end(self) -> None:
        self._monitor.end_step(self._updates.loss, self._updates.rate)
        if self._schedules.scheduler is not None:
            self._schedules.after_step()
        if not self._unoptimized.is_checked:  # after the first step of a phase
            self._unoptimized.check()
