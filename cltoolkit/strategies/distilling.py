"""The loss that BiC and WA share."""

import torch

from cltoolkit.base.errors import InputError
from cltoolkit.strategies.step import Step
from cltoolkit.strategies.tools import number_within

_LEAST_TEMPERATURE = 0.01


def checked_temperature(temperature: float) -> float:
    return number_within("temperature", temperature, _LEAST_TEMPERATURE)


def weighed_by_classes(step: Step, taught: torch.Tensor, temperature: float) -> torch.Tensor:
    """(1 - share) cross-entropy + share distillation, where the share is that of old classes.

    `taught` are the teacher's logits, [rows, classes]. There is no factor of temperature squared.
    """
    old = step.context.old_classes
    share = len(old) / len(step.context.classes)
    if share == 1:
        raise InputError(
            f"Experience {step.context.experience.index} brings no new class, so this method would "
            "give its labels a weight of 0. Use a class-incremental stream, or another strategy."
        )
    targets = (taught[:, old] / temperature).softmax(1)
    guesses = (step.logits[:, old] / temperature).log_softmax(1)
    return (1 - share) * step.loss() - share * step.mean((targets * guesses).sum(1))
