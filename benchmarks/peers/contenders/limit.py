"""The physical limit: every core does only the one thing that no loader can leave out."""

import random
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, repeat
from pathlib import Path

import numpy as np
import simplejpeg

from benchmarks.peers.tuning import Options
from benchmarks.peers.workloads import BATCH, CPUS, Workload

CHECKED = False
TASK_BYTES = 2**26  # so that handing out tasks costs next to nothing
CALL_BYTES = 2**21  # and so does taking the GIL


def options(workload: Workload) -> Options:
    return {"workers": [CPUS]}


def batches(workload: Workload, workers: int) -> Iterator[None]:
    make = _decoder if workload.kind == "L" and workload.from_files else _copier
    tasks = cycle([make(workload) for _ in range(workers)])
    with ThreadPoolExecutor(workers) as pool:
        running = deque(pool.submit(next(tasks)) for _ in range(2 * workers))
        while True:
            yield from repeat(None, running.popleft().result())
            running.append(pool.submit(next(tasks)))


def _copier(workload: Workload) -> Callable[[], int]:
    ready = np.ones(workload.shape, np.float32)
    output = np.stack([ready] * max(CALL_BYTES // ready.nbytes, 1))
    calls = max(TASK_BYTES // output.nbytes, 1)

    def copy() -> int:
        for _ in range(calls):
            np.copyto(output, ready)
        return calls * len(output)

    return copy


def _decoder(workload: Workload) -> Callable[[], int]:
    files = [Path(path).read_bytes() for path in random.sample(workload.paths, BATCH)]
    output = workload.image(0)

    def decode() -> int:
        for file in files:
            simplejpeg.decode_jpeg(file, buffer=output)
        return 1

    return decode
