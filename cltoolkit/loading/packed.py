"""The `packed` backend: fused kernels on threads, over arrays and memory-mapped stores."""

import math
import weakref
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from cltoolkit.augment import on_device, planning, rendering
from cltoolkit.augment.pipelines import Pipelines
from cltoolkit.base.errors import InputError
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.source import UNREAD
from cltoolkit.loading.batch import Block, Chunk, Job, Pass, labels_of
from cltoolkit.loading.readers import Readers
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

_OWN_TARGETS = "the samples have targets of their own"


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
        self._pool: ThreadPoolExecutor | None = None

    def submit(self, plan: planning.Plan, size_in_bytes: int) -> list[Future[None]]:
        """Render `plan`. It is done when the futures are."""
        if not self._workers or (size_in_bytes < self._thread_bytes and plan.is_plain):
            self._run(plan.with_views_together())
            return []
        self._pool = self._pool or ThreadPoolExecutor(self._workers, THREAD_NAME)
        count = min(self._workers, max(1, size_in_bytes // PART_BYTES))
        parts = plan.parts(-(-len(plan.table) // count))
        return [self._pool.submit(self._run, part) for part in parts]

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
            self._pool = None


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


def unsupported_by_kernels(data: Dataset, pipelines: Pipelines, readers: Readers) -> str | None:
    """Return why the kernels cannot make whole batches of `data`, if they cannot."""
    if not pipelines.only_stacks:
        return "there is a collate_fn"
    if pipelines.reason is not None:
        return pipelines.reason
    reason = _OWN_TARGETS if data.has_own_targets else None
    reason = reason or next(filter(None, map(readers.unsupported, data.sources)), None)
    return reason or (_OWN_TARGETS if _lacks_labels(data) else None)


def _lacks_labels(data: Dataset) -> bool:
    """Whether some samples bring a target that cannot be a label, such as a mask."""
    if not any(source.has_targets for source in data.user_sources):
        return False
    for source, where, rows in data.by_user_source():
        unread = rows[data.known_targets[where] == UNREAD]
        if len(unread):
            try:
                source.read_labels(unread[:1])  # 3.0 can be one
            except InputError:
                return True
    return False


def finished_on_device(pixels: Any, table: Any, pipelines: Pipelines, y: Any = None) -> Block:
    """Return a block of uint8 pixels, which the device normalises and erases."""
    return Block(
        (pixels, table, pipelines.normalisation),
        y,
        finish=lambda sent: on_device.finish(*sent, pipelines),  # type: ignore[call-arg]
    )


class PackedBackend:
    name = "packed"

    def __init__(
        self, readers: Readers, threads: Threads, device: torch.device, tuning: Tuning
    ) -> None:
        self._readers = readers
        self._renderer = threads
        self._on_cpu = device.type == "cpu"
        self._tuning = tuning
        self._memory = Memory()

    def unsupported(self, data: Dataset, pipelines: Pipelines, evaluation: bool) -> str | None:
        return unsupported_by_kernels(data, pipelines, self._readers)

    def prepare(self, data: Dataset) -> None:
        self._readers.open(data)

    def chunks(self, work: Pass) -> Generator[Chunk, None, None]:
        pending: deque[Pending] = deque()
        try:
            for job in work.jobs(self.steps_per_job(work)):
                pending.append(self.start(work, job))
                while pending and self._is_due(pending):
                    yield self.collect(work, pending)
            while pending:
                yield self.collect(work, pending)
        finally:
            abandon(pending)

    def steps_per_job(self, work: Pass) -> int:
        job_bytes = JOB_BYTES if self._on_cpu else GPU_JOB_BYTES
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
        records = self._readers.records(work.data.take([0]))
        return planning.example_shape(records, work.pipelines)

    def start(self, work: Pass, job: Job, records: np.ndarray | None = None) -> Pending:
        """Begin to render `job`, from `records` if the caller has found its images already."""
        # On the CPU the kernels finish the batch. A GPU is sent uint8, and finishes it itself.
        is_finished = self._on_cpu or work.pipelines.has_noise
        as_float = work.pipelines.is_float and is_finished
        rows = work.data.take(job.positions)
        if records is None:
            records = self._readers.records(rows)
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
                pin_memory=self._tuning.pin_memory,
            )
            address = pixels.data_ptr()
        planning.set_output(
            table, address, sample_bytes, work.pipelines.normalisation if as_float else None
        )
        futures = self._renderer.submit(plan, len(rows) * sample_bytes) if len(rows) else []
        return Pending(job, labels_of(job, rows), table, pixels, futures)

    def collect(self, work: Pass, pending: deque[Pending]) -> Chunk:
        """Wait for the oldest job, and take it off `pending`."""
        for future in pending[0].futures:
            future.result()
        job, labels, table, x, _ = pending.popleft()
        is_uint8 = isinstance(x, torch.Tensor)
        block = finished_on_device(x, table, work.pipelines) if is_uint8 else Block(x)
        return Chunk(job, labels, block)

    def close(self) -> None:
        self._renderer.close()
