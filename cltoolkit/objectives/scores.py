"""All metrics of a run. The first is its score."""

from collections.abc import Mapping, Sequence
from typing import Any

from cltoolkit.base.errors import InputError
from cltoolkit.objectives.base import Objective, require_objective
from cltoolkit.objectives.classification import top
from cltoolkit.objectives.metrics import Metric, as_metrics


def all_metrics(
    objective: Objective, own: Mapping[str, Any] | None, top_k: Sequence[int] | None
) -> dict[str, Metric]:
    """The objective's, then the top-k accuracies, then the user's."""
    require_objective(objective)
    given = objective.metrics()
    metrics = as_metrics(given)
    score = next(iter(given.values()), None)
    if not isinstance(getattr(score, "higher_is_better", None), bool):
        raise InputError(
            f"The first of {type(objective).__name__}.metrics() is the run's score, so it must "
            "say which way is better. Give it as cltoolkit.objectives.Mean(function, "
            "higher_is_better=True), or as an object with terms, value and higher_is_better."
        )
    if top_k and not objective.has_classes:
        raise InputError("eval.top_k is for classification. Leave it out.")
    metrics |= {f"top_{count}": top(count) for count in top_k or ()}
    return metrics | as_metrics(own or {}, taken=metrics)
