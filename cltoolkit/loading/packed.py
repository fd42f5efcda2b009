"""The `packed` backend: fused kernels on threads, over arrays and memory-mapped stores."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from cltoolkit.augment import planning, rendering
from cltoolkit.data.dataset import Dataset
from cltoolkit.loading.batch import Batch, Job, Pass, labels_of, split
from cltoolkit.loading.prefetcher import DeviceFeed
from cltoolkit.loading.tuning import Tuning

# Small batches are made several steps at a time, so that Python's share of each is small.
JOB_BYTES = 8 * 2**20
GPU_JOB_BYTES = 64 * 2**20  # each job costs copies and launches, which hold up the next step
MAX_JOB_STEPS = 64
# Less plain copying than this is done sooner than it is handed to a thread. While a model has all
# the CPUs, any amount is: a thread that joins in holds up all of the model's.
THREAD_BYTES = 2**19
PART_BYTES = 4 * 2**20
THREAD_NAME = "cltoolkit-loader"


class Threads:
    """Renders on a pool of threads; with no workers, on the caller's."""

    def __init__(
        self,
        workers: int,
        cpus_are_busy: bool,
        render_first: rendering.RenderTable = rendering.render_table,
    ) -> None:
        self._run = partial(rendering.run, render_first=render_first)
        self._workers = workers
        self._thread_bytes = math.inf if cpus_are_busy else THREAD_BYTES
        self._pool = ThreadPoolExecutor(workers, THREAD_NAME) if workers else None

    def submit(self, plan: planning.Plan, size_in_bytes: int) -> list[Future[None]]:
        """Render `plan`. It is done when the futures are."""
        if self._pool is None or (size_in_bytes < self._thread_bytes and plan.is_plain):
            self._run(plan.with_views_together())
            return []
        count = min(self._workers, max(1, size_in_bytes // PART_BYTES))
        parts = plan.parts(-(-len(plan.table) // count))
        return [self._pool.submit(self._run, part) for part in parts]

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()


class Memory:
    """Output memory that is used again once no batch refers to it. Fresh pages are slow."""

    SPARE = 4

    def __init__(self) -> None:
        self._free: deque[np.ndarray] = deque(maxlen=self.SPARE)

    def take(self, size: int) -> np.ndarray:
        block = self._free.pop() if self._free else None
        if block is None or not size + 64 <= block.size <= 16 * size + 64:
            block = np.empty(size + size // 8 + 64, np.uint8)
        # Views of this array refer to it, not to `block`, since it is made from a buffer.
        lent = np.frombuffer(block.data, np.uint8, size, -block.ctypes.data % 64)
        weakref.finalize(lent, self._free.append, block).atexit = False
        return lent


class Pending(NamedTuple):
    """A job whose rendering has begun."""

    job: Job
    labels: np.ndarray
    table: np.ndarray
    pixels: Any
    futures: list[Future[None]]


def abandon(pending: Iterable[Pending]) -> None:
    """Stop rendering these jobs. The kernels hold bare addresses, so memory must outlive them."""
    wait([future for job in pending for future in job.futures if not future.cancel()])


def steps_that_fill(job_bytes: int, batch_bytes: int) -> int:
    return min(math.ceil(job_bytes / batch_bytes), MAX_JOB_STEPS)


class PackedBackend:
    def __init__(
        self,
        renderer: Threads,
        records_of: Callable[[Dataset], np.ndarray],
        feed: DeviceFeed,
        tuning: Tuning,
    ) -> None:
        self._renderer = renderer
        self._records_of = records_of
        self._feed = feed
        self._tuning = tuning
        self._memory = Memory()

    def batches(self, work: Pass) -> Iterator[Batch]:
        pending: deque[Pending] = deque()
        try:
            for job in work.jobs(self.steps_per_job(work)):
                pending.append(self.start(work, job))
                while pending and self._is_due(pending):
                    yield from self.collect(work, pending)
            while pending:
                yield from self.collect(work, pending)
        finally:
            abandon(pending)

    def steps_per_job(self, work: Pass) -> int:
        job_bytes = JOB_BYTES if self._feed.device.type == "cpu" else GPU_JOB_BYTES
        return steps_that_fill(job_bytes, self._batch_bytes(work))

    def jobs_ahead(self, work: Pass) -> int:
        """How many jobs must be under way to keep all threads at work."""
        parts = max(self.steps_per_job(work) * self._batch_bytes(work) // PART_BYTES, 1)
        return max(self._tuning.prefetch, self._tuning.workers // parts)

    def _batch_bytes(self, work: Pass) -> int:
        return work.local_batch_size * 4 * math.prod(self._example_shape(work))

    def _is_due(self, pending: deque[Pending]) -> bool:
        tasks = sum(len(job.futures) for job in pending) - len(pending[0].futures)
        enough_ahead = len(pending) > self._tuning.prefetch and tasks >= self._tuning.workers
        return enough_ahead or not pending[0].futures or len(pending) > 4 * self._tuning.workers

    def _example_shape(self, work: Pass) -> tuple[int, int, int]:
        records = self._records_of(work.data.subset(slice(1)))
        return planning.example_shape(records, work.pipelines)

    def start(self, work: Pass, job: Job, records: np.ndarray | None = None) -> Pending:
        """Begin to render `job`, from `records` if the caller has found its images already."""
        # On the CPU the kernels finish the batch. A GPU is sent uint8, and finishes it itself.
        is_finished = self._feed.device.type == "cpu" or work.pipelines.has_noise
        as_float = work.pipelines.is_float and is_finished
        rows = work.data.take(job.positions)
        if records is None:
            records = self._records_of(rows)
        plan = planning.plan(records, job.draw.key, job.draw.group, work.pipelines)
        table = plan.table
        shape = planning.shape_of(table, work.pipelines) if len(rows) else self._example_shape(work)
        channels, height, width = shape
        sample_bytes = channels * height * width * (4 if as_float else 1)
        pixels: Any
        if as_float:
            pixels = (
                self._memory.take(len(rows) * sample_bytes).view(np.float32).reshape(-1, *shape)
            )
            address = pixels.ctypes.data
        else:
            pixels = torch.empty(
                len(rows),
                height,
                width,
                channels,
                dtype=torch.uint8,
                pin_memory=self._feed.pin_memory,
            )
            address = pixels.data_ptr()
        planning.set_output(
            table, address, sample_bytes, work.pipelines.normalisation if as_float else None
        )
        futures = self._renderer.submit(plan, len(rows) * sample_bytes) if len(rows) else []
        return Pending(job, labels_of(job, rows), table, pixels, futures)

    def collect(self, work: Pass, pending: deque[Pending]) -> Iterator[Batch]:
        """Wait for the oldest job, take it off `pending`, and return its batches."""
        for future in pending[0].futures:
            future.result()
        job, labels, table, x, _ = pending.popleft()
        feed = self._feed
        if isinstance(x, torch.Tensor):
            pixels = x
            numbers = labels
            x, labels = feed.beside_step(
                lambda: [
                    feed.finish(feed.send(pixels), feed.send(table), work.pipelines),
                    feed.send(numbers),
                ]
            )
        elif feed.device.type != "cpu":
            floats = x
            numbers = labels
            x, labels = feed.beside_step(
                lambda: [feed.laid_out(feed.send(floats)), feed.send(numbers)]
            )
        elif feed.layout != torch.contiguous_format:
            x = feed.laid_out(torch.from_numpy(x))
        return split(job, x, list(labels), work.world)

    def close(self) -> None:
        self._renderer.close()
