"""A batch as a strategy sees it. Means are over the global batch, whichever rows this rank has."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch.nn import functional

from cltoolkit.strategies.base import Context


class Columns(NamedTuple):
    x: torch.Tensor  # [rows, channels, height, width]
    y: torch.Tensor
    task: torch.Tensor
    index: torch.Tensor  # type: ignore[assignment]  # in the row's group; for a buffer, its slot


class Rows:
    """This rank's share of some rows of a global batch. It may be empty."""

    def __init__(self, context: Context, columns: Columns, global_count: int, shares: int) -> None:
        self.context, self.global_count = context, global_count
        self.x, self.y, self.task, self.index = columns
        self._shares = shares  # ranks times micro-batches: their gradients are averaged

    @cached_property
    def logits(self) -> torch.Tensor:
        """[rows, classes]"""
        return self.context.logits(self.x, self.task)

    @cached_property
    def features(self) -> torch.Tensor:
        """[rows, features], from a forward pass of their own."""
        return self.context.features(self.x, self.task)

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        """This rank's part of the global mean of `values` [rows, ...]. It is 0 for no rows."""
        per_row = values.shape[1:].numel()
        return values.sum() * (self._shares / max(self.global_count * per_row, 1))

    def cross_entropy(self, logits: torch.Tensor | None = None) -> torch.Tensor:
        """The mean cross-entropy of `logits`, or of the model's."""
        logits = self.context.masked(self.logits) if logits is None else logits
        if 0 < self.global_count == self._shares * len(self.y):
            return functional.cross_entropy(logits, self.y)
        return self.mean(functional.cross_entropy(logits, self.y, reduction="none"))


class Step(Rows):
    """The rows of all joint groups, which share one forward pass."""

    def __init__(
        self,
        context: Context,
        columns: Columns,
        local_counts: list[int],
        global_counts: list[int],
        joint_groups: int,
        shares: int,
    ) -> None:
        self._all, self._joint_groups = columns, joint_groups
        self._local_counts, self._global_counts = local_counts, global_counts
        if joint_groups < len(local_counts):
            columns = Columns(*(column[: sum(local_counts[:joint_groups])] for column in columns))
        super().__init__(context, columns, sum(global_counts[:joint_groups]), shares)

    @cached_property
    def new(self) -> Rows:
        """The first group."""
        return self.group(0)

    @cached_property
    def replayed(self) -> Rows:
        """The second group. Its `global_count` is 0 while the buffer is empty."""
        return self.group(1)

    def group(self, number: int) -> Rows:
        start = sum(self._local_counts[:number])
        span = slice(start, start + self._local_counts[number])
        columns = Columns(*(column[span] for column in self._all))
        rows = Rows(self.context, columns, self._global_counts[number], self._shares)
        if number < self._joint_groups:
            rows.logits = self.logits[span]
        return rows

    def parts(self, count: int) -> list["Step"]:
        """Micro-batches, cut as ranks cut a global batch."""
        parts = []
        for part in range(count):
            counts, start = [], 0
            for size in self._local_counts:
                counts.append(
                    len(range(part, start + size, count)) - len(range(part, start, count))
                )
                start += size
            columns = Columns(*(column[part::count] for column in self._all))
            shape = counts, self._global_counts, self._joint_groups, self._shares * count
            parts.append(Step(self.context, columns, *shape))
        return parts

    def join(self, parts: list["Step"]) -> None:
        """Take the logits that the micro-batches made."""
        if all("logits" in vars(part) for part in parts):
            self.logits = parts[0].logits.new_empty(len(self.y), *parts[0].logits.shape[1:])
            for number, part in enumerate(parts):
                self.logits[number :: len(parts)] = part.logits.detach()


def only(logits: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
    """`logits`, with minus infinity for all but `classes`."""
    return logits + logits.new_full(logits.shape[-1:], -torch.inf).index_fill_(0, classes, 0)
