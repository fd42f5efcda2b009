"""Lets long work that keeps its own progress, such as packing, stop soon after a signal."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cltoolkit.base import heartbeat

_POLL_SECONDS = 0.2

_signal_of: Callable[[], int] | None = None
_owner = (0, 0)  # the process and thread that may be stopped
_last_poll = 0.0


class StopRequested(BaseException):
    """Long work has kept what it had done, and left the rest. `except Exception` lets it pass."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal = signal_number


@contextmanager
def allowed(signal_of: Callable[[], int]) -> Iterator[None]:
    """Let work in the block stop once `signal_of` returns a signal's number, and not 0."""
    global _signal_of, _owner, _last_poll
    outer = _signal_of, _owner
    _signal_of = signal_of
    _owner = os.getpid(), threading.get_ident()
    _last_poll = time.monotonic()
    try:
        yield
    finally:
        _signal_of, _owner = outer


def check() -> None:
    """Tell the watchdog of progress, and raise StopRequested if the work should stop."""
    global _last_poll
    heartbeat.beat()
    if _signal_of is None or time.monotonic() - _last_poll < _POLL_SECONDS:
        return
    if _owner == (os.getpid(), threading.get_ident()):
        if number := _signal_of():
            raise StopRequested(number)
        _last_poll = time.monotonic()
