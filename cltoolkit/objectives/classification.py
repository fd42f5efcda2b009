"""One class for each sample."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from cltoolkit.base.errors import InputError
from cltoolkit.objectives.base import Objective
from cltoolkit.objectives.metrics import Mean


class Classification(Objective):
    """One class for each sample: cross-entropy, scored as "accuracy". It is the default.

    For another loss over classes, derive from it and write `losses`. The run then keeps its
    accuracy and its growing heads.
    """

    has_classes = True

    def losses(self, outputs: torch.Tensor, rows: Any) -> torch.Tensor:
        return functional.cross_entropy(outputs, rows.y, reduction="none")

    def metrics(self) -> dict[str, Any]:
        return {"accuracy": Mean(_is_right)}

    def check(self, x: Any, y: Any) -> None:
        if np.prod(getattr(y, "shape", ())) > 1:
            raise InputError(
                f"A sample's target has the shape {tuple(y.shape)}, and the objective is to "
                "classify. For tokens, pass objective=cltoolkit.objectives.LanguageModel()."
            )


def is_cross_entropy(objective: Objective) -> bool:
    kind = type(objective)
    return kind.losses is Classification.losses and kind.weights is Objective.weights


def _is_right(scores: torch.Tensor, rows: Any) -> torch.Tensor:
    return scores.argmax(1) == rows.y


def top(count: int) -> Mean:
    def is_among_best(scores: torch.Tensor, rows: Any) -> torch.Tensor:
        best = scores.topk(min(count, scores.shape[1]))
        # A class that is ruled out is no guess, though it may fill a place.
        return ((best.indices == rows.y[:, None]) & (best.values > -torch.inf)).any(1)

    return Mean(is_among_best)
