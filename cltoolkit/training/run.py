"""The parts of one attempt at a run, put together. Each knows only those made before it."""

import os
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import torch

from cltoolkit import distributed
from cltoolkit.augment.pipelines import Pipelines
from cltoolkit.base.keys import key_of
from cltoolkit.benchmarks.benchmark import Benchmark
from cltoolkit.checkpointing.modules import Tracker
from cltoolkit.checkpointing.owners import Owners, Surroundings
from cltoolkit.loading.engine import Engine
from cltoolkit.parallel.invariant import Invariant
from cltoolkit.recording.journal import Journal
from cltoolkit.training import optimizers
from cltoolkit.training.buffers import Buffers
from cltoolkit.training.context import TrainingContext
from cltoolkit.training.evaluation import Evaluator
from cltoolkit.training.hooks import Hooks
from cltoolkit.training.learner import Learner
from cltoolkit.training.monitor import Monitor
from cltoolkit.training.passes import Passes
from cltoolkit.training.position import Position, Stop, walk
from cltoolkit.training.results import Matrix, Results, figures_of
from cltoolkit.training.schedules import Schedules
from cltoolkit.training.setup import Setup
from cltoolkit.training.strays import Strays, own_optimizers
from cltoolkit.training.targets import check_data
from cltoolkit.training.updates import Updates


class Run:
    def __init__(
        self,
        setup: Setup,
        benchmark: Benchmark,
        journal: Journal,
        engine: Engine,
        device: torch.device,
        has_earlier_defaults: bool,
    ) -> None:
        self.setup = setup
        self.has_earlier_defaults = has_earlier_defaults
        self.benchmark = benchmark
        self.journal = journal
        self.engine = engine
        self.everyone = [setup.strategy, *setup.callbacks]
        self.position = Position()
        self.monitor = Monitor(journal, self.position, benchmark.stream, device)

        self.learner = Learner(setup.model, setup.optimizer, setup.train, device)
        self.invariant = None
        if setup.train.world_invariant:
            self.invariant = Invariant(self.learner.trained, device)
        self.updates = Updates(self.learner, self.invariant, self.monitor.forward_timer)
        self.schedules = Schedules(setup.optimizer)
        self.strays = Strays(self.everyone, self.learner)

        trained = self.learner.trained
        for_evaluation = Pipelines(benchmark.eval_transform)
        self.passes = Passes(trained, engine, for_evaluation, setup.evaluation_rows)
        self.context = TrainingContext(
            setup, benchmark, self.learner, self.updates, self.passes, self.position, self.monitor
        )
        copy = None if benchmark.stream.keep_past else engine.readers.copy
        self.buffers = Buffers(setup.strategy, setup.callbacks, setup.seed, copy)

        self.tracker = Tracker(trained)
        around = Surroundings(
            trained, setup.optimizer, self.tracker, self.context.frozen_model, device
        )
        self.owners = Owners(self.everyone, around)
        is_saved = journal.path is not None
        self.hooks = Hooks(
            setup, self.context, self.learner, self.position, self.tracker, self.owners, is_saved
        )
        self.evaluator = Evaluator(setup, benchmark, self.context, self.hooks)
        for test in self.evaluator.tests:  # these are scored before the first experience
            check_data(test, setup)

    def stops(self) -> Iterator[Stop]:
        """Enter each experience in turn."""
        for stop in walk(self.benchmark.stream):
            for images in stop.experience.train, stop.new_test:
                check_data(images, self.setup)
            self.evaluator.meet(stop)
            self.engine.readers.delete_dropped()
            self.engine.expect(stop.experience.test or stop.experience.train)
            self.context.enter(stop.experience)
            yield stop

    def is_stepped_by_user(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether this is a step that a hook takes, on weights that all ranks share."""
        if optimizer is self.setup.optimizer or self.updates.is_updating:
            return not self.updates.is_updating
        if optimizer in own_optimizers(self.everyone, self.learner):
            return True
        return not set(optimizers.members(optimizer)).isdisjoint(self.learner.trained.parameters())

    def results(self, resumed_from_step: int) -> Results:
        record = self.evaluator.record
        score = self.setup.score
        anytime = fmean(record.anytime) if record.anytime else None
        is_accuracy = score == "accuracy"
        return Results(
            **self._figures(record.matrix, record.seen, record.untrained),
            anytime_score=anytime,
            anytime_accuracy=anytime if is_accuracy else None,
            validation_accuracy=record.validation if is_accuracy else [],
            metrics=record.metrics if is_accuracy else {score: record.matrix} | record.metrics,
            logged={name: list(values) for name, values in self.monitor.logged.items()},
            evaluated_after=record.evaluated_after,
            seen=record.seen,
            classes_seen=self.evaluator.classes_seen(record.evaluated_after),
            experiences=self.position.experience + 1,
            steps=self.position.step,
            train_seconds=self.monitor.read_clock(),
            world_size=distributed.world_size(),
            backend=self.monitor.backend,
            resumed_from_step=resumed_from_step,
        )

    def _figures(
        self, matrix: Matrix, seen: list[int], untrained: list[float] | None = None
    ) -> dict[str, Any]:
        sizes = [len(test) for test in self.evaluator.tests]
        score = self.setup.score
        higher_is_better = self.setup.metrics[score].higher_is_better
        return figures_of(score, higher_is_better, matrix, seen, sizes, untrained)

    def saved_results(self, saved: dict[str, Any]) -> Results:
        """A finished run's. An earlier release's gain the figures that follow from theirs."""
        matrix = saved["accuracy_matrix"] or saved["metrics"][saved["score"]]
        derived = self._figures(matrix, saved["seen"])
        derived["anytime_score"] = saved.get("anytime_score", saved["anytime_accuracy"])
        del derived["forward_transfer"]
        derived["classes_seen"] = self.evaluator.classes_seen(saved["evaluated_after"])
        known = {name: saved[name] for name in Results.__dataclass_fields__ if name in saved}
        return Results(**known | derived)


def engine_for(
    setup: Setup, benchmark: Benchmark, journal: Journal, device: torch.device
) -> Engine:
    options = benchmark.loader_options(setup.loader)
    engine = Engine(
        options,
        device,
        channels_last=setup.train.channels_last,
        beside_model=True,
        ffcv=benchmark.ffcv,
    )
    if not benchmark.stream.keep_past:
        name = distributed.on_first(lambda: key_of(str(journal.path or os.urandom(8))))
        engine.readers.begin_transient(f"{name:016x}")
    return engine
