"""The `gather` backend, for rows that are arrays already, such as tokens or cached features."""

import resource
from collections.abc import Generator, Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np

from cltoolkit.augment.pipelines import Pipelines
from cltoolkit.base.errors import InputError
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.source import Gatherable
from cltoolkit.loading.batch import Block, Chunk, Pass, labels_of

JOB_ROWS = 2**13
MAX_JOB_STEPS = 256
# Reading ahead costs a system call for each row. It goes on for so many jobs after one that had to
# read from a disk.
JOBS_READ_AHEAD = 32


class GatherBackend:
    name = "gather"

    def unsupported(self, data: Dataset, pipelines: Pipelines, evaluation: bool) -> str | None:
        if not all(isinstance(source, Gatherable) for source in data.sources):
            return "the rows are not all arrays of a Gatherable source"
        if not pipelines.only_stacks:
            return "there is a collate_fn"
        if any(pipeline.steps for pipeline in pipelines.each):
            raise InputError(
                "Tokens, and other rows that are gathered, go to the model as they are. Leave the "
                "transform out."
            )
        return None

    def prepare(self, data: Dataset) -> None:
        sources: Any = data.sources
        kinds = sorted({_kind_of(source._first_row) for source in sources})
        if len(kinds) > 1:
            raise InputError(
                f"Rows of {kinds[0]} and of {kinds[1]} cannot share a batch. Give all sources one "
                "shape and type, and all corpora one length."
            )

    def chunks(self, work: Pass) -> Generator[Chunk, None, None]:
        steps = min(max(JOB_ROWS // max(work.local_batch_size, 1), 1), MAX_JOB_STEPS)
        taken = ((job, work.data.take(job.positions)) for job in work.jobs(steps))
        sources: Any = work.data.sources
        has_targets = any(len(source._first_row) > 1 for source in sources)
        jobs_to_read_ahead = 0
        for present, following in pairwise(chain(taken, [None])):
            assert present is not None
            job, rows = present
            reads_before = _disk_reads()
            if jobs_to_read_ahead > 0 and following is not None:
                _read_ahead(following[1])
            labels = labels_of(job, rows)[1 if has_targets else 0 :]
            yield Chunk(job, labels, _gathered(rows, job.sizes))
            has_read = _disk_reads() > reads_before
            jobs_to_read_ahead = JOBS_READ_AHEAD if has_read else jobs_to_read_ahead - 1

    def close(self) -> None:
        pass


def _kind_of(columns: list[np.ndarray]) -> str:
    return " with ".join(f"{column.dtype} {column.shape[1:]}" for column in columns)


def _disk_reads() -> int:
    """A count that grows when this thread waits for a mapped page, or has one read ahead."""
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_majflt + usage.ru_inblock


def _read_ahead(rows: Any) -> None:
    for source, _, own in rows.by_source():
        source._read_ahead(own)


def _gathered(rows: Any, sizes: list[int]) -> Iterator[Block]:
    """One step at a time, so that the next can use the same memory while it is in the cache."""
    starts = np.cumsum([0, *sizes])
    in_job = np.arange(len(rows))
    in_batch = in_job - np.repeat(starts[:-1], sizes)
    shares = [
        (source._gather_into, own, in_batch[where], in_job[where].searchsorted(starts).tolist())
        for source, where, own in rows.by_source()
    ]
    kinds = [(column.shape[1:], column.dtype) for column in rows.sources[0]._first_row]
    for step, size in enumerate(sizes):
        columns: list[Any] = [np.empty((size, *shape), dtype) for shape, dtype in kinds]
        for gather_into, own, places, bounds in shares:
            if (start := bounds[step]) < (stop := bounds[step + 1]):
                gather_into(own[start:stop], places[start:stop], columns)
        yield Block(*columns)
