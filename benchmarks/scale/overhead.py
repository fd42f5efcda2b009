"""What it costs to be safe against a kill, and to log, timed inside the calls that do it."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from cltoolkit.experiment.build import train
from cltoolkit.experiment.config import load_config
from cltoolkit.training.checkpointer import Checkpointer
from cltoolkit.training.monitor import Monitor

REFERENCE = Path(__file__).parents[2] / "examples/split_fashion_mnist.toml"
CALLS = {
    "Checkpoints": (Checkpointer, "save"),
    "Signal checks": (Checkpointer, "_checkpoint_if_due"),
    "Logging": (Monitor, "log_training"),
}
ROUNDS = 7


def share(fashion_mnist: str) -> None:
    """Share of the reference experiment's training time, at the defaults (target: under 5%)"""
    rounds = [_measure(fashion_mnist) for _ in range(ROUNDS)]
    for name in (*CALLS, "Together"):
        print(f"- {name}: {median(shares[name] for shares in rounds):.2%}")


def _measure(fashion_mnist: str) -> dict[str, float]:
    seconds: Counter[str] = Counter()
    running: list[str] = []

    def timed(name: str, call: Callable[..., None]) -> Callable[..., None]:
        def wrapper(*arguments: Any, **named: Any) -> None:
            running.append(name)
            started = time.perf_counter()
            call(*arguments, **named)
            took = time.perf_counter() - started
            seconds[running.pop()] += took
            seconds[running[-1] if running else "Together"] += -took if running else took

        return wrapper

    with ExitStack() as stack:
        for name, (owner, method) in CALLS.items():
            stack.enter_context(patch.object(owner, method, timed(name, getattr(owner, method))))
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="."))
        config = load_config(REFERENCE, [f"benchmark.root={fashion_mnist}", f"output={folder}"])
        results = train(config)
    return {name: took / results.train_seconds for name, took in seconds.items()}
