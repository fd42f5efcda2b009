"""The check that our own strategies pass, for the tests of yours."""

import os
import signal
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.transforms import v2

from cltoolkit import benchmarks, data, models
from cltoolkit.base.console import log
from cltoolkit.base.errors import InputError
from cltoolkit.base.run_files import read_metrics
from cltoolkit.launchers.processes import RankDiedError, on_ranks
from cltoolkit.strategies import Strategy
from cltoolkit.training import Trainer

__all__ = ["check_strategy"]

Outcome = dict[str, torch.Tensor]

_CLASSES, _SHAPE = 6, (1, 8, 8)
_KILLS = (0.5, 0.8)  # shares of the run


def check_strategy(
    make_strategy: Callable[[], Strategy], *, ranks: int = 2, tolerance: float = 1e-3, **train: Any
) -> None:
    """Raise AssertionError unless the strategy is right on several ranks, and after a kill.

    It trains a small MLP on generated images, in real processes. Weights and buffer must match on
    one rank and on `ranks`, to `tolerance`; and exactly after SIGKILL and a resume. `train` holds
    further arguments for `Trainer`.
    """
    if not callable(make_strategy):
        raise InputError("check_strategy trains several times. Pass a class, or lambda: Yours().")
    checked_outcome(make_strategy, ranks, tolerance, train)


def checked_outcome(
    make_strategy: Callable[[], Strategy], ranks: int, tolerance: float, train: Mapping[str, Any]
) -> Outcome:
    """The weights, buffer and accuracies, once they have passed the check."""
    with tempfile.TemporaryDirectory() as name:
        folder, run = Path(name), partial(_train, make_strategy, train)
        (alone,) = on_ranks(1, partial(run, None))
        first, *others = on_ranks(ranks, partial(run, folder / "unbroken"))
        for other in others:
            _compare(other, first, 0, "from rank to rank. Keep all state the same on all ranks")
        _compare(first, alone, tolerance, f"on 1 and {ranks} ranks. Average with `rows.mean`")
        rows = list(read_metrics(folder / "unbroken"))
        for share in _KILLS:
            try:
                on_ranks(ranks, partial(run, folder / "killed", rows[int(share * len(rows))]))
            except RankDiedError:
                continue
            raise AssertionError("The same run took other steps the second time.")
        resumed = on_ranks(ranks, partial(run, folder / "killed"))[0]
        _compare(resumed, first, 0, "after a resume. Keep all state in the strategy's attributes")
    return alone


def _train(
    make_strategy: Callable[[], Strategy],
    settings: Mapping[str, Any],
    output: Path | None,
    last_row: Mapping[str, Any] | None = None,
) -> Outcome:
    def kill_when_due(row: dict[str, Any]) -> None:
        if last_row and all(row[key] == last_row[key] for key in ("experience", "step")):
            os.kill(os.getpid(), signal.SIGKILL)

    log.setLevel("WARNING")
    torch.manual_seed(0)
    model, strategy = models.mlp(_SHAPE, _CLASSES, hidden=[24]), make_strategy()
    own: dict[str, Any] = {"batch_size": 10, "epochs": 2, "device": "cpu", "log_every": 1}
    if output is not None:
        own |= {"output": output, "checkpoint": {"every_steps": 3, "min_seconds": 0}}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    trainer = Trainer(model, optimizer, strategy, loggers=[kill_when_due], **own | dict(settings))
    results = trainer.fit(_benchmark())
    outcome = dict(model.state_dict())
    if (buffer := strategy.buffer) is not None:
        outcome["buffer.ids"] = torch.from_numpy(buffer.images.ids)
        outcome |= {f"buffer.{name}": held[: len(buffer)] for name, held in buffer.stored.items()}
    outcome["accuracies"] = torch.tensor(results.accuracy_matrix[-1])
    return {name: value.cpu() for name, value in outcome.items()}


def _benchmark() -> benchmarks.Benchmark:
    """Three experiences, whose last batches are short."""
    random = np.random.default_rng(0)
    patterns = random.integers(0, 160, (_CLASSES, *_SHAPE[1:]))

    def images(per_class: int) -> data.Images:
        labels = np.arange(per_class * _CLASSES) % _CLASSES
        noise = random.integers(0, 96, (len(labels), *_SHAPE[1:]))
        return data.from_arrays((patterns[labels] + noise).astype(np.uint8), labels)

    steps = [v2.RandomHorizontalFlip(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    transform = v2.Compose([*steps, v2.Normalize([0.5], [0.25])])
    return benchmarks.class_incremental(images(21), images(10), 3, transform)


def _compare(found: Outcome, expected: Outcome, tolerance: float, how: str) -> None:
    for name, right in expected.items():
        value = found[name]
        if value.shape != right.shape or not right.is_floating_point():
            is_close = torch.equal(value, right)
        else:
            is_close = bool((value - right).norm() <= tolerance * right.norm())
        if not is_close:
            raise AssertionError(f"{name} differs {how}.")
