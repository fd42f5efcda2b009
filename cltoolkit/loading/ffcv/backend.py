"""The `ffcv` backend.

A pass over one standard `.beton` file comes from an `ffcv.Loader`. Its pipeline is the user's FFCV
operations or, for a torchvision transform, one operation that runs our kernels. For any other
layout there is no Loader, and the same kernels are driven as in `packed`.
"""

import ctypes
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import wait
from contextlib import closing
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numba
import numpy as np
import torch

from cltoolkit import distributed
from cltoolkit.augment import rendering
from cltoolkit.augment.pipelines import Pipelines
from cltoolkit.base.errors import InputError
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.beton_format import load_ffcv
from cltoolkit.data.images.records import ADDRESS, FOREIGN_JPEG, KIND
from cltoolkit.loading.batch import Block, Chunk, Pass, labels_of
from cltoolkit.loading.ffcv.files import BetonFile, BetonFiles
from cltoolkit.loading.ffcv.kernel import render_foreign
from cltoolkit.loading.ffcv.loader import Recipe, Run, results
from cltoolkit.loading.ffcv.setup import FfcvOptions, FfcvSetup, Operations
from cltoolkit.loading.ffcv.windows import Window, windows
from cltoolkit.loading.packed import PackedBackend, Pending, Threads, abandon
from cltoolkit.loading.stores import OpenStores
from cltoolkit.loading.tuning import Tuning

BATCHES_AHEAD = 3  # FFCV's default
# Without the OS's cache, FFCV reads its pages again for each window, so those are longer.
PROCESS_CACHE_WINDOWS = 16


class Way(NamedTuple):
    """How a pass is served."""

    has_loader: bool
    distributed: bool
    why: str


def without_loader(reason: str) -> Way:
    return Way(
        has_loader=False,
        distributed=False,
        why=f"our own threads and no ffcv.Loader, since {reason}",
    )


def way_of(work: Pass, reason: str | None) -> Way:
    """`reason` is why the data is no view of one standard file."""
    if reason is not None:
        return without_loader(reason)
    if not torch.distributed.is_initialized():
        reason = "there is no process group"
    elif work.world != distributed.world_size() or work.rank not in (None, distributed.rank()):
        reason = "num_replicas and rank are not the process group's"
    elif work.global_job is None:
        reason = "each rank draws these rows for itself"
    else:
        return Way(has_loader=True, distributed=True, why="an ffcv.Loader with distributed=True")
    return Way(
        has_loader=True,
        distributed=False,
        why=f"an ffcv.Loader with distributed=False, since {reason}",
    )


class FfcvBackend:
    name = "ffcv"

    def __init__(
        self,
        stores: OpenStores,
        setup: FfcvSetup,
        device: torch.device,
        tuning: Tuning,
        cpus_are_busy: bool,
        announce: Callable[[str], None],
    ) -> None:
        self.files = BetonFiles(stores, setup.has_operations)
        self._setup = setup
        self._device = device
        self._announce = announce
        self._options = setup.options or FfcvOptions()
        if self._options.num_workers is not None:
            tuning = replace(tuning, workers=self._options.num_workers)
        self._workers = tuning.workers
        threads = Threads(tuning.workers, cpus_are_busy, _render)
        self._kernels = PackedBackend(self.files, threads, device, tuning)

    @cached_property
    def _gpu(self) -> torch.device | None:
        return _own_gpu(self._device)

    def unsupported(self, data: Dataset, pipelines: Pipelines, evaluation: bool) -> str | None:
        if self._setup.operations(evaluation) is None:
            return _not_installed() or self._kernels.unsupported(data, pipelines, evaluation)
        # No other backend can stand in for FFCV's own operations.
        reason = self._kernels.unsupported(data, Pipelines(None, pipelines.collate), evaluation)
        if reason := reason or self.files.why_no_loader(data):
            raise InputError(
                f"The FFCV pipeline cannot run, since {reason}. It needs RGB images in one "
                ".beton file. Write one with cltoolkit.data.write_beton and open it with "
                "from_beton, or give a torchvision transform in the pipeline's place."
            )
        return None

    def prepare(self, data: Dataset) -> None:
        self._kernels.prepare(data)

    def way(self, work: Pass) -> Way:
        """Return how `work` is served, and say so the first time."""
        way = way_of(work, self.files.why_no_loader(work.data))
        self._announce(f"ffcv ({way.why})")
        return way

    def chunks(self, work: Pass) -> Generator[Chunk, None, None]:
        way = self.way(work)
        if not way.has_loader:
            yield from self._kernels.chunks(work)
            return
        file = self.files.file_of(work.data.sources[0])
        operations = self._setup.operations(work.evaluation)
        lengthened = 1 if self._options.os_cache else PROCESS_CACHE_WINDOWS
        for window in windows(work, way.distributed, lengthened):
            ahead = self._options.batches_ahead or BATCHES_AHEAD
            devices = self._gpu, self._device
            run = Run(file, window.indices, window.width, way.distributed, ahead, *devices)
            if operations is None:
                yield from self._by_kernels(work, window, run)
            else:
                yield from self._by_operations(work, window, run, operations)

    def _by_kernels(self, work: Pass, window: Window, run: Run) -> Iterator[Chunk]:
        """One of FFCV's batches holds a job of several steps, so that Python's share is small."""
        kernels = self._kernels
        os_cache = self._options.os_cache
        file = run.file
        steps = kernels.steps_per_job(work)
        jobs = window.jobs(steps)
        pending: deque[Pending] = deque()

        def decode(indices: np.ndarray, storage: tuple[np.ndarray, ...]) -> None:
            job, is_real = next(jobs)
            rows = indices[is_real].view(np.int64)
            records = file.store.records(rows) if os_cache else _cached(file, rows, storage)
            pending.append(kernels.start(work, job, records))
            if not os_cache:  # the next batch may take these pages
                wait(pending[-1].futures)

        run.batch_size *= steps
        run.batches_ahead = self._options.batches_ahead or kernels.jobs_ahead(work)
        run.decode = decode
        run.on_stop = lambda: abandon(pending)
        # FFCV's thread count is only passed on to torch here, so it is the one that torch has.
        recipe = Recipe(None, os_cache, _numba_can(torch.get_num_threads()), recompile=False)
        with closing(results(recipe, run)) as started:
            for _ in started:
                yield kernels.collect(work, pending)

    def _by_operations(
        self, work: Pass, window: Window, run: Run, operations: Operations
    ) -> Iterator[Chunk]:
        _check_devices(operations, self._gpu)
        options = self._options
        recipe = Recipe(operations, options.os_cache, _numba_can(self._workers), options.recompile)
        with closing(results(recipe, run)) as images:
            for x, (job, _) in zip(images, window.jobs(1), strict=True):
                _check_images(x, window.width)
                # FFCV's thread has copied it out of its buffers, to the device.
                block = Block(x[: len(job.positions)], keeps_layout=True)
                yield Chunk(job, labels_of(job, work.data.take(job.positions)), block)

    def close(self) -> None:
        self._kernels.close()


def _not_installed() -> str | None:
    try:
        load_ffcv()
    except InputError as error:
        return str(error).rstrip(".")
    return None


def _own_gpu(device: torch.device) -> torch.device | None:
    """FFCV makes CUDA streams wherever there is a GPU, even for batches that stay on the CPU."""
    if not torch.cuda.is_available():
        return None
    return (
        device if device.type == "cuda" and device.index is not None else distributed.pick_device()
    )


def _numba_can(threads: int) -> int:
    return min(max(threads, 1), numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]


def _cached(file: BetonFile, rows: np.ndarray, storage: tuple[np.ndarray, ...]) -> np.ndarray:
    """The records of `rows`, in the pages that FFCV has read for this process."""
    pages, _, _, slot_of_page = storage
    page_bytes = pages.shape[1]
    records = file.store.table[rows, :-1]
    page, offset = np.divmod(records[:, ADDRESS], page_bytes)
    slots = slot_of_page[page].astype(np.int64)
    records[:, ADDRESS] = pages.ctypes.data + slots * page_bytes + offset
    return records


def _render(table: np.ndarray) -> None:
    is_foreign = table[:, KIND] == FOREIGN_JPEG
    if is_foreign.any():
        foreign = table[is_foreign]
        # FFCV gives up at harmless flaws, such as stray bytes. Pillow draws or names the cause.
        table = np.concatenate([table[~is_foreign], foreign[render_foreign(foreign, _imdecode())]])
    if len(table):
        rendering.render_table(table)


@cache
def _imdecode() -> int:
    return ctypes.cast(load_ffcv().libffcv.ctypes_imdecode, ctypes.c_void_p).value or 0


def _check_devices(operations: Operations, gpu: torch.device | None) -> None:
    for operation in operations:
        if isinstance(operation, load_ffcv().transforms.ToDevice):
            device = torch.device(operation.device)
            if device.type == "cuda" and (gpu is None or device.index not in (None, gpu.index)):
                raise InputError(
                    f"The FFCV pipeline has ToDevice({device}), but this rank's GPU is {gpu}. "
                    'Give it torch.device("cuda"), which is each rank\'s own, or leave it out.'
                )


def _check_images(x: Any, count: int) -> None:
    if not isinstance(x, torch.Tensor) or x.shape[:1] != (count,):
        raise InputError(
            f"For {count} images, the FFCV pipeline gives a {type(x).__name__} of shape "
            f"{tuple(np.shape(x))}, not a tensor with a row for each. End it with ToTensor() and "
            "ToTorchImage(), and leave out Squeeze()."
        )
