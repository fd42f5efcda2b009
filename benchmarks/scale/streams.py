"""What a step and a process cost as the stream grows."""

import itertools
import resource
import time
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch

import cltoolkit as cl
from cltoolkit.base.console import log
from cltoolkit.launchers.processes import on_ranks

WINDOW = 100  # experiences, around each of the two that are compared


def _train(samples: int, side: int, experiences: int, *loggers: Any, **settings: Any) -> None:
    def stream() -> Iterator[cl.data.Dataset]:
        for number in itertools.count():
            pixels = np.full((samples, side, side, 3), number % 256, np.uint8)
            yield cl.data.from_arrays(pixels, np.arange(samples) % 10)

    log.setLevel("WARNING")
    test = cl.data.from_arrays(np.zeros((10, side, side, 3), np.uint8), np.arange(10))
    benchmark = cl.benchmarks.from_stream(stream, test, keep_past=False)
    layers = torch.nn.AdaptiveMaxPool2d(4), torch.nn.Flatten(), torch.nn.Linear(48, 10)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    trainer = cl.Trainer(model, optimizer, cl.strategies.Replay(200), loggers=loggers, **settings)
    trainer.fit(benchmark.with_validation(0.1).take(experiences))


def step_time(_: str) -> None:
    """Time per experience of one step, with replay from a buffer of 200 (target: 1.2 or less)"""
    ratios = []
    for _round in range(5):
        times: list[float] = []
        settings = {"log_every": 1, "eval": {"every": 0}, "loader": {"torch_threads": 1}}
        _train(10, 32, 5000 + WINDOW, lambda _: times.append(time.perf_counter()), **settings)  # noqa: B023
        early, late = (np.median(np.diff(times)[at - WINDOW // 2 :][:WINDOW]) for at in (100, 5000))
        ratios.append(late / early)
        print(f"- At experience 100: {1e3 * early:.2f} ms. At 5,000: {1e3 * late:.2f} ms.")
    print(f"\nMedian ratio: {median(ratios):.2f}")


def buffer_size(_: str) -> None:
    """Time of an online step with a full buffer of 10,000 and of a million (target: 1.2 or less)"""
    for policy in "class-balanced", "reservoir":
        for per_experience in 10, 2000:
            rounds = [
                [_online_step(size, policy, per_experience) for size in (10**4, 10**6)]
                for _round in range(3)
            ]
            small, large = 1e3 * np.median(rounds, axis=0)
            print(
                f"- {policy}, experiences of {per_experience:,}: {small:.2f} ms and "
                f"{large:.2f} ms. Ratio: {large / small:.2f}"
            )


class _FillsFirst(cl.strategies.Replay):
    """It fills its buffer from the first experience, and takes one step there."""

    def end_experience(self, context: Any) -> None:
        if context.experience.index == 0:
            self.buffer.offer()


def _online_step(size: int, policy: str, per_experience: int) -> float:
    """Return the mean seconds of a step of 10 new samples, with the work between experiences."""
    count = size + 4000
    pixels = np.random.default_rng(0).integers(0, 256, (count, 4, 4, 3), np.uint8)
    images = cl.data.from_arrays(pixels, np.arange(count) % 10)
    starts = range(size, count, per_experience)
    parts = [slice(size), *(slice(start, start + per_experience) for start in starts)]
    benchmark = cl.benchmarks.from_stream(
        [images.subset(part) for part in parts], images.subset(slice(10))
    )
    times: list[float] = []
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 10))
    strategy = _FillsFirst(size, buffer=policy, buffer_update="step")
    cl.Trainer(
        model,
        torch.optim.SGD(model.parameters(), lr=0.01),
        strategy,
        batch_size=10,
        first={"steps": 1},
        log_every=1,
        loggers=[lambda row: "train/loss" in row and times.append(time.perf_counter())],
        eval={"every": 0},
        loader={"torch_threads": 1},
    ).fit(benchmark)
    assert len(strategy.buffer) > 0.99 * size
    return (times[-1] - times[-301]) / 300


def peak_memory(_: str) -> None:
    """Peak memory over experiences of 50 MB, with a validation split (target: 1.1 or less)"""
    short, long = (on_ranks(1, partial(_peak, count), timeout=3600)[0] for count in (20, 1000))
    print(f"20 experiences: {short:.0f} MB. 1,000: {long:.0f} MB. Ratio: {long / short:.2f}")


def _peak(experiences: int) -> float:
    _train(4070, 64, experiences, batch_size=512, eval={"every": 10})
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
