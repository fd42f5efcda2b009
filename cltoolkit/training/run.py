"""The parts of one attempt at a run, put together. Each knows only those made before it."""

import os
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any
from weakref import WeakSet

import torch

from cltoolkit import distributed
from cltoolkit.augment.pipelines import Pipelines
from cltoolkit.base.console import say
from cltoolkit.base.errors import Interrupted
from cltoolkit.base.keys import key_of
from cltoolkit.benchmarks.benchmark import Benchmark
from cltoolkit.benchmarks.stream import Experience
from cltoolkit.checkpointing.modules import Tracker
from cltoolkit.checkpointing.owners import Owners, Surroundings
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.source import Source
from cltoolkit.loading.engine import Engine
from cltoolkit.parallel.invariant import Invariant
from cltoolkit.recording import preemption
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
        self.saved_step = 0  # of the newest checkpoint
        self.for_training = setup.pipelines(benchmark.transform)
        self.for_evaluation = setup.pipelines(benchmark.eval_transform)
        self._opened: dict[bool, WeakSet[Source]] = {False: WeakSet(), True: WeakSet()}
        self.passes = Passes(trained, engine, self.for_evaluation, setup.evaluation_rows)
        self.context = TrainingContext(
            setup,
            benchmark,
            self.learner,
            self.updates,
            self.passes,
            self.position,
            self.monitor,
            self._stop_unsaved,
        )
        self.buffers = Buffers(
            setup.strategy,
            setup.callbacks,
            setup.seed,
            engine.stores.copy,
            benchmark.stream.keep_past,
        )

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

    def stops(self, saved: Position | None = None) -> Iterator[Stop]:
        """Enter each experience in turn. `saved` is where a resumed run stands."""
        saved = saved or Position()
        self.saved_step = saved.step
        first_to_train = saved.experience + (saved.stage == "done")
        legacy_until = -1 if saved.legacy_data is None else saved.experience

        def prepare(experience: Experience) -> None:
            if experience.index >= first_to_train:
                self.open_stores([experience.train], self.for_training, evaluation=False)
                held_out = [experience.test, experience.validation]
                self.open_stores(held_out, self.for_evaluation, evaluation=True)

        can_stop = self.journal.path is not None
        for stop in walk(self.benchmark.stream, prepare, can_stop, legacy_until):
            for images in stop.experience.train, stop.new_test:
                check_data(images, self.setup)
            self.evaluator.meet(stop)
            self.engine.stores.delete_dropped()
            self.engine.workers.expect(stop.experience.test or stop.experience.train)
            self.context.enter(stop.experience)
            yield stop

    def open_stores(
        self, datasets: Sequence[Dataset | None], pipelines: Pipelines, evaluation: bool
    ) -> None:
        """Pack between experiences, where a signal finds a run that can be saved."""
        opened = self._opened[evaluation]
        for dataset in filter(None, datasets):
            if not all(source in opened for source in dataset.sources):
                used = dataset.compact()
                self.engine.prepare(used, pipelines, evaluation)
                opened.update(used.sources)

    def _stop_unsaved(self) -> None:
        """For long work inside a hook, where no checkpoint can be written."""
        if self.journal.path is not None and (number := preemption.agreed()):
            say(f"Stopped. Run the same command again to go on from step {self.saved_step}.")
            raise Interrupted(number, self.saved_step)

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
        engine.stores.begin_transient(f"{name:016x}")
    return engine
