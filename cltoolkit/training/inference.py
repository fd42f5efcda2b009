"""Use a finished run's model on further data."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from cltoolkit.data.user_code.seeding import seeded
from cltoolkit.strategies.rows import Context
from cltoolkit.training.eval.held_out import HeldOutSets
from cltoolkit.training.eval.scorer import Scorer
from cltoolkit.training.hooks import Hooks
from cltoolkit.training.position import Position


@dataclass(frozen=True)
class Inference:
    scorer: Scorer
    tests: HeldOutSets
    context: Context
    hooks: Hooks
    position: Position

    def evaluate(self, dataset: Any) -> dict[str, float]:
        with self._seeded():
            return self.scorer.evaluate(dataset, self.context, _no_pause)

    def predict(self, dataset: Any) -> torch.Tensor:
        with self._seeded():
            return self.scorer.predictions(dataset, self.context, _no_pause).cpu()

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        with seeded(0):
            self.hooks.seed("evaluation", self.position.step)
            yield


def _no_pause() -> None:
    pass
