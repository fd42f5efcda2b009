"""The figures of a run, and how they follow from its evaluations."""

from dataclasses import dataclass
from statistics import fmean


@dataclass(frozen=True)
class Results:
    """Accuracies are from 0 to 1. A figure that the run did not measure is None."""

    final_accuracy: float  # the mean over test sets, at the end
    average_accuracy: float  # the mean over evaluations of the mean over seen test sets
    forgetting: float  # how far each earlier test set has fallen from its best
    backward_transfer: float  # how far each has moved since it was learnt
    forward_transfer: float | None  # the gain over the untrained model, just before learning
    anytime_accuracy: float | None  # the mean over evaluations by steps
    accuracy_matrix: list[list[float]]  # a row per evaluation, a column per test set
    evaluated_after: list[int]  # each row's experience
    seen: list[int]  # how many of each row's columns had been trained on
    experiences: int
    steps: int
    train_seconds: float  # data loading included; start-up and evaluation not
    world_size: int
    backend: str
    resumed_from_step: int


def summarise(
    matrix: list[list[float]], seen: list[int], untrained: list[float] | None = None
) -> dict[str, float | None]:
    """The figures that follow from an accuracy matrix."""
    last = matrix[-1]
    forgetting, backward, forward = [], [], []
    for column in range(seen[-1]):
        first = next(row for row, count in enumerate(seen) if count > column)
        learnt = max(row for row, count in enumerate(seen) if count == seen[first])
        if first < len(matrix) - 1 and (seen[first] < seen[-1] or seen[-1] == 1):
            forgetting.append(max(row[column] for row in matrix[first:-1]) - last[column])
        if learnt < len(matrix) - 1:
            backward.append(last[column] - matrix[learnt][column])
        if untrained is not None and first > 0:
            forward.append(matrix[first - 1][column] - untrained[column])
    return {
        "final_accuracy": fmean(last[: seen[-1]]),
        "average_accuracy": fmean(
            fmean(row[:count]) for row, count in zip(matrix, seen, strict=True)
        ),
        "forgetting": fmean(forgetting or [0]),
        "backward_transfer": fmean(backward or [0]),
        "forward_transfer": fmean(forward) if forward else None,
    }
