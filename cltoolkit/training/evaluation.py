"""When a run is evaluated, on what, and the record of its figures."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from cltoolkit.base.errors import InputError
from cltoolkit.benchmarks.benchmark import Benchmark
from cltoolkit.benchmarks.stream import Experience
from cltoolkit.data.dataset import Dataset
from cltoolkit.training.context import TrainingContext
from cltoolkit.training.hooks import Hooks
from cltoolkit.training.position import Stop
from cltoolkit.training.scoring import Scores
from cltoolkit.training.setup import Setup

Pause = Callable[[], None]  # called between batches; it may save, and stop


@dataclass
class Record:
    """The evaluations so far. It is part of a checkpoint."""

    matrix: list[list[float]] = field(default_factory=list)  # of the score
    metrics: dict[str, list[list[float]]] = field(default_factory=dict)  # of the others
    validation: list[float | None] = field(default_factory=list)
    evaluated_after: list[int] = field(default_factory=list)
    seen: list[int] = field(default_factory=list)
    untrained: list[float] | None = None
    anytime: list[float] = field(default_factory=list)
    boundaries: int = 0
    has_begun: bool = False  # an evaluation's first hook has run, and its last has not


class Evaluator:
    def __init__(
        self, setup: Setup, benchmark: Benchmark, context: TrainingContext, hooks: Hooks
    ) -> None:
        self._options = setup.eval
        if self._options.on == "all" and benchmark.all_tests is None:
            raise InputError('eval.on = "all" needs all test sets in advance. Use "seen".')
        self._score, *self._metrics = setup.metrics
        self._has_classes = setup.has_classes
        self.record = Record(metrics={name: [] for name in self._metrics})
        self._context = context
        self._hooks = hooks
        self._all = (
            benchmark.all_tests() if self._options.on == "all" and benchmark.all_tests else []
        )
        self._seen: list[Dataset] = []
        # A resume meets the past experiences again, so these need no place in a checkpoint.
        self._classes: set[int] = set()
        self._classes_after: list[int] = []  # how many, by experience

    @property
    def tests(self) -> list[Dataset]:
        """The columns of the matrix."""
        return [*self._seen, *self._all[len(self._seen) :]]

    def classes_seen(self, evaluated_after: list[int]) -> list[int]:
        """How many classes had been trained on after each of these experiences."""
        return [self._classes_after[index] for index in evaluated_after if self._has_classes]

    def meet(self, stop: Stop) -> None:
        self._classes.update(stop.experience.classes if self._has_classes else ())
        self._classes_after.append(len(self._classes))
        if stop.new_test is not None:
            self._seen.append(stop.new_test)
        if not self._seen:
            raise InputError(
                "The benchmark has no test data. Pass test, or yield (train, test) pairs."
            )

    def before_training(self, pause: Pause) -> None:
        if self._all and self.record.untrained is None and not self.record.boundaries:
            self.record.untrained = self._context.scores(self._all, pause)[self._score]

    def steps_are_due(self, step: int) -> bool:
        every = self._options.every_steps
        return every is not None and step // every > len(self.record.anytime)

    def anytime(self, pause: Pause) -> dict[str, float]:
        figures = self._begin(pause)
        found = self._context.scores(self._seen, pause)
        self.record.anytime.append(fmean(found[self._score]))
        return self._end(figures | {f"{name}/anytime": fmean(row) for name, row in found.items()})

    def is_due(self, experience: Experience) -> bool:
        return self._is_on_schedule(experience, self.record.boundaries + 1)

    def _is_on_schedule(self, experience: Experience, boundary: int) -> bool:
        every = self._options.every
        return experience.evaluate and every > 0 and boundary % every == 0

    def pass_boundary(self, experience: Experience) -> None:
        self.record.boundaries += experience.evaluate

    def after(self, experience: Experience, pause: Pause) -> dict[str, float]:
        """Add a row to each matrix, and return its figures for the log."""
        figures = self._begin(pause)
        found = self._context.scores(self.tests, pause)
        record = self.record
        record.matrix.append(found[self._score])
        for name, matrix in record.metrics.items():
            matrix.append(found[name])
        record.validation.append(figures.get(f"{self._score}/validation"))
        record.evaluated_after.append(experience.index)
        record.seen.append(len(self._seen))
        return self._end(figures | self._row_figures(found))

    def _row_figures(self, found: Scores) -> dict[str, float]:
        seen = len(self._seen)
        sizes = [len(test) for test in self._seen]
        figures = {f"{self._score}/samples": fmean(found[self._score][:seen], sizes)}
        for name, row in found.items():
            figures[f"{name}/mean"] = fmean(row[:seen])
            figures |= {f"{name}/test_{column}": value for column, value in enumerate(row)}
        return figures

    def _begin(self, pause: Pause) -> dict[str, float]:
        """Call the first hook, once even across a resume, and score any validation split."""
        if not self.record.has_begun:
            self._hooks.begin_evaluation()
            self.record.has_begun = True
        self._context.pairs.take_as_begun()
        self._hooks.seed("predict")
        validation = self._context.experience.validation
        found = {} if validation is None else self._context.scores([validation], pause)
        return {f"{name}/validation": row[0] for name, row in found.items()}

    def _end(self, figures: dict[str, float]) -> dict[str, float]:
        self.record.has_begun = False
        self._hooks.end_evaluation(figures)
        return figures

    def drop_closing_row(self, last: Experience) -> None:
        """The stream goes on, so an evaluation that only its end had brought about is dropped."""
        record = self.record
        was_evaluated = record.evaluated_after[-1:] == [last.index]
        if was_evaluated and not self._is_on_schedule(last, record.boundaries):
            for rows in (record.matrix, *record.metrics.values()):
                rows.pop()
            record.validation.pop()
            record.evaluated_after.pop()
            record.seen.pop()

    def require_same_metrics(self) -> None:
        if set(self.record.metrics) != set(self._metrics):
            raise InputError(
                f"The run has so far measured {[self._score, *self.record.metrics]}, and now it is "
                f"to measure {[self._score, *self._metrics]}. Restore metrics and eval.top_k; once "
                "it has finished, evaluate takes any."
            )

    def state_dict(self) -> dict[str, Any]:
        return vars(self.record)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.record = Record(**state)
