"""Learning without forgetting."""

from collections.abc import Callable

import torch

from cltoolkit.strategies.base import Context, Strategy
from cltoolkit.strategies.step import Step


class LwF(Strategy):
    """Distils the previous model's outputs for old classes, or for each old task's head.

    Li and Hoiem 2017, "Learning without Forgetting", without its warm-up of the new head. The term
    is multiplied by the squared temperature, as in Hinton et al. 2015.
    """

    def __init__(self, alpha: float = 1, temperature: float = 2) -> None:
        self.alpha, self.temperature = alpha, temperature
        self.teacher: Callable[..., torch.Tensor] | None = None

    def extra_loss(self, step: Step) -> torch.Tensor | None:
        if self.teacher is None:
            return None
        context, teacher = step.context, self.teacher(step.x, None)
        if teacher.ndim == 3:  # [rows, tasks, classes]
            student = context.logits(step.x, None)[:, context.old_tasks, : teacher.shape[2]]
            teacher = teacher[:, context.old_tasks]
        else:
            student, teacher = step.logits[:, context.old_classes], teacher[:, context.old_classes]
        soft_targets = (teacher / self.temperature).softmax(-1)
        distance = -(soft_targets * (student / self.temperature).log_softmax(-1)).flatten(1).sum(1)
        return self.alpha * self.temperature**2 * step.mean(distance)

    def end_experience(self, context: Context) -> None:
        self.teacher = context.frozen_model()
