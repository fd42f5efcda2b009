"""Synaptic intelligence."""

import torch

from cltoolkit.strategies.base import Context, Strategy, Tensors
from cltoolkit.strategies.step import Step


class SI(Strategy):
    """Adds strength * sum of importance * (w - w*)^2. Importance comes from lowering the loss.

    Zenke et al. 2017, "Continual Learning Through Synaptic Intelligence". The path integral uses
    the gradient without the penalty.
    """

    def __init__(self, strength: float = 1, damping: float = 0.1) -> None:
        self.strength, self.damping = strength, damping
        self.importance: Tensors = {}
        self.anchor: Tensors = {}
        self.path: Tensors = {}
        self.pending: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}

    def begin_experience(self, context: Context) -> None:
        self.importance, self.path = context.padded(self.importance), context.padded({})
        self.anchor = {name: weight.detach().clone() for name, weight in context.parameters.items()}

    @torch.no_grad()
    def adjust_gradients(self, step: Step) -> None:
        for name, weight in step.context.parameters.items():
            if weight.grad is not None:
                # fp16 overflows now and then, and that step is skipped.
                self.pending[name] = weight.grad.nan_to_num(0, 0, 0), weight.clone()
                drift = weight - self.anchor[name]
                weight.grad.addcmul_(self.importance[name], drift, value=2 * self.strength)

    @torch.no_grad()
    def after_step(self, step: Step) -> None:
        while self.pending:
            name, (gradient, before) = self.pending.popitem()
            self.path[name].addcmul_(gradient, before.sub_(step.context.parameters[name]))

    @torch.no_grad()
    def end_experience(self, context: Context) -> None:
        for name, weight in context.parameters.items():
            moved = weight - self.anchor[name]
            self.importance[name] += self.path[name] / (moved.square() + self.damping)
