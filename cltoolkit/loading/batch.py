"""What a loader yields, and the work from which backends make it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from cltoolkit.augment.pipelines import Pipelines
from cltoolkit.data.dataset import Dataset
from cltoolkit.sampling.epoch import Draw
from cltoolkit.sampling.sampler import DistributedGroupSampler, spans


@dataclass(slots=True, eq=False)
class Batch:
    """This rank's rows of one global batch, ordered by group. Nothing ever overwrites them.

    Attributes:
        x: The inputs. Images are [rows, channels, height, width].
        y: The labels, [rows], or the samples' other targets.
        task: Each row's task label; 0 where there are no tasks.
        id: Each sample's identity, the same in every subset and run. `id % 2**32` is its row in its
            source.
        group: Each row's place in the list of groups.
        index: Each sample's place in its group.
        local_counts: The rows of each group on this rank.
        global_counts: The rows of each group over all ranks.
        loss_scale: This rank's mean loss times this gives the global mean under DDP.
    """

    x: Any
    y: Any
    task: torch.Tensor
    id: torch.Tensor
    group: torch.Tensor
    index: torch.Tensor
    local_counts: list[int]
    global_counts: list[int]
    loss_scale: float

    def __len__(self) -> int:
        return len(self.id)

    def __iter__(self) -> NoReturn:
        raise TypeError("A Batch is not unpacked. Take its fields by name: batch.x, batch.y.")


class Job(NamedTuple):
    """This rank's rows for a run of steps."""

    draw: Draw
    positions: np.ndarray  # [rows], places in the pass's data

    @property
    def sizes(self) -> list[int]:
        """The rows of each step."""
        return [sum(counts) for counts in self.draw.local_counts.tolist()]


@dataclass
class Pass:
    """A run of steps over fixed data."""

    data: Dataset
    pipelines: Pipelines
    job: Callable[[int, int], Job]  # for the steps from start up to stop; called in order
    start: int
    stop: int | None
    local_batch_size: int
    world: int
    # For each of those steps, the `first` for which this rank has the rows `[first::world]`.
    first_rows: Callable[[int, int], np.ndarray]
    # The same steps for all ranks together. A pass uses only one of the two jobs, and whoever
    # replaces `job` must replace this or set it to None.
    global_job: Callable[[int, int], Job] | None = None
    rank: int | None = None  # None: this process's rank in its group
    evaluation: bool = False  # chooses between the user's two FFCV pipelines

    def jobs(self, most_steps: int) -> Iterator[Job]:
        return (self.job(start, stop) for start, stop in spans(self.start, self.stop, most_steps))


def sampled_pass(
    data: Dataset,
    pipelines: Pipelines,
    sampler: DistributedGroupSampler,
    epoch: int,
    start: int = 0,
    *,
    evaluation: bool = False,
) -> Pass:
    """The rest of one of `sampler`'s epochs. `data` is the concatenation of its groups."""
    plan = sampler.plan(epoch)
    offsets = np.cumsum([0, *sampler.group_sizes])

    def job(rank: int, world: int, first: int, stop: int) -> Job:
        draw = plan.draw(first, stop, rank, world)
        return Job(draw, offsets[draw.group] + draw.index)

    return Pass(
        data,
        pipelines,
        job=partial(job, sampler.rank, sampler.num_replicas),
        start=start,
        stop=plan.steps,
        local_batch_size=-(-sampler.batch_size // sampler.num_replicas),
        world=sampler.num_replicas,
        first_rows=partial(plan.first_rows, rank=sampler.rank, world=sampler.num_replicas),
        global_job=partial(job, 0, 1),
        rank=sampler.rank,
        evaluation=evaluation,
    )


def labels_of(job: Job, rows: Dataset) -> np.ndarray:
    """y, task, id, group and index of a job's `rows`, as one array [5, rows]."""
    return np.array(
        (rows.known_targets, rows.known_tasks, rows.ids, job.draw.group, job.draw.index)
    )


def split(job: Job, x: Any, labels: Sequence[Any], world: int) -> Iterator[Batch]:
    """Cut a job's results into its batches. They are numpy arrays or tensors."""
    sizes = job.sizes
    columns = [list(pieces(column, sizes)) for column in (x, *labels)]  # cheaper all at once
    return assembled(job, zip(*columns, strict=True), world)


def assembled(job: Job, fields: Iterable[Sequence[Any]], world: int) -> Iterator[Batch]:
    """A job's batches, from the x, y, task, id, group and index of each."""
    local_counts = job.draw.local_counts.tolist()
    global_counts = job.draw.global_counts.tolist()
    for own, local, whole in zip(fields, local_counts, global_counts, strict=True):
        yield Batch(*own, local, whole, sum(local) * world / (sum(whole) or 1))  # type: ignore


def pieces(column: Any, sizes: list[int]) -> Iterable[Any]:
    if isinstance(column, np.ndarray):  # a tensor each, so that saving one does not save them all
        bounds = pairwise(accumulate(sizes, initial=0))
        return (torch.from_numpy(column[start:stop]) for start, stop in bounds)
    return [column] if len(sizes) == 1 else column.split(sizes)
