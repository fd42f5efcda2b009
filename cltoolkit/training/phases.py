"""Sets a phase up: its feed, its trained parts and its schedule. Then hands out its steps."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction

from cltoolkit import distributed
from cltoolkit.augment.pipelines import Pipelines
from cltoolkit.augment.transforms import is_fixed, steps_of
from cltoolkit.base.console import warn_once
from cltoolkit.base.errors import InputError, whole_number
from cltoolkit.base.keys import key_of
from cltoolkit.base.options import TrainOptions
from cltoolkit.benchmarks.benchmark import Benchmark
from cltoolkit.benchmarks.stream import Experience
from cltoolkit.data.convert import as_dataset
from cltoolkit.data.formats.features import are_features
from cltoolkit.data.formats.tokens import Tokens
from cltoolkit.data.user_code.seeding import seed_generators, seeded
from cltoolkit.memory import Buffer
from cltoolkit.objectives import LanguageModel
from cltoolkit.objectives.base import MeanLoss
from cltoolkit.strategies.base import overrides
from cltoolkit.strategies.phase import Phase
from cltoolkit.strategies.step import Step
from cltoolkit.training import schedules
from cltoolkit.training.feed import Feed
from cltoolkit.training.hooks import seed_torch
from cltoolkit.training.identity import in_full
from cltoolkit.training.independence import check_independence
from cltoolkit.training.pretrained import cached_backbone
from cltoolkit.training.run import Run


class Course:
    """A phase that is under way."""

    def __init__(self, run: Run, feed: Feed, pipelines: Pipelines, epochs: int) -> None:
        self.epochs = epochs if feed.epoch_steps else 0
        self._run = run
        self._feed = feed
        self._pipelines = pipelines
        self._shared_key = key_of("step", run.setup.seed)
        self._own_key = key_of("dropout", run.setup.seed, distributed.rank())
        self._is_first_step = True

    def steps(self) -> Iterator[Step]:
        """Those that are left of this epoch."""
        run = self._run
        asked = time.perf_counter()
        for batch in self._feed.batches(run.engine, self._pipelines, run.position):
            run.monitor.begin_step(sum(batch.local_counts), waited=time.perf_counter() - asked)
            # Python and numpy draw the same on all ranks. torch does not, as dropout is per row.
            seed_generators(self._shared_key + run.position.step)
            seed_torch(self._own_key + run.position.step, run.learner.device)
            run.updates.begin_step()
            if run.invariant is not None:
                run.invariant.begin_step(self._shared_key + run.position.step)
            cut = self._feed.cut(
                batch, run.position, run.setup.objective, run.invariant is not None
            )
            if cut.layout.weights is not None and isinstance(run.setup.objective, LanguageModel):
                run.monitor.count_tokens(cut.layout.weights.sum())
            yield Step(run.context, run.updates, *cut)
            asked = time.perf_counter()

    def after_update(self) -> None:
        self._run.updates.end_step()
        self._feed.offer(self._run.position)

    def after_step(self) -> None:
        run = self._run
        run.monitor.end_step(run.updates.loss, run.updates.rate)
        run.schedules.after_step()
        if self._is_first_step:
            self._is_first_step = False
            run.strays.check()

    def after_epoch(self) -> None:
        run = self._run
        run.strays.check()
        mode = run.schedules.watches
        figure = None
        if mode == "max" and not run.setup.metrics[run.setup.score].higher_is_better:
            raise InputError(f'A lower {run.setup.score} is better. Give the scheduler mode="min".')
        if mode is not None:
            metrics = None if mode == "max" else {"loss": MeanLoss(run.setup.objective)}
            figures = run.context.evaluate(run.context.experience.validation, metrics)
            figure = next(iter(figures.values()))
        run.schedules.after_epoch(figure)


def _budget(options: TrainOptions, phase: Phase) -> int | None:
    """The steps that take the place of the run's epochs, if any do."""
    if phase.epochs is not None:
        return None
    if options.tokens is None:
        return options.steps
    first = phase.groups[0].data
    sources = (first.images if isinstance(first, Buffer) else as_dataset(first)).compact().sources
    if not sources or not isinstance(sources[0], Tokens):
        raise InputError("train.tokens needs data from from_tokens. Set train.steps in its place.")
    rows = sum(group.global_batch_size for group in phase.groups if len(group.data))
    return math.ceil(Fraction(options.tokens) / (rows * sources[0].length))


def _is_unaugmented(benchmark: Benchmark) -> bool:
    """Whether training sees each image just as evaluation does."""
    training = benchmark.transform
    evaluation = benchmark.eval_transform
    if isinstance(training, Sequence) or benchmark.ffcv.pipeline:
        return False
    if not (is_fixed(training) and is_fixed(evaluation)):
        return False
    return in_full(steps_of(training)) == in_full(steps_of(evaluation))


class Phases:
    def __init__(self, run: Run, pause: Callable[[], None]) -> None:
        self._run = run
        self._pause = pause
        self._usual = run.for_training
        self._has_several = overrides(run.setup.strategy, "training_phase")
        self._is_warm = False

    def check_batches(self, experience: Experience) -> None:
        run = self._run
        with seeded(0):
            check_independence(experience.train, self._usual, run.engine, run.context, run.setup)

    def warm_up(self, experience: Experience) -> None:
        """Pack the data and load the kernels before the clock runs."""
        if not self._is_warm:
            backend = self._run.engine.warm_up(experience.train.compact(), self._usual)
            self._run.monitor.note_backend(backend)
            self._is_warm = True

    @contextmanager
    def course(self, phase: Phase) -> Iterator[Course]:
        run = self._run
        experience = run.context.experience
        options = schedules.options_for(run.setup.train, experience.index)
        epochs = options.epochs if phase.epochs is None else phase.epochs
        whole_number("A phase's epochs", epochs, 0)
        steps = _budget(options, phase)
        number = run.position.phase
        buffers = run.buffers.all
        feed = Feed(
            phase.groups, experience, number, buffers, run.setup.seed, steps, options.drop_last
        )
        course = Course(run, feed, self._pipelines(phase, feed), epochs)
        length = schedules.Length(max(epochs, 1), max(feed.epoch_steps, 1))
        is_first = run.position.step == 0 and feed.epoch_steps and phase.scheduler is None
        if is_first and options.warmup_steps > length.steps:
            raise InputError(
                f"train.warmup_steps is {options.warmup_steps}, and the first experience has "
                f"{length.steps} steps, so it would never reach the learning rate. Lower it."
            )
        scheduler = phase.scheduler or run.setup.scheduler
        if phase.scheduler is not None:
            schedules.check_maker(phase.scheduler)
        validation = experience.validation.fingerprint() if experience.validation else 0
        run.position.begin_phase(key_of(feed.plan, epochs, validation))
        with run.context.feeding(feed, phase.model):
            run.learner.follow()
            with (
                run.learner.training_only(phase.trains),
                run.schedules.during(options, scheduler, length, run.position.phase_step),
            ):
                rows = sum(group.global_batch_size for group in phase.groups if group.joint)
                run.learner.special_layers.check_phase(int(rows), not run.has_earlier_defaults)
                if run.invariant is not None:
                    run.invariant.begin_phase()
                run.strays.note()
                run.monitor.begin_phase(length.steps)
                self._spare_backbone(feed)
                yield course
                if self._has_several:  # so that a row's loss is that of one phase
                    run.monitor.log_training()

    def _pipelines(self, phase: Phase, feed: Feed) -> Pipelines:
        if are_features(feed.data) != (phase.model is not None):
            raise InputError(
                "A phase's model and the features from context.cached go together: give it both, "
                "with features in every group, or neither."
            )
        own = feed.views.transforms(self._run.benchmark.transform)
        if feed.views.have_own_transforms and self._run.benchmark.ffcv.pipeline is not None:
            raise InputError(
                "A group has a transform for each view, and the benchmark's FFCV pipeline takes "
                "the place of all transforms. Give views a number, or leave the pipeline out."
            )
        return self._usual if own is None else self._run.setup.pipelines(own)

    def _spare_backbone(self, feed: Feed) -> None:
        """A frozen backbone need not see again the images that no augmentation changes."""
        run = self._run
        if (backbone := cached_backbone(run.setup, feed.data)) is None:
            return
        if _is_unaugmented(run.benchmark) and not feed.views.have_own_transforms:
            feed.use_features(run.context.cached(feed.data, backbone, self._pause))
        else:
            warn_once(
                "Training images are augmented, so the frozen backbone runs on them at each step. "
                "With train.augment = [], it would see each one once."
            )
