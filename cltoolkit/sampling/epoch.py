"""One epoch of global batches, any step of which can be computed alone."""

from typing import NamedTuple

import numpy as np

from cltoolkit.base.jit import kernel, mix
from cltoolkit.sampling.permutation import permute
from cltoolkit.sampling.quotas import Quotas, shrink


class Draw(NamedTuple):
    """One rank's rows for a run of steps. Rows are ordered by step, then by group."""

    global_counts: np.ndarray  # [steps, groups]
    local_counts: np.ndarray  # [steps, groups]
    group: np.ndarray  # [rows]
    index: np.ndarray  # type: ignore[assignment]  # [rows], within the group
    key: np.ndarray  # [rows], for augmentation


class Epoch:
    """The batches of epoch `number`. It ends when `lead` has been seen once; never, for None.

    With `covers_all`, `lead` is the slowest group, and the last batch completes the others too.
    """

    def __init__(
        self,
        sizes: np.ndarray,
        quotas: Quotas,
        lead: int | None,
        *,
        number: int,
        key: int,
        shuffle: bool,
        drop_last: bool,
        oversample: bool,
        covers_all: bool,
    ) -> None:
        self.sizes = sizes
        self.quotas = quotas
        self.key = key
        self.shuffle = shuffle
        self.oversample = oversample
        self.steps: int | None = None
        self._first = 0
        self._tail = np.empty((0, len(sizes)), np.int64)
        if lead is not None:
            steps = quotas.steps_for(lead, int(sizes[lead]))
            # Short epochs go on where the last left off, so rare groups get their turn. That is
            # only done where it cannot change the epoch's length.
            self._first = number * steps if quotas.is_whole(lead) and not covers_all else 0
            self.steps = self._shape_tail(lead, steps, drop_last, covers_all)

    def _shape_tail(self, lead: int, steps: int, drop_last: bool, covers_all: bool) -> int:
        left = int(self.sizes[lead]) - self.quotas.position(lead, steps - 1)
        ending = self.quotas.counts(self._first + max(steps - 2, 0), self._first + steps)
        last = ending[-1]
        quota = int(ending[-1, lead])
        if left == quota:
            return steps
        if drop_last:
            return steps - 1
        weighted = last > 0
        last[lead] = 0
        last[:] = shrink(last, left, quota)
        if covers_all:
            last[:] = np.maximum(last, (self.sizes - self.quotas.positions(steps - 1)) * weighted)
        last[lead] = left
        if steps > 1 and 2 * last.sum() < self.quotas.batch_size:
            both = ending.sum(0)
            ending[0] = shrink(both, 1, 2)
            if ending[0].sum() % 2 and not both.sum() % 2 and not self.quotas.batch_size % 2:
                # Two even batches, as a DataLoader would give, since Mixup takes rows in pairs.
                ending[0, lead] += 1 if ending[0, lead] < both[lead] - 1 else 0
            ending[1] = both - ending[0]
        self._tail = ending
        return steps

    def positions(self, start: int, stop: int) -> np.ndarray:
        """Rows that each group has had before each step from `start` to `stop` inclusive."""
        tail_start = stop if self.steps is None else self.steps - len(self._tail)
        base = min(start, tail_start)
        positions = np.zeros((stop - base + 1, len(self.sizes)), np.int64)
        if base:
            positions[0] = self.quotas.positions(self._first + base)
            positions[0] -= self.quotas.positions(self._first)
        full = min(stop, tail_start) - base
        positions[1 : full + 1] = self.quotas.counts(self._first + base, self._first + base + full)
        positions[full + 1 :] = self._tail[: stop - base - full]
        positions = positions.cumsum(0)[start - base :]
        return positions if self.oversample else np.minimum(positions, self.sizes)

    def draw(self, start: int, stop: int, rank: int, world: int) -> Draw:
        """A rank's rows of the steps from `start` up to `stop`."""
        positions = self.positions(start, stop)
        firsts = self.first_rows(start, stop, rank, world)
        return Draw(*_draw(positions, self.sizes, start, self.key, self.shuffle, firsts, world))

    def first_rows(self, start: int, stop: int, rank: int, world: int) -> np.ndarray:
        """For each step, the `first` for which a rank has the global batch's `[first::world]`."""
        if world == 1 or len(self.sizes) == 1:
            return np.full(stop - start, rank)
        return rotated(self.key, start, stop, rank, world)


@kernel
def rotated(key: int, start: int, stop: int, rank: int, world: int) -> np.ndarray:
    """In each round of `world` steps, a rank has each place once, so it gets each group's share.

    The key decides where a round begins. Otherwise a group that comes every `world` steps, or an
    epoch of one step, would always fall to the same ranks.
    """
    firsts = np.empty(stop - start, np.int64)
    for step in range(start, stop):
        firsts[step - start] = (rank + step + mix(mix(key, -1), step // world) % world) % world
    return firsts


@kernel
def _draw(
    positions: np.ndarray,
    sizes: np.ndarray,
    first_step: int,
    key: int,
    shuffle: bool,
    firsts: np.ndarray,
    world: int,
) -> tuple[np.ndarray, ...]:
    steps = len(positions) - 1
    groups = len(sizes)
    global_counts = np.empty((steps, groups), np.int64)
    local_counts = np.empty((steps, groups), np.int64)
    rows = 0
    for step in range(steps):
        size = 0
        for group in range(groups):
            global_counts[step, group] = positions[step + 1, group] - positions[step, group]
            size += global_counts[step, group]
        rows += (size - firsts[step] + world - 1) // world
    row_group = np.empty(rows, np.int64)
    row_index = np.empty(rows, np.int64)
    row_key = np.empty(rows, np.int64)
    row = 0
    for step in range(steps):
        step_key = mix(mix(key, 0), first_step + step)
        slot = firsts[step]
        group_start = 0
        for group in range(groups):
            first_row = row
            group_key = mix(key, 1 + group)
            while slot < group_start + global_counts[step, group]:
                position = positions[step, group] + slot - group_start
                lap = position // sizes[group]
                index = position % sizes[group]
                if shuffle:
                    index = permute(index, sizes[group], mix(group_key, lap))
                row_group[row] = group
                row_index[row] = index
                row_key[row] = mix(step_key, slot)
                row += 1
                slot += world
            local_counts[step, group] = row - first_row
            group_start += global_counts[step, group]
    return global_counts, local_counts, row_group, row_index, row_key
