"""The `ffcv` backend's renderer: one FFCV pipeline per process, for every file and experience.

An FFCV Loader reads one file, compiles anew, cuts its order into equal batches, reuses its output
buffers and hangs if its thread fails. So there is one Loader, and we drive its iterator's pipeline
ourselves. In place of sample numbers it is handed this rank's work table, whose addresses point
into any number of `.beton` files and at output memory that the batch owns. FFCV compiles and
threads the pipeline and decodes the JPEGs; our kernels then apply the keyed augmentation.
"""

import ctypes
import os
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch

from cltoolkit.base.jit import c_function
from cltoolkit.data.beton import BETON, load_ffcv
from cltoolkit.data.records import ENCODED, KIND, Sample
from cltoolkit.loading import rendering
from cltoolkit.loading.kernels import ffcv_rows
from cltoolkit.loading.kernels.vectors import call

ROWS_PER_TASK = 8


class FfcvRenderer:
    beton = True

    def __init__(self, workers: int) -> None:
        self._threads = min(max(workers, 1), numba.config.NUMBA_NUM_THREADS)  # type: ignore
        self._iterator, self._thread = _pipeline()

    def submit(self, table: np.ndarray, size_in_bytes: int) -> list[Future[None]]:
        return [self._thread.submit(self._run, table)]

    def _run(self, table: np.ndarray) -> None:
        table = rendering.run_by_pillow(table, table[:, KIND] == ENCODED)
        numba.set_num_threads(self._threads)
        (failures,) = self._iterator.run_pipeline(0, table.copy(), 0, None)
        if failures.any():
            # FFCV gives up at harmless flaws, such as stray bytes. This draws or names the cause.
            rendering.run(table[failures.repeat(ROWS_PER_TASK)[: len(table)]])

    def close(self) -> None:
        """The pipeline is kept, so that the next loader does not compile it again."""


@cache
def _pipeline() -> tuple[Any, ThreadPoolExecutor]:
    """FFCV's iterator, and the one thread that may run it."""
    ffcv = load_ffcv()
    from ffcv.loader.epoch_iterator import EpochIterator

    class DrivenIterator(EpochIterator):
        def start(self) -> None:
            """Its own thread would hide exceptions."""

    threads = torch.get_num_threads(), numba.get_num_threads()
    # A Loader marks numba's one type for byte arrays as read-only, which breaks other kernels.
    byte_arrays = numba.uint8[::1]
    with tempfile.TemporaryDirectory() as folder:
        anchor = Path(folder) / "anchor.beton"
        pixel = Sample.raw(np.zeros((1, 1, 1), np.uint8))
        BETON.write(anchor, lambda: [pixel], np.zeros((1, 2), np.int64))
        unused = dict.fromkeys(ffcv.reader.Reader(os.fspath(anchor)).field_names)
        loader = ffcv.Loader(
            os.fspath(anchor),
            batch_size=1,
            num_workers=numba.config.NUMBA_NUM_THREADS,  # type: ignore[attr-defined]
            drop_last=False,
            pipelines=unused | {"image": ffcv.pipeline.PipelineSpec("image", decoder=_decoder())},
        )
        iterator = DrivenIterator(loader, [])
    byte_arrays.mutable = True
    torch.set_num_threads(threads[0])
    numba.set_num_threads(threads[1])
    return iterator, ThreadPoolExecutor(1, "cltoolkit-ffcv")


def _decoder() -> Any:
    from ffcv.libffcv import ctypes_imdecode
    from ffcv.pipeline.compiler import Compiler
    from ffcv.pipeline.operation import Operation

    render_rows = c_function(ffcv_rows.render_rows, ffcv_rows.SIGNATURE)
    imdecode = ctypes.cast(ctypes_imdecode, ctypes.c_void_p).value or 0

    class TableDecoder(Operation):
        def declare_state_and_memory(self, previous_state: Any) -> tuple[Any, None]:
            return replace(previous_state, jit_mode=True, shape=(), dtype=np.dtype(bool)), None

        def generate_code(self) -> Any:
            return _decode_function(render_rows.address, imdecode, Compiler.get_iterator())

    return TableDecoder()


def _decode_function(render_rows: int, imdecode: int, task_range: Any) -> Any:
    def decode(table: np.ndarray, _: Any, metadata: Any, storage: Any) -> Any:  # pragma: no cover
        failures = np.empty(-(-len(table) // ROWS_PER_TASK), np.bool_)
        for task in task_range(len(failures)):
            start = np.int64(task) * ROWS_PER_TASK
            rows = table[start : start + ROWS_PER_TASK]
            failures[task] = call((render_rows, rows.ctypes.data, len(rows), imdecode))
        return failures

    decode.is_parallel = True  # type: ignore[attr-defined]
    return decode
