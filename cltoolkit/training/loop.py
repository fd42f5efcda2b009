"""The order of events in a run, and nothing else."""

from collections.abc import Iterable, Iterator

from cltoolkit import distributed
from cltoolkit.base.errors import InputError
from cltoolkit.base.stopping import StopRequested
from cltoolkit.benchmarks.stream import Experience
from cltoolkit.data.user_code.seeding import seeded
from cltoolkit.recording import preemption
from cltoolkit.strategies.phase import Phase
from cltoolkit.training.phases import Course, Phases
from cltoolkit.training.position import Stop
from cltoolkit.training.run import Run
from cltoolkit.training.saving import Saver
from cltoolkit.training.targets import require_a_head_for_each_task


class Loop:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.position = run.position
        self.hooks = run.hooks
        self.evaluator = run.evaluator
        self.monitor = run.monitor
        self.saver = Saver(run)
        self.phases = Phases(run, self.saver.pause)

    def train(self, stops: Iterable[Stop]) -> None:
        """Train to the end of the stream. A run that has resumed skips what it has done."""
        if self.position.experience < 0:
            self.pack_test_sets()
            with seeded(0):
                self.evaluator.before_training(self.saver.pause)
        for stop in self.saving_if_stopped(stops):
            with seeded(0):  # the stream's generator sees no trace of training
                if self.position.experience < stop.experience.index:
                    self.begin_experience(stop)
                if self.position.stage == "train":
                    self.train_experience(stop.experience)
                if self.evaluator.is_due(stop.experience):
                    self.evaluate()
            self.evaluator.pass_boundary(stop.experience)
            self.position.end_experience()
            self.saver.pause(after_experience=True)
        self.finish()

    def pack_test_sets(self) -> None:
        """For those that are scored before the first experience."""
        run = self.run
        if run.journal.path is not None and (tests := self.evaluator.tests):
            _, signal = preemption.stoppable(
                lambda: run.open_stores(tests, run.for_evaluation, True)
            )
            (signal,) = distributed.start_maximum([signal])()
            if signal:
                preemption.forget_shared_signal()
                self.saver.stop(signal)

    def saving_if_stopped(self, stops: Iterable[Stop]) -> Iterator[Stop]:
        """A signal may come while the next experience's data is packed."""
        try:
            yield from stops
        except StopRequested as request:
            self.saver.stop(request.signal)

    def begin_experience(self, stop: Stop) -> None:
        self.position.begin_experience(stop)
        if self.run.setup.train.reset_optimizer:
            self.run.learner.reset_optimizer()
        self.run.context.grow_heads()
        self.run.learner.follow()
        self.run.buffers.begin(stop.experience)
        with self.monitor.clock(running=True):
            self.hooks.begin_experience()
        if stop.experience.index == 0:  # the hooks may have given the model its heads
            require_a_head_for_each_task(self.run.benchmark, self.run.setup)
            self.phases.check_batches(stop.experience)
        self.saver.check_early()

    def train_experience(self, experience: Experience) -> None:
        self.phases.warm_up(experience)
        with self.monitor.clock(running=True):
            while phase := self.hooks.training_phase():
                self.train_phase(phase)
                self.position.next_phase()
            self.run.learner.require_same_weights()
            self.run.learner.share_statistics()
            with self.run.buffers.ending():
                self.hooks.end_experience()
        self.position.end_training()
        self.saver.check_early()

    def train_phase(self, phase: Phase) -> None:
        with self.run.context.in_phase(phase):
            if phase.groups:
                with self.phases.course(phase) as course:
                    while self.position.epoch < course.epochs and not self.position.is_ending:
                        self.train_epoch(course)
            self.hooks.end_phase()

    def train_epoch(self, course: Course) -> None:
        self.evaluate_if_steps_are_due()
        for step in course.steps():
            self.hooks.train_step(step)
            course.after_update()
            self.hooks.after_step(step)
            course.after_step()
            self.position.next_step()
            if self.position.step % self.run.setup.train.log_every == 0:
                self.monitor.log_training()
            self.saver.pause(after_step=True)
            self.evaluate_if_steps_are_due()
        if not self.position.is_ending:
            self.hooks.end_epoch()
            course.after_epoch()
            self.position.next_epoch()

    def evaluate_if_steps_are_due(self) -> None:
        if self.evaluator.steps_are_due(self.position.step):
            self.monitor.log_training()
            with self.monitor.clock(running=False):
                self.monitor.log(self.evaluator.anytime(self.saver.pause))

    def evaluate(self) -> None:
        self.monitor.log_training()
        figures = self.evaluator.after(self.run.context.experience, self.saver.pause)
        self.monitor.log(figures)
        score = self.run.setup.score
        self.monitor.announce(score, figures[f"{score}/mean"])

    def finish(self) -> None:
        if self.position.experience < 0:
            raise InputError(
                "The stream has no experiences. If it is a generator, it may be used up."
            )
        if self.evaluator.record.evaluated_after[-1:] != [self.position.experience]:
            with seeded(0):
                self.evaluate()
        if self.run.journal.path is not None:
            self.saver.save(is_last=True)
