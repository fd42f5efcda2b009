"""What a loader yields, and the work from which backends make it."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol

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


class Block(NamedTuple):
    """The inputs of one or more steps, as a backend has made them."""

    x: Any
    y: Any = None  # None where the targets are the labels
    finish: Callable[[Any], Any] | None = (
        None  # makes the inputs from `x`, once it is on the device
    )
    keeps_layout: bool = False  # its images stay in the memory format that they have


class Chunk(NamedTuple):
    """What a backend yields for a job."""

    job: Job
    labels: np.ndarray  # from `labels_of`. If the blocks have a y, it may lack its first row
    blocks: Block | Iterable[Block]  # one for all steps, or one for each


def labels_of(job: Job, rows: Dataset, tasks: Any = None) -> np.ndarray:
    """Return the y, task, id, group and index of a job's `rows`, as one array [5, rows].

    With `tasks`, a worker has read the samples, and no label is looked up.
    """
    first = (rows.targets, rows.tasks) if tasks is None else (rows.known_targets, tasks)
    return np.array((*first, rows.ids, job.draw.group, job.draw.index))


class Backend(Protocol):
    """A way to make batches on the host. The engine takes the first of a list that can."""

    name: str

    def unsupported(self, data: Dataset, pipelines: Pipelines, evaluation: bool) -> str | None:
        """Return why it cannot serve `data`, if it cannot. This builds no store."""

    def prepare(self, data: Dataset) -> None:
        """Build and open the stores that a pass over `data` will read."""

    def chunks(self, work: Pass) -> Generator[Chunk, None, None]: ...

    def close(self) -> None:
        """Stop all threads and workers. A later pass starts new ones."""
