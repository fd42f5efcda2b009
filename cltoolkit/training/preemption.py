"""Signals and stalls. A handler only sets a flag; the loop acts on it between steps."""

import faulthandler
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cltoolkit import distributed
from cltoolkit.base import heartbeat
from cltoolkit.loading.worker import STOP_SIGNALS

STALL_EXIT_CODE = 75
BATCH_STALL_MINUTES = 30
_STALL_GRACE_SECONDS = 5  # for the other ranks to log their stacks too

_received = 0
_received_at = 0.0
_listening = False
# A launcher adds what must happen before a stalled process exits, such as a requeue.
on_stall: list[Callable[[str], None]] = []


def received() -> int:
    """The stop signal that this process has had, or 0."""
    return _received


def _note(number: int, _: Any) -> None:
    global _received, _received_at
    # Launchers repeat signals, so only a later Ctrl-C means that the user will not wait.
    if number == _received == signal.SIGINT and time.monotonic() - _received_at > 1:
        raise KeyboardInterrupt
    if not _received:
        _received, _received_at = number, time.monotonic()


@contextmanager
def listening() -> Iterator[None]:
    """Turn stop signals into a flag. A launcher may start this early, before the trainer does."""
    global _listening, _received
    if _listening or threading.current_thread() is not threading.main_thread():
        yield
        return
    _listening, _received = True, 0
    handlers = {number: signal.signal(number, _note) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        _listening, _received = False, 0
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


class Flags:
    """Numbers whose maximum over ranks is agreed in the background, and read one call later."""

    def __init__(self) -> None:
        self._pending: Callable[[], list[int]] | None = None

    def agree(self, values: list[int]) -> list[int]:
        if not distributed.has_peers():
            return values
        agreed = self.settle() or [0] * len(values)
        self._pending = distributed.start_maximum(values)
        return agreed

    def settle(self) -> list[int] | None:
        pending, self._pending = self._pending, None
        return pending() if pending else None


@contextmanager
def watchdog(minutes: float | None) -> Iterator[None]:
    """Log this rank's stacks and exit, after `minutes` without progress.

    With None it watches batch jobs only, since a person may be in a debugger. 0 turns it off.
    """
    if minutes is None:
        minutes = BATCH_STALL_MINUTES if "SLURM_JOB_ID" in os.environ and not os.isatty(0) else 0
    if not minutes:
        yield
        return
    heartbeat.beat()
    done = threading.Event()
    watcher = threading.Thread(
        target=_watch, args=(minutes * 60, done), name="watchdog", daemon=True
    )
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        faulthandler.cancel_dump_traceback_later()


def _watch(limit: float, done: threading.Event) -> None:
    tick, rank, is_alone = min(limit / 10, 1), distributed.rank(), not distributed.has_peers()
    while heartbeat.seconds_since_beat() < limit:
        # If a stuck call keeps the GIL, this thread stops too, and faulthandler's own reports.
        # Other ranks then end the job. With none, it must.
        faulthandler.dump_traceback_later(limit + 2 * tick, file=2, exit=is_alone)
        if done.wait(tick):
            return
    faulthandler.cancel_dump_traceback_later()
    message = f"Rank {rank} on {socket.gethostname()} has made no progress for {limit:.0f} s."
    print(f"{message} Its stacks:", file=sys.stderr, flush=True)
    faulthandler.dump_traceback(file=2)
    time.sleep(_STALL_GRACE_SECONDS)
    for action in on_stall:
        action(message)
    os._exit(STALL_EXIT_CODE)
