"""Pass a run's rows of metrics to metrics.jsonl, wandb, the user's loggers and the progress bar."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from cltoolkit.base.console import progress_bar
from cltoolkit.base.options import WandbOptions
from cltoolkit.recording.metrics_file import MetricsFile
from cltoolkit.recording.run_folder import writing
from cltoolkit.recording.wandb_logging import relaying

Logger = Callable[[dict[str, Any]], None]


class MetricsLogger:
    """It drops every row until it is started, and only rank 0 starts it."""

    def __init__(self, loggers: Sequence[Logger], wandb: WandbOptions) -> None:
        self._users_loggers = loggers
        self._wandb = wandb
        self._loggers: list[Logger] = []
        self._attempt = 1
        self._show: Callable[[str, int, int, str], None] | None = None

    def start(self, stack: ExitStack) -> None:
        """Log for as long as `stack` lives."""
        self._show = stack.enter_context(progress_bar())
        self._loggers = list(self._users_loggers)
        stack.callback(self._stop)

    def start_in(
        self, folder: Path, record: dict[str, Any], config: dict[str, Any], stack: ExitStack
    ) -> None:
        """Do as `start`, and also log to a run folder, and from there to wandb."""
        self.start(stack)
        self._attempt = record["attempts"]
        with writing(folder):
            self._loggers.insert(0, MetricsFile(folder, stack))
        if self._wandb.is_on:
            stack.enter_context(relaying(folder, self._wandb, record["id"], config))

    def _stop(self) -> None:
        self._loggers = []
        self._show = None

    def log(self, row: dict[str, Any]) -> None:
        row = row | {"attempt": self._attempt, "time": time.time()}
        for logger in self._loggers:
            logger(row)

    def show(self, title: str, done: int, total: int, note: str) -> None:
        if self._show is not None:
            self._show(title, done, total, note)
