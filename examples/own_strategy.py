"""A strategy of your own. `cltoolkit train examples/own_strategy.toml` trains with it."""

import torch

from cltoolkit.strategies import Buffer, Group, Strategy


class AnchoredReplay(Strategy):
    """Replay that also keeps the replayed samples' logits near the previous model's."""

    def __init__(self, buffer_size=1000, pull=0.1):
        self.buffer = Buffer(buffer_size)
        self.pull = pull
        self.teacher = None

    def groups(self, context):
        size = context.batch_size
        return [Group(context.experience.train, size), Group(self.buffer, size)]

    def loss(self, step):
        loss, old = step.cross_entropy(), step.replayed
        if self.teacher is not None:
            with torch.no_grad():
                before = self.teacher(old.x, old.task)
            gap = (old.logits[:, : before.shape[1]] - before).square()
            loss = loss + self.pull * old.mean(gap)  # a mean over all ranks' rows
        return loss

    def end_experience(self, context):
        self.teacher = context.frozen_model()
