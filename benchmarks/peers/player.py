"""One contender on one workload, in a process group of its own. `loaders.py` drives it.

A turn ends by stopping the whole group, with its workers and threads, in the instant that the
clock is read. So it takes no CPU from the others, and cannot prefetch between its turns.
"""

import ctypes
import gc
import json
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import closing
from importlib import import_module
from time import perf_counter
from typing import Any

from benchmarks.peers.checks import WrongOutput, check
from benchmarks.peers.tuning import Settings, likeliest, tune
from benchmarks.peers.workloads import BATCH, Workload


def play(module: str, workload: Workload, arguments: Settings, seconds: float, notes: str) -> None:
    def pause(**found: Any) -> None:
        with open(notes, "w") as file:
            json.dump(found, file)
        os.killpg(0, signal.SIGSTOP)

    contender = import_module(module)
    if workload.kind == "S":
        len(workload.pixels)  # in memory before any clock starts
    if hasattr(contender, "prepare"):  # in another process, so that this one stays cold
        fork = multiprocessing.get_context("fork")
        preparing = fork.Process(target=contender.prepare, args=(workload,), kwargs=arguments)
        preparing.start()
        preparing.join()
        if preparing.exitcode:
            sys.exit(1)
    pause()

    given = json.loads(input())
    options = {key: [value] for key, value in given.items()} or contender.options(workload)

    def begin(settings: Settings) -> Any:
        return contender.batches(workload, **arguments, **settings)

    def checked(batch: Any) -> None:
        try:
            if getattr(contender, "CHECKED", True):
                check(workload, *batch)
        except WrongOutput as error:
            pause(failure=f"refused: {error}")

    def trial(settings: Settings) -> float:
        with closing(begin(settings)) as batches:
            for _ in range(2 * settings.get("batches_ahead", 0) + 2):  # to fill its buffers
                next(batches)
            speed(batches, seconds / 4, settings)
            return speed(batches, seconds / 2, settings)

    start = perf_counter()
    with closing(begin(likeliest(options))) as batches:
        next(batches)
        first_batch = perf_counter() - start
    best, trials = tune(options, trial)
    batches = begin(best)
    checked(next(batches))
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # what the trials and the check freed is not the loader's
    pause(first_batch_seconds=first_batch, settings=best, trials=trials)

    # Untimed: a pass over the data, for the page cache. It also uses up what was prefetched.
    for _ in range(max(len(workload) // BATCH, 2 * best.get("workers", 0) + 4)):
        next(batches)
    speed(batches, seconds / 2, best)
    pause()
    while True:
        pause(images_per_second=speed(batches, seconds, best))


def speed(batches: Iterator[Any], seconds: float, settings: Settings) -> float:
    """Images per second. Workers finish their batches together, so each gives as many."""
    cycle, count, start = max(settings.get("workers", 1), 1), 0, perf_counter()
    while True:
        for _ in range(cycle):
            next(batches)
        count += cycle
        if (elapsed := perf_counter() - start) >= seconds:
            return count * BATCH / elapsed


if __name__ == "__main__":
    task = json.loads(sys.argv[1])
    play(**task | {"workload": Workload(**task["workload"])})
