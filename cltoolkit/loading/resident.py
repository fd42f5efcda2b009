"""Small datasets that live on the GPU whole, and are augmented there."""

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from cltoolkit.augment import planning
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.source import ImageArray, Source
from cltoolkit.loading import prefetcher
from cltoolkit.loading.batch import Batch, Job, Pass, labels_of, split
from cltoolkit.loading.packed import GPU_JOB_BYTES, steps_that_fill
from cltoolkit.loading.prefetcher import DeviceFeed
from cltoolkit.loading.readers import Readers

MAX_SOURCES = 8  # each costs a round of kernel launches per job


class ResidentBackend:
    def __init__(self, readers: Readers, feed: DeviceFeed, limit_in_bytes: int) -> None:
        self._readers = readers
        self._feed = feed
        self._limit = limit_in_bytes
        self._uploaded: weakref.WeakKeyDictionary[Source, torch.Tensor] = (
            weakref.WeakKeyDictionary()
        )

    def suits(self, work: Pass) -> bool:
        """Whether the data is a few arrays that fit beside those uploaded, and is only cropped."""
        sources: Any = work.data.sources
        pipelines = work.pipelines
        needs_kernels = pipelines.resamples or pipelines.stages > 1 or pipelines.has_noise
        if needs_kernels or len(sources) > MAX_SOURCES:
            return False
        if not all(isinstance(source, ImageArray) for source in sources):
            return False
        held: Any = {*sources, *self._uploaded}
        return sum(source.pixels.nbytes for source in held) <= self._limit

    def batches(self, work: Pass) -> Iterator[Batch]:
        example: Any = work.data.sources[0]
        batch_bytes = work.local_batch_size * 4 * example.pixels[0].size
        for job in work.jobs(steps_that_fill(GPU_JOB_BYTES, batch_bytes)):
            x, labels = self._feed.beside_step(lambda: self._make(work, job))  # noqa: B023
            yield from split(job, x, list(labels), work.world)

    def _make(self, work: Pass, job: Job) -> list[Any]:
        feed = self._feed
        rows = work.data.take(job.positions)
        labels = feed.send(labels_of(job, rows))
        if len(rows):
            return [self._pixels(work, rows, job.draw.key, job.draw.group), labels]
        zero = np.zeros(1, np.int64)
        return [self._pixels(work, work.data.take(zero), zero, zero)[:0], labels]

    def _pixels(self, work: Pass, rows: Dataset, keys: np.ndarray, groups: np.ndarray) -> Any:
        feed = self._feed
        plan = planning.plan(self._readers.records(rows), keys, groups, work.pipelines)
        channels, height, width = planning.shape_of(plan.table, work.pipelines)
        table = feed.send(plan.table)
        pixels = torch.empty(
            len(rows), height, width, channels, dtype=torch.uint8, device=feed.device
        )
        for source, where in rows.by_source():
            places = where if isinstance(where, slice) else feed.send(where)
            own_rows = feed.send(rows.rows[where])
            pixels[places] = prefetcher.window(
                self._upload(source), own_rows, table[places], (height, width)
            )
        return feed.finish(pixels, table, work.pipelines)

    def _upload(self, source: Any) -> torch.Tensor:
        if source not in self._uploaded:
            self._uploaded[source] = torch.tensor(source.pixels, device=self._feed.device)
        return self._uploaded[source]
