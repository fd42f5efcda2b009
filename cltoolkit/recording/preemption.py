"""Handle stop signals. A handler sets a flag, and the loop acts on it between steps."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from cltoolkit import distributed
from cltoolkit.base import stopping
from cltoolkit.base.errors import STOP_SIGNALS, InputError

Value = TypeVar("Value")

_POLL_SECONDS = 0.2

_received = 0
_received_at = 0.0
_listening = False
_listeners = 0  # counts the calls of `listening`, so that none sees an earlier one's signal
_has_raised = 0  # the signal for which `interrupting` has raised
_must_raise = False  # from the handler
_announced = 0  # the signal for which `stop_requested` has said True
_trainer_has_heard = False  # a signal, while `stop_requested` had the handlers


def received() -> int:
    """Return the stop signal that this process has had, or 0."""
    return _received


def agreed() -> int:
    """Return the stop signal that any rank has had, or 0. All ranks call this together."""
    [number] = distributed.all_reduce_max([_received])
    return number


def stoppable(work: Callable[[], Value]) -> tuple[Value | None, int]:
    """Run `work`, whose packing and hashing a signal to any rank cuts short.

    Returns its result and 0, or None and the signal. The ranks must then agree on the signal.
    `work` has no collective, since a rank may leave it alone.
    """
    try:
        with stopping.allowed(_shared_signal):
            return work(), 0
    except stopping.StopRequested as request:
        return None, request.signal


def _shared_signal() -> int:
    """Return the stop signal that any rank has had, with no collective. All must keep asking."""
    if not distributed.has_peers():
        return _received
    store = distributed.group_store()
    key = f"stop signal/{_listeners}"
    if _received:
        store.set(key, str(_received))
    return int(store.get(key)) if store.check([key]) else 0


def overdue(seconds: float) -> int:
    """Return a stop signal that any rank had `seconds` ago, or 0. All ranks call it together."""
    is_overdue = time.monotonic() - _received_at >= seconds
    [number] = distributed.all_reduce_max([_received * is_overdue])
    return number


@contextmanager
def interrupting(seconds: float) -> Iterator[None]:
    """Raise StopRequested wherever the block is, `seconds` after a stop signal to any rank.

    Each rank leaves by itself, as from a KeyboardInterrupt, so no collective may follow.
    """
    global _must_raise, _has_raised
    if not _listening or threading.current_thread() is not threading.main_thread():
        yield
        return
    done = threading.Event()

    def watch() -> None:
        global _must_raise
        number = 0
        while not number and not done.wait(_POLL_SECONDS):
            number = _shared_signal()
        while not done.wait(seconds):  # again and again, since a bare `except` may catch it
            _must_raise = True
            signal.pthread_kill(threading.main_thread().ident or 0, number)

    watcher = threading.Thread(target=watch, name="interrupter", daemon=True)
    _has_raised = 0
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        _must_raise = False
    if _has_raised:  # the block has caught it, and has left its work half done
        raise stopping.StopRequested(_has_raised)


def _note(number: int, _: Any) -> None:
    global _received, _received_at, _must_raise, _has_raised
    if _must_raise:
        _must_raise = False
        _has_raised = number
        raise stopping.StopRequested(number)
    # Launchers repeat signals, so only a later Ctrl-C means that the user will not wait.
    if number == _received == signal.SIGINT and time.monotonic() - _received_at > 1:
        raise KeyboardInterrupt
    if not _received:
        _received = number
        _received_at = time.monotonic()


@contextmanager
def listening() -> Iterator[None]:
    """Turn stop signals into a flag. A launcher may start this early, before the trainer does."""
    global _listening, _listeners, _received, _trainer_has_heard
    _listeners += 1
    if _listening or threading.current_thread() is not threading.main_thread():
        try:
            yield
        finally:
            _trainer_has_heard = bool(_received)
        return
    _listening = True
    _received = 0
    handlers = {number: signal.signal(number, _note) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        _listening = False
        _received = 0
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


def stop_requested() -> bool:
    """Whether a loop of your own should save and leave, since a rank has had a stop signal.

    Every rank must call it equally often, as once in each step. It turns True at the same call on
    all of them, and stays True. From the first call, SIGTERM, SIGINT, SIGUSR1 and SIGUSR2 no longer
    end the process. If the script has made no process group by then, it joins the launcher's.
    """
    global _announced
    if not _listening:
        _listen_from_now_on()
    if not _announced:
        # Not through `Flags`: a loop that asks once in an epoch would stop a whole epoch late.
        _announced = agreed()
    return bool(_announced)


def _listen_from_now_on() -> None:
    global _listening
    if threading.current_thread() is not threading.main_thread():
        raise InputError(
            "Only the main thread can listen for signals. Call stop_requested() there first."
        )
    process = os.getpid()

    def note(number: int, frame: Any) -> None:
        if os.getpid() == process:
            _note(number, frame)
        elif number == signal.SIGTERM:  # a forked worker, which its parent ends in this way
            os._exit(0)

    for number in STOP_SIGNALS:
        signal.signal(number, note)
    _listening = True
    if not dist.is_initialized():
        distributed.start()


def announced() -> int:
    """Return the signal for which `stop_requested` has said True, or 0."""
    return _announced


def is_unheard() -> bool:
    """Whether a signal came after a loop last asked, and so cannot have cut that loop short."""
    return bool(_received) and not _announced and not _trainer_has_heard


class Flags:
    """Numbers whose maximum over ranks is agreed in the background, and read one call later."""

    def __init__(self) -> None:
        self._pending: Callable[[], list[int]] | None = None
        self._has_peers = distributed.has_peers()

    def agree(self, values: list[int]) -> list[int]:
        if not self._has_peers:
            return values
        agreed = self.settle() or [0] * len(values)
        self._pending = distributed.all_reduce_max_async(values)
        return agreed

    def settle(self) -> list[int] | None:
        pending = self._pending
        self._pending = None
        return pending() if pending else None
