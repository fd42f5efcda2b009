"""The `torch` backend: one DataLoader for any dataset and any transform.

Each request names its samples by source and row, so the same workers serve every group, epoch and
experience, for as long as the user's objects stay as the workers have them.
"""

import copy
import multiprocessing
import multiprocessing.connection
import multiprocessing.util
import signal
import warnings
import weakref
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from cltoolkit.augment.pipelines import Pipelines
from cltoolkit.base.console import log
from cltoolkit.base.errors import STOP_SIGNALS, InputError
from cltoolkit.base.options import LoaderOptions
from cltoolkit.data import digests, fields
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.image_files import ImageFiles
from cltoolkit.data.images.records import ImageRecord
from cltoolkit.data.source import Source
from cltoolkit.data.user_code import inherited_files, isolation, script_classes
from cltoolkit.data.user_code.isolation import FORKS
from cltoolkit.data.user_code.seeding import Generators, seeded
from cltoolkit.data.user_code.torch_dataset import TorchDataset
from cltoolkit.loading.batch import Block, Chunk, Job, Pass, labels_of
from cltoolkit.loading.packed import finished_on_device
from cltoolkit.loading.stores import OpenStores, lies_in_files
from cltoolkit.loading.tuning import Tuning
from cltoolkit.loading.workers.row_transforms import load_kernels
from cltoolkit.loading.workers.transfer import Reference, Registry, Sender, States
from cltoolkit.loading.workers.worker import BatchRequest, BatchResult, Failure, Part, Worker

_ZERO = np.zeros(1, np.int64)
_TRIALS = 8


class _Requests:
    """The DataLoader's sampler: whatever pass is running."""

    current: Iterator[BatchRequest] = iter(())

    def __iter__(self) -> Iterator[BatchRequest]:
        return self.current


class TorchBackend:
    name = "torch"

    def __init__(
        self, stores: OpenStores, device: torch.device, tuning: Tuning, options: LoaderOptions
    ) -> None:
        self._stores = stores
        self._for_gpu = device.type == "cuda"
        self._packs_files = options.backend != "torch"
        self.tuning = tuning
        self._registry = Registry()
        self._states = States(with_contents=options.persistent_workers is None)
        self._requests = _Requests()
        self._sample_bytes: weakref.WeakKeyDictionary[Pipelines, int] = weakref.WeakKeyDictionary()
        self._worker: Worker | None = None
        self._sender: Sender | None = None
        self.dataloader: DataLoader[Any] | None = None

    def unsupported(self, data: Dataset, pipelines: Pipelines, evaluation: bool) -> None:
        return None

    def prepare(self, data: Dataset) -> None:
        for source in data.sources:
            if self._packs_files and lies_in_files(source):
                self._stores.store(source)
        for source in data.user_sources:
            source.check(lambda source=source: _rows_of(source, data))  # type: ignore[misc]

    def expect(self, data: Dataset) -> None:
        """Let workers that start later inherit these datasets, so that they are never copied."""
        for source in data.user_sources:
            self._registry.add(source)

    def chunks(self, work: Pass) -> Generator[Chunk, None, None]:
        if _has_lost_a_worker(getattr(self.dataloader, "_iterator", None)):
            self.close()
        unserved = work.jobs(1)
        while taken := (yield from self._serve(work, unserved)):
            self.close()
            unserved = chain(taken, unserved)

    def _serve(self, work: Pass, unserved: Iterator[Job]) -> Generator[Chunk, None, list[Job]]:
        """Returns the jobs that it took, if they need new workers."""
        readers = {source: self._reader_of(source) for source in work.data.sources}
        sent = self._start(work, [work.pipelines, *(r for r in readers.values() if r is not None)])
        references = {source: sent.get(reader) for source, reader in readers.items()}
        jobs: deque[tuple[Job, Dataset]] = deque()

        def requests() -> Generator[BatchRequest, None, None]:
            for job in unserved:
                rows = work.data.take(job.positions)
                jobs.append((job, rows))
                keys, groups = job.draw.key, job.draw.group
                if not len(rows):  # one row shows the shapes
                    rows, keys, groups = work.data.take(_ZERO), _ZERO, _ZERO
                parts = [self._part(rows, references[own[0]], *own) for own in rows.by_source()]
                yield self._request(rows, parts, keys, groups, sent[work.pipelines])

        unsent = requests()
        self._requests.current = unsent
        try:
            results = self._iterate()
            own = self._generators(work)
            while (result := self._next(results, own)) is not None:
                if isinstance(result, Failure) and result.needs_new_workers and FORKS:
                    log.info(f"Restarting the workers: {result.message}.")
                    return [job for job, _ in jobs]
                yield _chunk(_checked(result), *jobs.popleft(), work.pipelines)
            return []
        finally:
            unsent.close()

    def _reader_of(self, source: Source) -> Any:
        """Return what workers read the source through, or None if they are sent its samples."""
        store = self._stores.open_store(source)
        if isinstance(source, TorchDataset):
            return source
        return store or (source if isinstance(source, ImageFiles) else None)

    def _part(
        self, batch: Dataset, sent: Reference | None, source: Source, where: Any, rows: np.ndarray
    ) -> Part:
        own = rows.tolist()
        samples: Any = sent or {row: source[row] for row in dict.fromkeys(own)}
        has_workers = self.dataloader is not None and self.dataloader.num_workers > 0
        if sent is None and has_workers and not isinstance(samples[own[0]].x, ImageRecord):
            samples = script_classes.dumps(samples)  # in the queue's thread, a failure would hang
        return Part(np.arange(len(batch))[where].tolist(), own, samples, source._form)

    def _request(
        self,
        rows: Dataset,
        parts: list[Part],
        keys: np.ndarray,
        groups: np.ndarray,
        pipelines: Reference,
    ) -> BatchRequest:
        return BatchRequest(
            parts=parts,
            keys=keys,
            groups=groups,
            labels=rows.known_targets.tolist(),
            tasks=rows.known_tasks.tolist(),
            has_own_targets=rows.has_own_targets,
            pipelines=pipelines,
            alive=self._sender.alive() if self._sender else frozenset(),
        )

    def _start(self, work: Pass, needed: list[Any]) -> dict[Any, Reference]:
        """Make the DataLoader if there is none that will do, and send what its workers lack."""
        inherited = {value: self._registry.add(value) for value in needed}
        in_process = not all(source.is_fork_safe for source in work.data.user_sources)
        if self.dataloader is not None and self._is_outdated(needed, in_process):
            self.close()
        if work.pipelines not in self._sample_bytes:
            self._sample_bytes[work.pipelines] = self._try_one_sample(work)
        if self.dataloader is None:
            batch_bytes = self._sample_bytes[work.pipelines] * work.local_batch_size
            self.tuning = self.tuning.for_processes(batch_bytes)
            workers = 0 if in_process else self.tuning.workers
            if workers and (self.tuning.persistent_workers or not FORKS):
                self._sender = Sender(self._registry, self._states, inherits=FORKS)
            if work.stop is not None and any(map(self._states.is_too_large, needed)):
                workers = min(workers, max(work.stop - work.start, 1))  # they serve only this pass
            self.dataloader = self._make_dataloader(replace(self.tuning, workers=workers))
        if self._sender is None:
            return inherited
        try:
            return {value: self._sender.send(value) for value in needed}
        except Exception as error:
            if not FORKS:
                raise InputError(
                    f"A dataset or transform cannot be sent to workers ({error}). Set workers to 0."
                ) from None
            log.info(f"Restarting the workers: a dataset or transform cannot be pickled ({error}).")
            self.close()
            return self._start(work, needed)

    def _is_outdated(self, needed: list[Any], in_process: bool) -> bool:
        assert self.dataloader is not None
        if self.dataloader.num_workers != (0 if in_process else self.tuning.workers):
            return True
        sender = self._sender
        if sender is None:
            return False
        return sender.lacks_classes() or any(
            sender.has_sent(value) and self._states.has_changed(value) for value in needed
        )

    def _try_one_sample(self, work: Pass) -> int:
        """Return a sample's size in a batch. Raise for a transform that cannot be seeded."""
        pipelines = work.pipelines
        first = work.data.take(_ZERO)
        ((source, _, (row,)),) = first.by_source()
        store = self._stores.open_store(source) if lies_in_files(source) else None
        sample = first.example_sample() if store is None else store[row]._replace(form=source._form)
        load_kernels(sample, pipelines, self._stores.encoding)  # before the fork, for all workers
        parts = [Part([0], [0], {0: sample}, None)]
        request = self._request(first, parts, _ZERO, _ZERO, self._registry.add(pipelines))
        worker = Worker(self._registry, self._stores.encoding, self._for_gpu, closing=None)

        def trial() -> tuple[int, int]:
            results = []
            with seeded(0, pipelines.generators):
                for _ in range(_TRIALS if pipelines.has_own_code else 1):
                    parts[0].source[0] = copy.deepcopy(sample)  # type: ignore[index]
                    results.append(_checked(worker[request]))
            size = sum(tensor.numel() * tensor.itemsize for tensor in fields.tensors_in(results[0]))
            return size, len({digests.of_value(result.x) for result in results})

        size, outcomes = isolation.call(trial) if pipelines.has_own_code else trial()
        if outcomes > 1:
            raise InputError(
                "One sample comes out differently each time, so the transform or the collate_fn "
                "has a generator that cannot be seeded. Batches would differ with the number of "
                "workers or ranks, and after a resume. Draw from the global generators of torch, "
                "numpy or random, or from one that the transform keeps as an attribute."
            )
        return size

    def _make_dataloader(self, tuning: Tuning) -> DataLoader[Any]:
        has_workers = tuning.workers > 0
        context = multiprocessing.get_context("fork" if FORKS else "spawn")
        if self._worker is None:
            closing = context.RawValue("b", 0)
            self._worker = Worker(self._registry, self._stores.encoding, self._for_gpu, closing)
            # At exit, multiprocessing ends its children with SIGTERM, which they otherwise ignore.
            multiprocessing.util.Finalize(self, setattr, (closing, "value", 1), exitpriority=10)
        self._worker.closing.value = 0
        return DataLoader(
            self._worker,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._requests,
            collate_fn=_unchanged,
            num_workers=tuning.workers,
            pin_memory=tuning.pin_memory and has_workers,
            persistent_workers=tuning.persistent_workers and has_workers,
            prefetch_factor=tuning.prefetch if has_workers else None,
            multiprocessing_context=context if has_workers else None,
            worker_init_fn=self._worker.start,
            generator=torch.Generator(),  # or it would draw from the user's
        )

    def _iterate(self) -> Iterator[BatchResult | Failure]:
        assert self.dataloader is not None and self._worker is not None
        is_started = getattr(self.dataloader, "_iterator", None) is not None
        if FORKS and self.dataloader.num_workers and not is_started:
            self._worker.open_files = inherited_files.open_files()
        # Workers inherit the mask, so no signal reaches one before it has set its handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            return iter(self.dataloader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _generators(self, work: Pass) -> Generators | None:
        """Return the datasets' and transforms' own, if they run in this process."""
        if self.dataloader is not None and self.dataloader.num_workers:
            return None
        holders: list[Any] = [work.pipelines, *work.data.user_sources]
        return {
            f"{place}{path}": generator
            for place, holder in enumerate(holders)
            for path, generator in holder.generators.items()
        }

    def _next(self, results: Iterator[Any], own: Generators | None) -> BatchResult | Failure | None:
        # With no workers, the samples' seeds would land in this process's generators.
        with nullcontext() if own is None else seeded(0, own):
            try:
                return next(results, None)
            except (OSError, EOFError) as error:  # a batch is fetched from the worker that made it
                if _has_lost_a_worker(results, timeout=1):
                    raise RuntimeError(
                        "A DataLoader worker has died. If memory ran out, lower loader.workers."
                    ) from error
                raise

    def close(self) -> None:
        if self._worker is not None:
            self._worker.closing.value = 1
        iterator = getattr(self.dataloader, "_iterator", None)
        if iterator is not None:  # torch has no public way to stop persistent workers
            iterator._shutdown_workers()
        if self._sender is not None:
            self._sender.close()
        self.dataloader = None
        self._sender = None


# The worker count is the user's, or has been fitted to the node already.
warnings.filterwarnings("ignore", "This DataLoader will create")


def _rows_of(source: Source, data: Dataset) -> np.ndarray:
    return next((rows for own, _, rows in data.by_source() if own is source), _ZERO[:0])


def _chunk(result: BatchResult, job: Job, rows: Dataset, pipelines: Pipelines) -> Chunk:
    if not len(rows):
        result = BatchResult(*(fields.take(column, slice(0)) for column in result))
    labels = labels_of(job, rows, result.tasks.numpy())
    if result.table is None:
        return Chunk(job, labels, Block(result.x, result.y))
    return Chunk(job, labels, finished_on_device(result.x, result.table, pipelines, result.y))


def _has_lost_a_worker(results: Any, timeout: float = 0) -> bool:
    sentinels = [worker.sentinel for worker in getattr(results, "_workers", [])]
    return bool(sentinels and multiprocessing.connection.wait(sentinels, timeout))


def _unchanged(result: Any) -> Any:
    return result


def _checked(result: BatchResult | Failure) -> BatchResult:
    if isinstance(result, Failure):
        raise InputError(result.message)
    return result
