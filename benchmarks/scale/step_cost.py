"""What the trainer adds to a bare loop's step.

The machine's speed drifts by more than that. So the two take turns, 50 steps at a time.
"""

import tempfile
import time
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.peers import reference
from benchmarks.peers.contenders import bare
from cltoolkit.experiment.build import build
from cltoolkit.experiment.config import load_config

CONFIG = Path(reference.__file__).with_suffix(".toml")
ROUNDS = 9


def added(fashion_mnist: str) -> None:
    """Time that the trainer adds to a step of the reference experiment (target: 0.15 ms)"""
    data = reference.Data(reference.read_experiences(fashion_mnist, "train", raw=False), [], False)
    _, *rounds = (_measure(fashion_mnist, data) for _ in range(ROUNDS + 1))
    extra = [ours - plain for ours, plain in rounds]
    print(f"- A bare loop's step: {median(plain for _, plain in rounds):.2f} ms")
    print(f"- Added: {median(extra):.3f} ms ({min(extra):.3f} to {max(extra):.3f})")


def _measure(fashion_mnist: str, data: reference.Data) -> tuple[float, float]:
    """Return the milliseconds of a step: the trainer's, and the bare loop's."""
    steps = bare.stepping(data, reference.EXPERIENCES, *reference.learner(data, fused=True))
    turns: list[float] = []

    def take_turn(row: dict[str, Any]) -> None:
        if "train/loss" in row and row["step"] % config.train.log_every == 0:
            began = time.perf_counter()
            for _ in islice(steps, config.train.log_every):
                pass
            turns.append(time.perf_counter() - began)

    with tempfile.TemporaryDirectory(dir=".") as folder:
        config = load_config(CONFIG, [f"benchmark.root={fashion_mnist}", f"output={folder}"])
        trainer, benchmark = build(config)
        trainer._loggers = [take_turn]  # which runs on the trainer's clock
        results = trainer.fit(benchmark)
    began = time.perf_counter()
    list(steps)
    plain = sum(turns) + time.perf_counter() - began
    return 1000 * (results.train_seconds - sum(turns)) / results.steps, 1000 * plain / results.steps
