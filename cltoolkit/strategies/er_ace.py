"""Experience replay with an asymmetric cross-entropy."""

import torch

from cltoolkit.strategies.replay import Replay
from cltoolkit.strategies.step import Step, only


class ERACE(Replay):
    """New samples compete only with the classes in their batch, so they do not push old ones down.

    Caccia et al. 2022, "New Insights on Reducing Abrupt Representation Change in Online Continual
    Learning". Replayed samples compete with all classes seen so far.
    """

    def __init__(
        self,
        buffer_size: int = 1000,
        replay_batch_size: int | None = None,
        buffer: str = "reservoir",
        buffer_update: str = "step",
    ) -> None:
        super().__init__(buffer_size, replay_batch_size, buffer, buffer_update)

    def loss(self, step: Step) -> torch.Tensor:
        new, replayed, context = step.new, step.replayed, step.context
        incoming = new.cross_entropy(only(new.logits, context.new_labels()))
        return incoming + replayed.cross_entropy(only(replayed.logits, context.classes))
