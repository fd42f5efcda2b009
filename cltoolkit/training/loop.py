"""The training loop: experiences, epochs and steps, and where it may stop and go on."""

import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import chain
from statistics import fmean
from typing import Any

import torch

from cltoolkit import distributed
from cltoolkit.base import heartbeat
from cltoolkit.base.console import say
from cltoolkit.base.errors import InputError, Interrupted
from cltoolkit.base.keys import key_of
from cltoolkit.base.options import EvalOptions
from cltoolkit.benchmarks.benchmark import Benchmark
from cltoolkit.benchmarks.stream import Experience
from cltoolkit.data.sources import seed_generators, seeded
from cltoolkit.loading.batch import Batch
from cltoolkit.loading.engine import Engine
from cltoolkit.loading.translation import Pipelines
from cltoolkit.strategies.base import Strategy
from cltoolkit.strategies.step import Columns, Step
from cltoolkit.training import preemption, strategy_state
from cltoolkit.training.context import TrainingContext
from cltoolkit.training.evaluation import Evaluator, Record
from cltoolkit.training.feed import Feed
from cltoolkit.training.journal import Journal
from cltoolkit.training.learner import Learner, rate_factor
from cltoolkit.training.monitor import Monitor, diverged
from cltoolkit.training.results import Results, summarise


@dataclass
class Position:
    """How far the run is. With the seed, it decides every batch to come."""

    experience: int = -1
    phase: str = "done"  # of that experience: "train", "evaluate" or "done"
    experience_step: int = 0
    step: int = 0
    data: int = 0  # a key of all data up to here


class Loop:
    def __init__(
        self,
        benchmark: Benchmark,
        strategy: Strategy,
        learner: Learner,
        engine: Engine,
        journal: Journal,
        evaluation: EvalOptions,
        seed: int,
    ) -> None:
        self.stream, self.strategy, self.buffer = benchmark.stream, strategy, strategy.buffer
        self.learner, self.engine, self.journal, self.seed = learner, engine, journal, seed
        self.options, self.pipelines = learner.options, Pipelines(benchmark.transform)
        self.context = TrainingContext(learner, engine, benchmark, evaluation.batch_size, seed)
        self.evaluator = Evaluator(evaluation, benchmark, strategy, self.context, self._pause)
        self.monitor, self.flags, self.position = Monitor(learner), preemption.Flags(), Position()
        self.resumed_from, self.backend, self.is_warm = 0, "", False
        self.progress, self.rate = (0, 0), ""
        if self.buffer is not None:
            copy = None if self.stream.keep_past else engine.readers.copy
            self.buffer.attach(key_of("buffer", seed), copy)

    def run(self) -> Results:
        if (state := self.journal.newest(self.learner.device)) is not None:
            self._restore(state)
        position, experiences = self.position, self._experiences()
        with seeded(0):
            self.evaluator.before_training()
        for experience, data in chain(iter(self._skip_trained(experiences)), experiences):
            # The stream's generator sees the random state as if no training had happened.
            with seeded(key_of("begin", self.seed, experience.index)):
                if position.experience < experience.index:
                    self._begin(experience, data)
                if position.phase == "train":
                    self._train(experience)
                if self.evaluator.is_due(experience):
                    self._evaluate(experience)
            self.evaluator.record.boundaries += experience.evaluate
            position.phase = "done"
            self._pause(after_experience=True)
        return self._finish()

    def _experiences(self) -> Iterator[tuple[Experience, int]]:
        """The stream, once all ranks agree on each experience, with a key of the data so far."""
        data, stream = 0, iter(self.stream)
        for index in range(2**62):
            experience, key = next(stream, None), 0
            if experience is not None:
                parts = [experience.train, *self.evaluator.meet(experience)]
                key = data = key_of(data, *(part.fingerprint() for part in parts))
            highest, lowest = distributed.start_maximum([key, -key])()
            if highest != -lowest:
                raise InputError(
                    f"The ranks disagree about experience {index}: their data differs, or the "
                    "stream ends on only some. Seed the stream the same on all ranks."
                )
            if experience is None:
                return
            self.engine.readers.delete_dropped()
            self.engine.expect(experience.test or experience.train)
            self.context.enter(experience)
            heartbeat.beat()
            yield experience, data

    def _skip_trained(
        self, experiences: Iterator[tuple[Experience, int]]
    ) -> list[tuple[Experience, int]]:
        """Pass over the experiences behind the position. Returns its own, if unfinished."""
        position = self.position
        if position.experience < 0:
            return []
        for experience, data in experiences:
            is_current = experience.index == position.experience
            if is_current and data != position.data:
                break
            if self.buffer is not None and is_current and position.phase == "train":
                self.buffer.begin(experience)
            elif self.buffer is not None:
                self.buffer.recover(experience)
            if is_current:
                if self.buffer is not None:
                    self.buffer.assemble()
                return [] if position.phase == "done" else [(experience, data)]
        raise InputError(
            f"The data has changed since {self.journal.path} was written: the training or test "
            f"samples of experiences 0 to {position.experience} are not the same. Restore the "
            "data, or choose another output."
        )

    def _begin(self, experience: Experience, data: int) -> None:
        if self.options.reset_optimizer:
            self.learner.reset_optimizer()
        self.context.grow_heads()
        if self.buffer is not None:
            self.buffer.begin(experience)
        with self.monitor.clock(running=True):
            self.strategy.begin_experience(self.context)
        position = self.position
        position.experience, position.phase = experience.index, "train"
        position.experience_step, position.data = 0, data
        self._check_that_it_saves(experience)

    def _train(self, experience: Experience) -> None:
        if not self.is_warm:
            self.backend = self.engine.warm_up(experience.train.compact(), self.pipelines)
            self.is_warm = True
        with self.monitor.clock(running=True):
            seed_generators(key_of("groups", self.seed, experience.index))
            if groups := self.strategy.groups(self.context):
                self._epochs(Feed(groups, experience, self.buffer, self.seed))
            self.learner.load_buffers(self.learner.averaged_buffers())
            if self.buffer is not None and self.buffer.update == "experience":
                self.buffer.offer()
            seed_generators(key_of("end", self.seed, experience.index))
            self.strategy.end_experience(self.context)
            if self.buffer is not None:
                self.buffer.end()
        self.position.phase = "evaluate"
        self._check_that_it_saves(experience)

    def _check_that_it_saves(self, experience: Experience) -> None:
        """Fail now, not when a signal comes."""
        if self.journal.path is not None and experience.index == 0:
            strategy_state.capture(self.strategy)

    def _epochs(self, feed: Feed) -> None:
        position, steps = self.position, feed.steps * self.options.epochs
        self.context.begin_training(feed)
        while True:
            self._evaluate_if_steps_are_due()
            if position.experience_step == steps:
                return
            epoch, start = divmod(position.experience_step, feed.steps)
            asked = time.perf_counter()
            for batch in self.engine.batches(feed.rest_of(epoch, start, self.pipelines)):
                self._step(feed, batch, steps, time.perf_counter() - asked)
                self._pause(after_step=True)
                if self.evaluator.steps_are_due(position.step):
                    self.engine.end_pass()
                asked = time.perf_counter()

    def _step(self, feed: Feed, batch: Batch, steps: int, waited: float) -> None:
        position, learner = self.position, self.learner
        dropout_seed = key_of("step", self.seed, position.step, self.engine.rank)
        torch.default_generator.manual_seed(dropout_seed)
        if learner.device.type == "cuda":
            torch.cuda.default_generators[learner.device.index].manual_seed(dropout_seed)
        learner.set_rate(rate_factor(self.options, position.experience_step, steps))
        self.context.place = place = divmod(position.experience_step, feed.steps)
        columns = Columns(batch.x, batch.y, batch.task, batch.index)
        counts = batch.local_counts, batch.global_counts
        step = Step(self.context, columns, *counts, feed.joint_groups, self.engine.world)
        loss = learner.step(self.strategy, step)
        if feed.live is not None:
            feed.live.offer(feed.first_rows(*place))
        self.strategy.after_step(step)
        position.step += 1
        position.experience_step += 1
        self.monitor.record(loss, sum(batch.local_counts), waited)
        self.progress = position.experience_step, steps
        if position.step % self.options.log_every == 0:
            self._log_training()

    def _pause(self, after_step: bool = False, after_experience: bool = False) -> None:
        """A point at which all ranks can save, and stop. They all take the same decision."""
        heartbeat.beat()
        if self.journal.path is None:
            return
        stop, timer, may_save = self.flags.agree([preemption.received(), *self.journal.timers()])
        every = self.journal.options.every_steps
        by_steps = after_step and every is not None and self.position.step % every == 0
        if stop or timer or by_steps or (after_experience and may_save):
            self._save()
        if stop:
            say(f"Saved at step {self.position.step}. Run the same command again to go on.")
            raise Interrupted(stop, self.position.step)

    def _evaluate_if_steps_are_due(self) -> None:
        if self.evaluator.steps_are_due(self.position.step):
            self._log_training()
            self.learner.load_buffers(self.learner.averaged_buffers())
            with self.monitor.clock(running=False):
                self._log(self.evaluator.anytime())

    def _evaluate(self, experience: Experience | None) -> None:
        with self.monitor.clock(running=True):  # on a GPU, this waits for the queued steps
            self._log_training()
        validation = None if experience is None else experience.validation
        figures = self.evaluator.after(self.position.experience, validation)
        self._log(figures)
        accuracy, step = figures["accuracy/mean"], self.position.step
        say(f"{self._title()}: accuracy {accuracy:.1%} at step {step}{self.rate}")

    def _title(self) -> str:
        return f"Experience {self.position.experience + 1}/{self.stream.length or '?'}"

    def _log_training(self) -> None:
        if self.monitor.steps:
            row = self.monitor.row(self.position.step)
            self._log(row)
            loss, speed = row["train/loss"], row["throughput/images_per_second"]
            self.rate = f", loss {loss:.3f}, {speed:,.0f} images/s"
            self.journal.show(self._title(), *self.progress, self.rate[2:])

    def _log(self, figures: dict[str, Any]) -> None:
        position = self.position
        place = {
            "step": position.step,
            "experience": position.experience,
            "experiences": self.stream.length,
        }
        self.journal.log(place | figures)

    def _save(self) -> None:
        self.flags.settle()
        self._log_training()
        if not self.learner.has_finite_weights():
            raise diverged(f"The weights are NaN or infinite at step {self.position.step}")
        state = self.learner.state_dict() | {
            "strategy": strategy_state.capture(self.strategy),
            "position": asdict(self.position),
            "evaluations": vars(self.evaluator.record),
            "train_seconds": self.monitor.read_clock(),
            "backend": self.backend,
        }
        self.journal.save(self.position.step, state)

    def _restore(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state)
        strategy_state.restore(
            self.strategy, state["strategy"], self.learner.device, self.context.frozen_model
        )
        self.position, self.evaluator.record = (
            Position(**state["position"]),
            Record(**state["evaluations"]),
        )
        self.monitor.resume(state["train_seconds"])
        self.resumed_from, self.backend = self.position.step, state["backend"]
        say(f"Resuming from step {self.resumed_from}")

    def _finish(self) -> Results:
        position, record = self.position, self.evaluator.record
        if position.experience < 0:
            raise InputError(
                "The stream has no experiences. If it is a generator, it may be used up."
            )
        if record.evaluated_after[-1:] != [position.experience]:
            self._evaluate(None)
        results = Results(
            **summarise(record.matrix, record.seen, record.untrained),  # type: ignore[arg-type]
            anytime_accuracy=fmean(record.anytime) if record.anytime else None,
            accuracy_matrix=record.matrix,
            evaluated_after=record.evaluated_after,
            seen=record.seen,
            experiences=position.experience + 1,
            steps=position.step,
            train_seconds=self.monitor.read_clock(),
            world_size=distributed.world_size(),
            backend=self.backend,
            resumed_from_step=self.resumed_from,
        )
        if self.journal.path is not None:
            self._save()
            self.journal.finish(
                self.learner.model.state_dict(), asdict(results) | {"data": position.data}
            )
        self.engine.readers.delete_transient()
        return results

    def load_finished(self, saved: dict[str, Any]) -> Results:
        """Check that the finished run is of this data, and load its final weights."""
        self.position, self.buffer = Position(saved["experiences"] - 1, data=saved["data"]), None
        experiences = self._experiences()
        self._skip_trained(experiences)
        if next(experiences, None) is not None:
            raise InputError(
                f"{self.journal.path} holds a finished run of {saved['experiences']} experiences, "
                "and this stream has more. Choose another output."
            )
        self.learner.load_weights(self.journal.final_weights())
        say(f"{self.journal.path} has finished already, so it is not trained again.")
        return Results(**{name: saved[name] for name in Results.__dataclass_fields__})
