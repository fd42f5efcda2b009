"""`Throughput`: the trainer's rows of speed, for a loop that is the user's own.

Ranks post their measurements in the process group's store, and only rank 0 waits for them. A
collective would hang if some rank had no meter, or had left its loop.
"""

import atexit
import json
import os
import time
import uuid
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist

from cltoolkit import distributed
from cltoolkit.base import files, ranks, run_files
from cltoolkit.base.errors import InputError, Interrupted, whole_number
from cltoolkit.base.options import WandbOptions, parse
from cltoolkit.data import fields
from cltoolkit.loading import loader
from cltoolkit.loading.batch import Batch
from cltoolkit.recording import preemption
from cltoolkit.recording.metrics_file import MetricsFile
from cltoolkit.recording.run_folder import LOCK_TIMEOUT, writing
from cltoolkit.recording.throughput import Interval, Meter, row_of
from cltoolkit.recording.wandb_logging import relaying, require_wandb

RECORD = "throughput.json"  # the wandb id, and the count of attempts
ROW_TIMEOUT = timedelta(minutes=5)  # for the other ranks' measurements
LAST_ROW_TIMEOUT = timedelta(seconds=5)

_meters = count()


class Throughput:
    """Writes a loop's speed to `output`/metrics.jsonl, and to one wandb run across all restarts.

    Make it on every rank, and call `step` once in each step. It closes when the program ends.

    Args:
        output: A folder for the rows. Give the same one after a restart.
        wandb: The keys of a config's `[wandb]` table, such as `{"project": "mine"}`.
        log_every: Steps between rows.
        step: The steps that a resumed loop has already taken. By default, the last row's.
    """

    def __init__(
        self,
        output: str | os.PathLike[str],
        wandb: Mapping[str, Any] | None = None,
        *,
        log_every: int = 50,
        step: int | None = None,
    ) -> None:
        options = parse(WandbOptions, wandb, " in wandb")
        if options.is_on:
            require_wandb()
        self._log_every = whole_number("log_every", log_every, 1)
        self._first_step = None if step is None else whole_number("step", step, 0)
        self._steps = 0  # of this attempt
        self._name = f"cltoolkit/throughput/{next(_meters)}"
        self._rank = distributed.rank() if dist.is_initialized() else ranks.place().rank
        self._world = 1
        self._store: dist.Store | None = None
        self._meter: Meter | None = None  # from the first step, at which the clock starts
        self._since = 0.0
        self._last_step_at = 0.0
        self._waited = 0.0
        self._is_closed = False
        with ExitStack() as stack:
            if self._rank == 0:
                self._open(files.expand(output), options, stack)
            self._stack = stack.pop_all()
        atexit.register(self.close)

    def _open(self, folder: Path, options: WandbOptions, stack: ExitStack) -> None:
        with writing(folder):
            stack.enter_context(files.locked(folder / ".lock", LOCK_TIMEOUT))
            rows = list(run_files.read_metrics(folder))
            record = _record(folder)
            attempts = [row.get("attempt", 0) for row in rows]
            self._attempt = max([record["attempts"], *attempts]) + 1
            files.write_text(folder / RECORD, json.dumps(record | {"attempts": self._attempt}))
            self._write = MetricsFile(folder, stack)
        if self._first_step is None:
            self._first_step = rows[-1]["step"] if rows else 0
        if options.is_on:
            stack.enter_context(relaying(folder, options, record["id"], {}))

    def step(self, batch: Any, loss: torch.Tensor | float | None = None) -> None:
        """Count a step. Every rank calls this equally often, and the first call starts the clock.

        Args:
            batch: This rank's: a `Batch`, a tensor, a tuple or dict of them, or the number of rows.
            loss: This rank's loss, whose mean is logged as "train/loss".
        """
        if self._is_closed:
            raise InputError("This Throughput has been closed. Make a new one.")
        rows = _rows_in(batch)
        if rows == 0:  # a mean over no rows is NaN
            loss = None
        if loss is not None:
            loss = torch.as_tensor(loss).detach().float().mean()
        self._steps += 1
        self._last_step_at = time.perf_counter()
        waited_before = self._waited
        self._waited = loader.seconds_waited()
        if self._meter is None:
            self._start()
            return
        self._meter.add(rows, loss, self._waited - waited_before)
        if self._steps % self._log_every == 0:
            try:
                intervals = self._gather(ROW_TIMEOUT)
            except TimeoutError:
                raise InputError(
                    f"Not every rank has reached step {self._steps} of its Throughput. Make one "
                    "on every rank, and call its step on all of them equally often."
                ) from None
            self._log(row_of(intervals) if intervals else {})

    def _start(self) -> None:
        if not dist.is_initialized() and ranks.place().world_size > 1:
            distributed.start()
        self._world = distributed.world_size()
        if self._world > 1:
            self._store = distributed.group_store()
        self._meter = Meter(torch.device("cuda" if torch.cuda.is_initialized() else "cpu"))
        self._since = time.perf_counter()

    def _lap(self) -> float:
        before = self._since
        self._since = time.perf_counter()
        return self._since - before

    def _gather(self, timeout: timedelta, seconds: float | None = None) -> list[Interval]:
        """Every rank's interval on rank 0, and none elsewhere."""
        assert self._meter is not None
        own = self._meter.take(self._lap if seconds is None else lambda: seconds)
        if self._store is None:
            return [own]
        keys = [f"{self._name}/{self._steps}/{rank}" for rank in range(self._world)]
        if self._rank > 0:
            self._store.set(keys[self._rank], json.dumps(own))
            return []
        try:
            self._store.wait(keys[1:], timeout)
        except RuntimeError as error:  # each kind of store has its own
            raise TimeoutError from error
        others = [Interval(*json.loads(text)) for text in self._store.multi_get(keys[1:])]
        for key in keys[1:]:
            self._store.delete_key(key)
        return [own, *others]

    def _log(self, figures: dict[str, Any]) -> None:
        if self._rank == 0:
            step = (self._first_step or 0) + self._steps
            self._write({"step": step, **figures, "attempt": self._attempt, "time": time.time()})

    def close(self) -> None:
        """Write the last row, and let wandb take all rows."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        atexit.unregister(self.close)
        try:
            self._log_last_steps()
        finally:
            if error is None and preemption.announced():  # wandb marks the run as preempted
                error = Interrupted(preemption.announced(), self._steps)
            self._stack.__exit__(type(error) if error else None, error, None)

    def _log_last_steps(self) -> None:
        if self._meter is None or (self._steps > 1 and not self._meter.steps):
            return
        intervals = []
        with suppress(TimeoutError, dist.DistError):  # a rank has gone, so only the step is known
            if self._meter.steps:
                intervals = self._gather(LAST_ROW_TIMEOUT, self._last_step_at - self._since)
        self._log(row_of(intervals) if intervals else {})


def _record(folder: Path) -> dict[str, Any]:
    with suppress(run_files.DamagedError):
        record = run_files.read_json(folder / RECORD) or {}
        if isinstance(record.get("id"), str) and isinstance(record.get("attempts"), int):
            return record
    if (folder / run_files.METRICS).exists() and not (folder / RECORD).exists():
        raise InputError(
            f"{folder} has a {run_files.METRICS} that no Throughput wrote. Give it another "
            f"folder, such as {folder / 'speed'}."
        )
    if (folder / RECORD).exists():
        raise InputError(
            f"{folder / RECORD} is damaged. Restore it, or delete it and {run_files.METRICS}, "
            "which starts a new wandb run."
        )
    return {"format": run_files.FORMAT, "id": uuid.uuid4().hex[:12], "attempts": 0}


def _rows_in(batch: Any) -> int:
    if isinstance(batch, int | np.integer):
        return int(batch)
    if isinstance(batch, Batch):
        return len(batch)
    values = list(batch.values()) if isinstance(batch, Mapping) else batch
    if (tensor := fields.first_tensor(values)) is None or tensor.ndim == 0:
        raise InputError(
            f"The rows of this {type(batch).__name__} cannot be counted. Pass the batch's tensors, "
            "or the number of this rank's rows."
        )
    return len(tensor)
