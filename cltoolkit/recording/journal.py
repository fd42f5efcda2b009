"""Where a run's rows and checkpoints go. All ranks call it alike; rank 0 reads and writes.

What rank 0 reads, it sends to the others, which need not see the folder.
"""

import contextlib
import logging
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cltoolkit import distributed
from cltoolkit.base import run_files
from cltoolkit.base.console import log, progress_bar, say
from cltoolkit.base.errors import InputError
from cltoolkit.base.options import CheckpointOptions, WandbOptions
from cltoolkit.checkpointing import shards, single
from cltoolkit.checkpointing.background import Background
from cltoolkit.parallel import sharded
from cltoolkit.recording.run_folder import RunFolder
from cltoolkit.recording.settings import Settings
from cltoolkit.recording.wandb_logging import relaying

Logger = Callable[[dict[str, Any]], None]
State = dict[str, Any]

_FOLDER_PATIENCE = 15  # seconds, for a new folder to show on another node
_SAVE_PATIENCE = 600  # seconds that a failed run waits for its save; other ranks may be stuck


class Journal:
    _folder: RunFolder  # on rank 0
    _writer: single.Writer

    def __init__(
        self,
        path: Path | None,
        options: CheckpointOptions,
        loggers: Sequence[Logger],
        is_sharded: bool = False,
    ) -> None:
        """If the model `is_sharded`, every rank reads and writes its own part of the weights."""
        self._is_sharded = is_sharded
        self._background = Background()
        self._shards: shards.Writer | None = None
        self._loaded_shards: shards.Manifest = {}
        self.path = path
        self.options = options
        self._users_loggers = list(loggers)
        self._loggers: list[Logger] = []  # while an attempt trains, on rank 0
        self._attempt = 1
        self._show: Callable[[str, int, int, str], None] | None = None
        self._saved_at = time.monotonic()
        self._begin: Callable[[], None] = lambda: None

    def open(
        self, settings: Settings, wandb: WandbOptions, stack: ExitStack
    ) -> dict[str, Any] | None:
        """Take the folder for as long as `stack` lives. Returns the results, if it has finished."""

        def take() -> dict[str, Any] | None:
            if self.path is None:
                return None
            self._folder = RunFolder(self.path, settings, stack)
            self._writer = single.Writer(self._folder.checkpoints, self.options.keep)
            return self._folder.results

        def start_writing() -> None:
            self._show = stack.enter_context(progress_bar())
            stack.callback(self._stop_writing)
            self._loggers = list(self._users_loggers)
            if self.path is not None:
                self._loggers.insert(0, self._folder.begin())
                record = self._folder.record
                self._attempt = record["attempts"]
                if wandb.is_on:
                    stack.enter_context(relaying(self.path, wandb, record["id"], settings.config))

        def begin() -> None:
            self._begin = lambda: None
            distributed.on_first(start_writing)
            stack.push(self._note_failure)
            stack.callback(self._background.wait, _SAVE_PATIENCE)  # while the folder is locked
            if self._is_sharded and self.path is not None:
                _require_visible(self.path)

        results = distributed.on_first(take)
        self._begin = begin
        if results is None:
            begin()
        return results

    def reopen(self) -> None:
        """Let a finished run train on."""
        self._begin()

    def _stop_writing(self) -> None:
        self._loggers = []
        self._show = None

    def _note_failure(self, _: Any, error: BaseException | None, __: Any) -> None:
        if isinstance(error, Exception) and self.path is not None:
            is_ours = isinstance(error, InputError)
            text = f"{error}\n" if is_ours else f"Rank {distributed.rank()}: {error!r}\n\n"
            # The first rank to fail has the cause. The others only find that it is gone.
            with contextlib.suppress(OSError), (self.path / run_files.FAILURE).open("x") as file:
                file.write(text if is_ours else text + "".join(traceback.format_exception(error)))

    def log(self, row: dict[str, Any]) -> None:
        row = row | {"attempt": self._attempt, "time": time.time()}
        for logger in self._loggers:
            logger(row)

    def show(self, title: str, done: int, total: int, note: str) -> None:
        if self._show is not None:
            self._show(title, done, total, note)

    def timers(self) -> list[int]:
        """Whether a checkpoint is due by the clock, and whether one may follow an experience."""
        elapsed = time.monotonic() - self._saved_at
        # A save that failed in the background is reported when the next one begins.
        is_due = elapsed >= 60 * self.options.every_minutes or self._background.has_failed
        return [is_due, elapsed >= self.options.min_seconds]

    def save(self, step: int, experience: int | None, state: State, may_lag: bool) -> None:
        """With `experience`, it is also kept as that experience's.

        With `may_lag` and `checkpoint.background`, this returns once `state` has been copied.
        """
        assert self.path is not None
        self._finish_save()
        folder = self.path / run_files.CHECKPOINTS
        is_first = distributed.rank() == 0
        if self._is_sharded and self._shards is None:
            self._shards = shards.Writer(folder, self._loaded_shards)
        lags = may_lag and self.options.background
        if lags and (is_first or self._is_sharded):
            state = self._background.copy_of(state)

        def write() -> None:
            rest = state if self._shards is None else self._shards.write(state)
            if is_first:
                kept = [] if experience is None else [single.of_experience(folder, experience)]
                paths = [*kept, single.of_step(folder, step)]
                self._writer.save(paths, rest | {"run": self._folder.record})

        if lags:
            self._background.start(write)
        else:
            self._background.run(write)
            self._finish_save()
        self._saved_at = time.monotonic()

    def _finish_save(self) -> None:
        error = self._background.wait()

        def report() -> None:
            if error is not None:
                raise error

        if not isinstance(error, InputError):  # only those are passed on to the other ranks
            report()
        distributed.on_first(report)

    def newest(self, device: torch.device, spares: single.Spares) -> State | None:
        if self.path is None:
            return None
        stored = _from_first(lambda: single.newest(self._folder.checkpoints, spares))
        return None if stored is None else self._loaded(stored, device)

    def _loaded(self, stored: single.Stored, device: torch.device) -> State:
        assert self.path is not None
        state = single.load(stored)
        self._loaded_shards = state.get("shards", {})
        return shards.filled(state, self.path / run_files.CHECKPOINTS, device, self._is_sharded)

    def final(self, device: torch.device, spares: single.Spares) -> State | None:
        """A finished run's last checkpoint, unless that is damaged or has been deleted."""

        def read() -> single.Stored:
            results = self._folder.results
            assert results is not None
            return single.read(single.of_step(self._folder.checkpoints, results["steps"]), spares)

        try:
            return self._loaded(_from_first(read), device)
        except InputError as error:
            if "Upgrade" in str(error):
                raise
            say(
                f"{error} The model is loaded from {run_files.MODEL}, and the strategy is not.",
                logging.WARNING,
            )
            return None

    def after(self, experience: int, device: torch.device) -> State:
        """The checkpoint that ended an experience of the finished run."""
        if self.path is None:
            raise InputError("restore reads checkpoints, so the trainer needs an output.")
        folder = self.path / run_files.CHECKPOINTS

        def read() -> single.Stored:
            results = run_files.read_json(folder.with_name(run_files.RESULTS)) or {}
            count = results.get("experiences", 0)
            if experience >= count:
                raise InputError(f"The run has the experiences 0 to {count - 1}, not {experience}.")
            if experience == count - 1:
                return single.read(single.of_step(folder, results["steps"]))
            if not single.of_experience(folder, experience).exists():
                raise InputError(
                    f"{self.path} has no checkpoint of experience {experience}. To keep one for "
                    'each, train with checkpoint={"each_experience": True}.'
                )
            return single.read(single.of_experience(folder, experience))

        return self._loaded(_from_first(read), device)

    def final_weights(self) -> dict[str, Any]:
        def read() -> bytes:
            try:
                return single.read_whole(self._folder.path / run_files.MODEL)
            except single.DamagedError as error:
                raise InputError(
                    f"The run has finished, but {error} So is its last checkpoint. Restore one of "
                    "them, or choose another output."
                ) from None

        return single.from_bytes(_from_first(lambda: single.Stored(read(), [])).checkpoint)

    def mend_weights(self, model: nn.Module) -> None:
        """Write a finished run's model.pt again, if it is damaged or gone."""

        def is_damaged() -> bool:
            try:
                single.read_whole(self._folder.path / run_files.MODEL)
            except single.DamagedError as error:
                log.warning(f"{error} It is written again from the last checkpoint.")
                return True
            return False

        if distributed.on_first(is_damaged):
            weights = sharded.whole_weights(model)
            distributed.on_first(lambda: self._folder.write_weights(weights))

    def finish(self, model: nn.Module, results: dict[str, Any]) -> None:
        weights = sharded.whole_weights(model)
        with sharded.as_plain(model):
            distributed.on_first(lambda: self._folder.finish(model, weights, results))


def _from_first(read: Callable[[], single.Stored | None]) -> Any:
    """What rank 0 reads, on every rank. Sent as an object, it would take three times its size."""
    files: list[bytes] = []

    def sizes() -> list[int]:
        if (stored := read()) is not None:
            files.extend([stored.checkpoint, *stored.frozen])
        return list(map(len, files))

    received = [
        distributed.broadcast_bytes(files[number] if files else b"", size)
        for number, size in enumerate(distributed.on_first(sizes))
    ]
    return single.Stored(received[0], received[1:]) if received else None


def _require_visible(run: Path) -> None:
    deadline = time.monotonic() + _FOLDER_PATIENCE
    while not (run / run_files.CHECKPOINTS).is_dir():
        if time.monotonic() > deadline:
            raise shards.not_shared(run)
        time.sleep(0.1)
