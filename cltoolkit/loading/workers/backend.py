"""The `torch` backend: one DataLoader for any dataset and any transform.

Its workers hold no data of their own. Each order names its samples by file and offset, or by
dataset and row, so the same workers serve every group, epoch and experience.
"""

import multiprocessing
import multiprocessing.connection
import multiprocessing.util
import signal
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, nullcontext
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from cltoolkit.augment.pipelines import Pipelines
from cltoolkit.augment.transforms import has_own_code, key_of_tensors
from cltoolkit.base.console import log
from cltoolkit.base.errors import STOP_SIGNALS, InputError
from cltoolkit.data.convert import pil_sources
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.torch_datasets import TorchDataset
from cltoolkit.data.images.forms import PilTicket
from cltoolkit.data.source import Source
from cltoolkit.data.store.reader import Store
from cltoolkit.data.user_code.seeding import Generators, seeded
from cltoolkit.loading.batch import Batch, Job, Pass, split
from cltoolkit.loading.prefetcher import DeviceFeed
from cltoolkit.loading.readers import Readers
from cltoolkit.loading.tuning import Tuning
from cltoolkit.loading.workers import inherited_files, transfer
from cltoolkit.loading.workers.transfer import Parcel, Post
from cltoolkit.loading.workers.worker import Delivery, Order, Row, Worker, tensors_in
from cltoolkit.sampling.collate import without_rows

_FORKS = sys.platform == "linux"
_ZERO = np.zeros(1, np.int64)


class _Orders:
    """The DataLoader's sampler: whatever pass is running."""

    current: Iterator[Order] = iter(())

    def __iter__(self) -> Iterator[Order]:
        return self.current


class TorchBackend:
    def __init__(
        self,
        readers: Readers,
        feed: DeviceFeed,
        tuning: Tuning,
        collate_fn: Callable[[list[Any]], Any] | None,
        use_stores: bool,
    ) -> None:
        self._readers = readers
        self._feed = feed
        self.tuning = tuning
        self._use_stores = use_stores
        self._context = multiprocessing.get_context("fork" if _FORKS else "spawn")
        self._worker = Worker(
            collate_fn, feed.device.type == "cuda", self._context.RawValue("b", 0)
        )
        # At exit, multiprocessing ends its children with SIGTERM, which they otherwise ignore.
        multiprocessing.util.Finalize(
            self, setattr, (self._worker.closing, "value", 1), exitpriority=10
        )
        self._orders = _Orders()
        self._post: Post | None = None
        self._tried: weakref.WeakSet[Pipelines] = weakref.WeakSet()
        self.dataloader: DataLoader[Any] | None = None

    def batches(self, work: Pass) -> Iterator[Batch]:
        if _has_lost_a_worker(getattr(self.dataloader, "_iterator", None)):
            self.close()
        unserved = work.jobs(1)
        while taken := (yield from self._serve(work, unserved)):
            self.close()  # new workers inherit what these could not unpickle
            unserved = chain(taken, unserved)

    def _serve(self, work: Pass, unserved: Iterator[Job]) -> Generator[Batch, None, list[Job]]:
        """Returns the jobs that it took and could not serve."""
        sent = self._prepare(work)
        jobs: deque[tuple[Job, Dataset]] = deque()

        def orders() -> Generator[Order, None, None]:
            for job in unserved:
                rows = work.data.take(job.positions)
                jobs.append((job, rows))
                if len(rows):
                    yield self._order(work, rows, job.draw.key, job.draw.group, sent)
                else:  # only for its shape
                    yield self._order(work, work.data.take(_ZERO), _ZERO, _ZERO, sent)

        unsent = orders()
        self._orders.current = unsent
        try:
            deliveries = self._iterate()
            own = self._generators(work)
            while (delivery := self._next(deliveries, own)) is not None:
                if delivery.is_unopened and _FORKS:
                    log.info(f"Restarting the workers: they cannot unpickle ({delivery.error}).")
                    return [job for job, _ in jobs]
                yield from self._unpack(work, _checked(delivery), *jobs.popleft())
            return []
        finally:
            unsent.close()

    def open_stores(self, data: Dataset) -> None:
        for source in data.sources:
            if source.lies_in_files and self._use_stores:
                self._readers.of(source)
        if any(source.is_users_code for source in data.sources):
            for source, where in data.by_source():
                if isinstance(source, TorchDataset):
                    source.check(data.rows[where])

    def _prepare(self, work: Pass) -> dict[Any, Parcel]:
        """Make the DataLoader if there is none, and send what its workers lack."""
        sources = [source for source in work.data.sources if source.is_users_code]
        needed = [work.pipelines, *sources]
        local = {value: Parcel(transfer.register(value), None) for value in needed}
        for source in sources:
            source.identity  # noqa: B018 (it reads the dataset, which must not follow the fork)
        if self._post is not None and any(map(self._post.is_behind, needed)):
            log.info("Restarting the workers: a dataset or transform has been changed.")
            self.close()
        if work.pipelines not in self._tried:
            self._refuse_unseeded(work, local)
            self._tried.add(work.pipelines)
        if self.dataloader is None:
            # One sample is made here: that finds its size, and loads the kernels before the fork.
            example = self._example(work, local)
            sample_bytes = sum(
                tensor.numel() * tensor.itemsize for tensor in tensors_in([example.x, example.y])
            )
            self.tuning = self.tuning.for_processes(sample_bytes * work.local_batch_size)
            self.dataloader = self._make_dataloader()
        if self.tuning.workers == 0 or (_FORKS and not self.tuning.persistent_workers):
            return local
        if self._post is None:
            self._post = Post(inherits=_FORKS)
        try:
            return {value: self._post.send(value) for value in needed}
        except Exception as error:
            if not _FORKS:
                raise InputError(
                    f"A dataset or transform cannot be sent to workers ({error}). Set workers to 0."
                ) from None
            log.info(f"Restarting the workers: a dataset or transform cannot be pickled ({error}).")
            self.close()
            return self._prepare(work)

    def _example(self, work: Pass, local: dict[Any, Parcel]) -> Delivery:
        """A batch of one, made in this process."""
        first = work.data.take(_ZERO)
        source = first.sources[first.source_of[0]]
        with ExitStack() as stack:
            stack.enter_context(seeded(0, work.pipelines.generators))
            if isinstance(source, TorchDataset):
                stack.enter_context(source.borrowed())
            return _checked(self._worker[self._order(work, first, _ZERO, _ZERO, local)])

    def _refuse_unseeded(self, work: Pass, local: dict[Any, Parcel]) -> None:
        if has_own_code(work.pipelines.each[0].steps):
            results = {key_of_tensors(self._example(work, local).x) for _ in range(8)}
            if len(results) > 1:
                raise InputError(
                    "One sample comes out differently each time, so the transform or the dataset "
                    "has a generator that cannot be seeded. Batches would differ with the number "
                    "of workers or ranks, and after a resume. Draw from the global generators of "
                    "torch, numpy or random, or from one that the transform keeps as an attribute."
                )

    def _make_dataloader(self) -> DataLoader[Any]:
        tuning = self.tuning
        has_workers = self.tuning.workers > 0
        self._worker.closing.value = 0
        return DataLoader(
            self._worker,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._orders,
            collate_fn=_unchanged,
            num_workers=tuning.workers,
            pin_memory=self._feed.pin_memory,
            persistent_workers=tuning.persistent_workers and has_workers,
            prefetch_factor=tuning.prefetch if has_workers else None,
            multiprocessing_context=self._context if has_workers else None,
            worker_init_fn=self._worker.start,
            generator=torch.Generator(),  # or it would draw from the user's
        )

    def _iterate(self) -> Iterator[Delivery]:
        assert self.dataloader is not None
        is_started = getattr(self.dataloader, "_iterator", None) is not None
        if _FORKS and self.tuning.workers and not is_started:
            self._worker.open_files = inherited_files.open_files()
        # Workers inherit the mask, so no signal reaches one before it has set its handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            return iter(self.dataloader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _generators(self, work: Pass) -> Generators:
        """The datasets' and transforms' own, where they run in this process."""
        holders = [] if self.tuning.workers else [work.pipelines, *work.data.sources]
        return {
            f"{place}{path}": generator
            for place, holder in enumerate(holders)
            for path, generator in getattr(holder, "generators", {}).items()
        }

    def _next(self, deliveries: Iterator[Delivery], own: Generators) -> Delivery | None:
        # With no workers, the samples' seeds would land in this process's generators.
        with seeded(0, own) if self.tuning.workers == 0 else nullcontext():
            try:
                return next(deliveries, None)
            except (OSError, EOFError) as error:  # a batch is fetched from the worker that made it
                if _has_lost_a_worker(deliveries, patience=1):
                    raise RuntimeError(
                        "A DataLoader worker has died. If memory ran out, lower loader.workers."
                    ) from error
                raise

    def _order(
        self,
        work: Pass,
        rows: Dataset,
        keys: np.ndarray,
        groups: np.ndarray,
        sent: dict[Any, Parcel],
    ) -> Order:
        samples: list[Any] = [None] * len(rows)
        for source, where in rows.by_source():
            store = self._readers.store_of(source)
            places = np.arange(len(rows))[where].tolist()
            as_pil = bool(work.pipelines.reason) and source in pil_sources
            tickets: dict[int, Any] = {}  # the views of a stored image share one
            for place, row in zip(places, rows.rows[where].tolist(), strict=True):
                if row not in tickets or not source.lies_in_files or source.is_users_code:
                    ticket = self._ticket(source, store, row, sent)
                    tickets[row] = PilTicket(ticket) if as_pil else ticket
                samples[place] = tickets[row]
        return Order(
            samples=samples,
            keys=keys,
            groups=groups,
            targets=rows.known_targets.tolist(),
            tasks=rows.known_tasks.tolist(),
            pipelines=sent[work.pipelines],
            alive=self._post.alive() if self._post else frozenset(),
            has_own_targets=rows.has_own_targets,
        )

    def _ticket(
        self, source: Source, store: Store | None, row: int, sent: dict[Any, Parcel]
    ) -> Any:
        if source.is_users_code:
            return Row(sent[source], row)
        if store is not None:
            return store.ticket(row)
        return source.ticket(row, self._readers.encoding)

    def _unpack(self, work: Pass, delivery: Delivery, job: Job, rows: Dataset) -> Iterator[Batch]:
        feed = self._feed
        numbers = np.array((rows.ids, job.draw.group, job.draw.index))

        def send() -> list[Any]:
            x = feed.send(delivery.x)
            y = feed.send(delivery.y)
            task = feed.send(delivery.task)
            table = feed.send(delivery.table)
            x = feed.laid_out(x) if table is None else feed.finish(x, table, work.pipelines)
            if not len(rows):
                x, y, task = without_rows([x, y, task])
            return [x, y, task, feed.send(numbers)]

        x, y, task, sent_numbers = feed.beside_step(send)
        return split(job, x, [y, task, *sent_numbers], work.world)

    def close(self) -> None:
        self._worker.closing.value = 1
        iterator = getattr(self.dataloader, "_iterator", None)
        if iterator is not None:  # torch has no public way to stop persistent workers
            iterator._shutdown_workers()
        if self._post is not None:
            self._post.close()
        self.dataloader = None
        self._post = None


# The worker count is the user's, or has been fitted to the node already.
warnings.filterwarnings("ignore", "This DataLoader will create")


def _has_lost_a_worker(deliveries: Any, patience: float = 0) -> bool:
    sentinels = [worker.sentinel for worker in getattr(deliveries, "_workers", [])]
    return bool(sentinels and multiprocessing.connection.wait(sentinels, patience))


def _unchanged(delivery: Any) -> Any:
    return delivery


def _checked(delivery: Delivery) -> Delivery:
    if delivery.error is not None:
        raise InputError(delivery.error)
    return delivery
