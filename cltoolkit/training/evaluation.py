"""Evaluation. Each test sample counts once, on any number of ranks."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
import torch

from cltoolkit import distributed
from cltoolkit.base.errors import InputError
from cltoolkit.base.options import EvalOptions
from cltoolkit.benchmarks.benchmark import Benchmark
from cltoolkit.benchmarks.stream import Experience
from cltoolkit.data.images import Images, join
from cltoolkit.strategies.base import Strategy
from cltoolkit.training.context import TrainingContext


@dataclass
class Record:
    """The evaluations so far. It is part of a checkpoint."""

    matrix: list[list[float]] = field(default_factory=list)
    evaluated_after: list[int] = field(default_factory=list)
    seen: list[int] = field(default_factory=list)
    untrained: list[float] | None = None
    anytime: list[float] = field(default_factory=list)
    boundaries: int = 0


class Evaluator:
    def __init__(
        self,
        options: EvalOptions,
        benchmark: Benchmark,
        strategy: Strategy,
        context: TrainingContext,
        between_batches: Callable[[], None],
    ) -> None:
        if options.on == "all" and benchmark.all_tests is None:
            raise InputError('eval.on = "all" needs all test sets in advance. Use "seen".')
        self.options, self.record = options, Record()
        self._strategy, self._context, self._between_batches = strategy, context, between_batches
        self._all = benchmark.all_tests() if options.on == "all" and benchmark.all_tests else None
        self._seen: dict[Images, None] = {}

    def meet(self, experience: Experience) -> list[Images]:
        """Note the experience's test set, and return it if it is new."""
        new = [] if experience.test is None or experience.test in self._seen else [experience.test]
        self._seen |= dict.fromkeys(new)
        if not self._seen:
            raise InputError(
                "The benchmark has no test data. Pass test, or yield (train, test) pairs."
            )
        return new

    def before_training(self) -> None:
        if self._all is not None and self.record.untrained is None:
            self.record.untrained = self._accuracies(self._all)

    def steps_are_due(self, step: int) -> bool:
        every = self.options.every_steps
        return every is not None and step // every > len(self.record.anytime)

    def anytime(self) -> dict[str, float]:
        self.record.anytime.append(fmean(self._accuracies(list(self._seen))))
        return {"accuracy/anytime": self.record.anytime[-1]}

    def is_due(self, experience: Experience) -> bool:
        every = self.options.every
        return experience.evaluate and every > 0 and (self.record.boundaries + 1) % every == 0

    def after(self, experience: Experience) -> dict[str, float]:
        """Add a row to the accuracy matrix, and return its figures for the log."""
        tests = [*self._seen, *(self._all or [])[len(self._seen) :]]
        figures = {}
        if experience.validation is not None:
            figures["accuracy/validation"] = self._accuracies([experience.validation])[0]
        row = self._accuracies(tests)
        self.record.matrix.append(row)
        self.record.evaluated_after.append(experience.index)
        self.record.seen.append(len(self._seen))
        figures["accuracy/mean"] = fmean(row[: len(self._seen)])
        return figures | {f"accuracy/test_{column}": value for column, value in enumerate(row)}

    def _accuracies(self, tests: list[Images]) -> list[float]:
        context, sizes = self._context, [len(test) for test in tests]
        images = join(tests)
        context.check_tasks(images)
        columns = torch.from_numpy(np.repeat(np.arange(len(tests)), sizes)).to(context.device)
        right = torch.zeros(len(tests), dtype=torch.int64, device=context.device)
        with closing(context.rows_of(images)) as batches:
            for rows in batches:
                hits = self._strategy.predict(rows).argmax(1) == rows.y
                right.index_add_(0, columns[rows.index], hits.long())
                self._between_batches()
        return [
            hits / size for hits, size in zip(distributed.total(right).tolist(), sizes, strict=True)
        ]
