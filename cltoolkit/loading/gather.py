"""Batches of rows that are numbers already: tokens, or cached features. They need only a gather."""

import resource
from collections.abc import Generator, Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch

from cltoolkit.base.errors import InputError
from cltoolkit.data.dataset import Dataset
from cltoolkit.loading.batch import Batch, Job, Pass, assembled, labels_of, pieces
from cltoolkit.loading.prefetcher import DeviceFeed

JOB_ROWS = 2**13
MAX_JOB_STEPS = 256
# Reading ahead costs a system call for each row. It goes on for so many jobs after one that had to
# read from a disk.
JOBS_READ_AHEAD = 32


def batches(work: Pass, feed: DeviceFeed) -> Generator[Batch, None, None]:
    data = work.data.compact()
    _require_one_shape(data)
    steps = min(max(JOB_ROWS // max(work.local_batch_size, 1), 1), MAX_JOB_STEPS)
    taken = ((job, data.take(job.positions)) for job in work.jobs(steps))
    jobs_to_read_ahead = 0
    for present, following in pairwise(chain(taken, [None])):
        assert present is not None
        job, rows = present
        reads_before = _disk_reads()
        if jobs_to_read_ahead > 0 and following is not None:
            _read_ahead(following[1])
        yield from assembled(job, _fields(job, rows, feed), work.world)
        has_read = _disk_reads() > reads_before
        jobs_to_read_ahead = JOBS_READ_AHEAD if has_read else jobs_to_read_ahead - 1


def _disk_reads() -> int:
    """A count that grows when this thread waits for a mapped page, or has one read ahead."""
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_majflt + usage.ru_inblock


def _read_ahead(rows: Dataset) -> None:
    for source, where in rows.by_source():
        source.read_ahead(rows.rows[where])


def _fields(job: Job, rows: Dataset, feed: DeviceFeed) -> Iterator[list[Any]]:
    """The tensors of each batch. A source's own targets take the place of the labels."""
    on_cpu = feed.device.type == "cpu"
    as_tensor = torch.from_numpy if on_cpu else feed.send
    sizes = job.sizes
    labels = labels_of(job, rows)[1 if rows.has_own_targets else 0 :]
    label_columns = [pieces(column, sizes) for column in (labels if on_cpu else feed.send(labels))]
    for columns, *rest in zip(_gathered(rows, sizes), *label_columns, strict=True):
        yield [*map(as_tensor, columns), *rest]


def _gathered(rows: Dataset, sizes: list[int]) -> Iterator[list[np.ndarray]]:
    """One batch at a time, so that the next can use the same memory while it is in the cache."""
    starts = np.cumsum([0, *sizes])
    in_job = np.arange(len(rows))
    in_batch = in_job - np.repeat(starts[:-1], sizes)
    shares = [
        (source, rows.rows[where], in_batch[where], in_job[where].searchsorted(starts).tolist())
        for source, where in rows.by_source()
    ]
    empty_columns = rows.sources[0].empty_columns
    for step, size in enumerate(sizes):
        columns = empty_columns(size)
        for source, own_rows, places, bounds in shares:
            span = slice(bounds[step], bounds[step + 1])
            source.gather(own_rows[span], places[span], columns)
        yield columns


def _require_one_shape(data: Dataset) -> None:
    shapes = {source.empty_columns(0)[0].shape[1:] for source in data.sources}
    if len(shapes) > 1:
        first, second = sorted(shapes)[:2]
        raise InputError(
            f"Rows of the shapes {first} and {second} cannot share a batch. Give all corpora one "
            "length."
        )
