"""Several views of a sample: its row is repeated under other keys, as if in a further group."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cltoolkit.augment.transforms import Transform, Transforms
from cltoolkit.base.errors import InputError, whole_number
from cltoolkit.base.keys import key_of
from cltoolkit.loading.batch import Job, Pass
from cltoolkit.sampling.epoch import Draw
from cltoolkit.strategies.phase import Group
from cltoolkit.strategies.rows import Columns


class _Later(NamedTuple):
    group: int
    view: int  # from 1


class Views:
    def __init__(self, groups: Sequence[Group]) -> None:
        self._given = [group.views for group in groups]
        self.have_own_transforms = any(isinstance(views, Sequence) for views in self._given)
        self.counts = [_count(views) for views in self._given]
        self.later = [
            _Later(group, view)
            for group, count in enumerate(self.counts)
            for view in range(1, count)
        ]

    def transforms(self, usual: Transforms) -> list[Transform | None] | None:
        """One for each group, then for each later view. None where `usual` serves as it is."""
        listed: list[Any] = list(usual) if isinstance(usual, list | tuple) else [usual]
        if not self.have_own_transforms and (len(listed) == 1 or not self.later):
            return None

        def of(group: int, view: int) -> Transform | None:
            views: Any = self._given[group]
            return (
                views[view] if isinstance(views, Sequence) else listed[min(group, len(listed) - 1)]
            )

        return [
            *(of(group, 0) for group in range(len(self._given))),
            *(of(*one) for one in self.later),
        ]

    def added_to(self, work: Pass) -> Pass:
        if not self.later:
            return work
        return replace(
            work,
            job=lambda start, stop: self._repeated(work.job(start, stop)),
            global_job=None,  # a sample's views must stay on one rank
            local_batch_size=work.local_batch_size * max(self.counts),
        )

    def _repeated(self, job: Job) -> Job:
        draw = job.draw
        groups = len(self.counts)
        step_of = np.repeat(np.arange(len(draw.local_counts)), draw.local_counts.sum(1))
        originals = [np.arange(len(draw.group))]
        keys = [draw.key]
        numbers = [draw.group]
        for number, later in enumerate(self.later, groups):
            originals.append(np.flatnonzero(draw.group == later.group))
            keys.append(draw.key[originals[-1]] ^ key_of("view", later.view))
            numbers.append(np.full(len(originals[-1]), number))
        original = np.concatenate(originals)
        order = np.argsort(step_of[original], kind="stable")
        columns = [*range(groups), *(later.group for later in self.later)]
        repeated = Draw(
            draw.global_counts[:, columns],
            draw.local_counts[:, columns],
            np.concatenate(numbers)[order],
            draw.index[original[order]],
            np.concatenate(keys)[order],
        )
        return Job(repeated, job.positions[original[order]])

    def cut(self, columns: Columns, local_counts: list[int]) -> list[list[Columns]]:
        """Each group's later views in a batch."""
        views: list[list[Columns]] = [[] for _ in self.counts]
        start = sum(local_counts[: len(self.counts)])
        for later, count in zip(self.later, local_counts[len(self.counts) :], strict=True):
            views[later.group].append(columns.take(slice(start, start + count)))
            start += count
        return views


def _count(views: object) -> int:
    if callable(views):
        raise InputError("A group's views is one transform. Give a number, or a list of them.")
    return whole_number("A group's views", len(views) if isinstance(views, Sequence) else views, 1)
