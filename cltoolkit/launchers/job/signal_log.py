"""The stop signals that a process has had, whoever's handler they went to."""

import os
import select
import signal
import threading
from contextlib import suppress

from cltoolkit.base.errors import STOP_SIGNALS


class SignalLog:
    """It reads Python's wake-up pipe, which is written even while a long call holds up handlers."""

    def __init__(self) -> None:
        self._numbers: list[int] = []
        self._news = threading.Condition()
        self._reader, writer = os.pipe()
        for end in self._reader, writer:
            os.set_blocking(end, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        # A forked worker is ended with SIGTERM, which is no stop of ours.
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
        threading.Thread(target=self._keep_empty, name="signal-log", daemon=True).start()

    def first(self) -> int:
        """The first stop signal, or 0."""
        self._read()
        return self._numbers[0] if self._numbers else 0

    def wait_for(self, number: int) -> None:
        with self._news:
            self._news.wait_for(lambda: number in self._numbers)

    def _keep_empty(self) -> None:
        """Other signals are written there too, such as SIGCHLD from each loader worker."""
        while select.select([self._reader], [], []):
            self._read()

    def _read(self) -> None:
        with self._news, suppress(BlockingIOError):
            self._numbers += [n for n in os.read(self._reader, 4096) if n in STOP_SIGNALS]
            self._news.notify_all()
