"""Exemplars that are chosen by herding, and mixed into the new data."""

import numpy as np
import torch
from torch.nn import functional

from cltoolkit.base.errors import InputError
from cltoolkit.memory import Buffer
from cltoolkit.strategies.base import Strategy
from cltoolkit.strategies.phase import Group
from cltoolkit.strategies.rows import Context, Rows
from cltoolkit.strategies.tools import grouped, join, refuse_tasks, whole_number

BUFFER_SIZE = 1000
_MOST_EXEMPLARS = 1_000_000  # the slots of a buffer that grows with the classes


class ExemplarReplay(Strategy):
    """Trains on the new data and the exemplars as one dataset. Most class-incremental methods do.

    A class that returns keeps the exemplars that it has.

    Args:
        buffer_size: Exemplars in all, shared evenly by the classes so far.
        exemplars_per_class: In place of `buffer_size`, for a memory that grows.
    """

    needs_cross_entropy = True
    takes_features = True
    buffer: Buffer
    exemplars_per_class: int | None = None

    def __init__(
        self, buffer_size: int = BUFFER_SIZE, exemplars_per_class: int | None = None
    ) -> None:
        if exemplars_per_class is not None:
            if buffer_size != BUFFER_SIZE:
                raise InputError("buffer_size and exemplars_per_class are both set. Keep one.")
            self.exemplars_per_class = whole_number("exemplars_per_class", exemplars_per_class, 1)
            buffer_size = _MOST_EXEMPLARS
        self.buffer = Buffer(buffer_size, update="manual")

    def quota(self, classes: int) -> int:
        """The exemplars of each class, when there are so many."""
        return self.exemplars_per_class or self.buffer.size // classes

    def begin_experience(self, context: Context) -> None:
        refuse_tasks(self, context)
        classes = len(context.classes)
        if not self.quota(classes):
            raise InputError(
                f"{type(self).__name__} needs an exemplar per class. Raise buffer_size to "
                f"{classes}."
            )

    def groups(self, context: Context) -> list[Group]:
        return [Group(join([context.experience.train, self.buffer.images]), context.batch_size)]

    def end_experience(self, context: Context) -> None:
        self.choose_exemplars(context)

    def choose_exemplars(self, context: Context) -> None:
        """Cut the old classes down to their quota, and herd the new ones."""
        train = context.experience.train
        quota = self.quota(len(context.classes))
        held = dict(grouped(self.buffer.images.targets))
        keep = [slots[:quota] for slots in held.values()]
        add = []
        for label, members in grouped(train.targets):
            if label not in held:
                features = context.gather(train.subset(members), unit_features)
                add.append(members[herd(features, quota)])
        self.buffer.select(np.concatenate([[], *keep]), np.concatenate([[], *add]))


def herd(features: torch.Tensor, count: int) -> list[int]:
    """Rows of `features`, in the order that keeps their running mean nearest the mean of all."""
    # In float64 on the CPU, so that all ranks break near-ties the same way.
    points = features.double().cpu().numpy()
    mean = points.mean(0)
    lengths = np.square(points).sum(1)
    chosen = []
    total = np.zeros_like(mean)
    for size in range(1, min(count, len(points)) + 1):
        best = int((lengths - 2 * points @ (size * mean - total)).argmin())
        chosen.append(best)
        total += points[best]
        lengths[best] = np.inf
    return chosen


def unit_features(rows: Rows) -> torch.Tensor:
    return functional.normalize(rows.features)
