"""Small datasets that live on the GPU whole, and are augmented there."""

import weakref
from collections.abc import Generator
from functools import partial
from typing import Any

import numpy as np
import torch

from cltoolkit.augment import on_device, planning
from cltoolkit.augment.pipelines import Pipelines
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.arrays import ImageArray
from cltoolkit.data.source import Source
from cltoolkit.loading.batch import Block, Chunk, Job, Pass, labels_of
from cltoolkit.loading.packed import GPU_JOB_BYTES, steps_that_fill, unsupported_by_kernels
from cltoolkit.loading.readers import Readers

MAX_SOURCES = 8  # each costs a round of kernel launches per job


class ResidentBackend:
    name = "packed"  # to users it is a case of that one

    def __init__(self, readers: Readers, device: torch.device, limit_in_bytes: int) -> None:
        self._readers = readers
        self._device = device
        self._limit = limit_in_bytes
        self._uploaded: weakref.WeakKeyDictionary[Source, torch.Tensor] = (
            weakref.WeakKeyDictionary()
        )

    def unsupported(self, data: Dataset, pipelines: Pipelines, evaluation: bool) -> str | None:
        if pipelines.resamples or pipelines.stages > 1 or pipelines.has_noise:
            return "the transform does more than crop, pad, flip and erase"
        held: Any = {*data.sources, *self._uploaded}
        if len(data.sources) > MAX_SOURCES or not all(isinstance(one, ImageArray) for one in held):
            return "the data is not a few arrays"
        if sum(source.pixels.nbytes for source in held) > self._limit:
            return "the arrays do not fit beside those that are on the GPU"
        return unsupported_by_kernels(data, pipelines, self._readers)

    def prepare(self, data: Dataset) -> None:
        self._readers.open(data)

    def chunks(self, work: Pass) -> Generator[Chunk, None, None]:
        example: Any = work.data.sources[0]
        batch_bytes = work.local_batch_size * 4 * example.pixels[0].size
        for job in work.jobs(steps_that_fill(GPU_JOB_BYTES, batch_bytes)):
            rows = work.data.take(job.positions)
            yield Chunk(job, labels_of(job, rows), self._block(work, job, rows))

    def _block(self, work: Pass, job: Job, rows: Dataset) -> Block:
        """Only the work table and the rows' numbers cross to the GPU."""
        count = len(rows)
        keys, groups = job.draw.key, job.draw.group
        if not count:  # one row shows the shape
            keys = groups = np.zeros(1, np.int64)
            rows = work.data.take(keys)
        table = planning.plan(self._readers.records(rows), keys, groups, work.pipelines).table
        shape = planning.shape_of(table, work.pipelines)
        sources, places, numbers = zip(*rows.by_source(), strict=True)
        sent = table, work.pipelines.normalisation, list(places), list(numbers)
        return Block(sent, finish=partial(self._pixels, work.pipelines, sources, shape, count))

    def _pixels(
        self, pipelines: Pipelines, sources: Any, shape: tuple[int, ...], count: int, sent: Any
    ) -> torch.Tensor:
        table, normalisation, places, numbers = sent
        channels, *size = shape
        pixels = torch.empty(len(table), *size, channels, dtype=torch.uint8, device=self._device)
        for source, where, rows in zip(sources, places, numbers, strict=True):
            pixels[where] = on_device.window(self._upload(source), rows, table[where], size)
        return on_device.finish(pixels, table, normalisation, pipelines)[:count]

    def _upload(self, source: Any) -> torch.Tensor:
        if source not in self._uploaded:
            self._uploaded[source] = torch.tensor(source.pixels, device=self._device)
        return self._uploaded[source]

    def close(self) -> None:
        pass
