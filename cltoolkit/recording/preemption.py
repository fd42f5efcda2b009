"""Stop signals. A handler only sets a flag; the loop acts on it between steps."""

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

_SHARED_KEY = "stop signal"

_received = 0
_received_at = 0.0
_listening = False
_announced = 0  # the signal for which `stop_requested` has said True
_trainer_has_heard = False  # a signal, while `stop_requested` had the handlers


def received() -> int:
    """The stop signal that this process has had, or 0."""
    return _received


def agreed() -> int:
    """The stop signal that any rank has had, or 0. All ranks call this together."""
    [number] = distributed.start_maximum([_received])()
    return number


def stoppable(work: Callable[[], Value]) -> tuple[Value | None, int]:
    """Run `work`, whose packing and hashing a signal to any rank cuts short.

    Returns its result and 0, or None and the signal. The ranks must then agree on the signal, and
    call `forget_shared_signal`. `work` has no collective, since a rank may leave it alone.
    """
    try:
        with stopping.allowed(_shared_signal):
            return work(), 0
    except stopping.StopRequested as request:
        return None, request.signal


def _shared_signal() -> int:
    if not distributed.has_peers():
        return _received
    store = distributed.group_store()
    if _received:
        store.set(_SHARED_KEY, str(_received))
    return int(store.get(_SHARED_KEY)) if store.check([_SHARED_KEY]) else 0


def forget_shared_signal() -> None:
    if distributed.has_peers() and distributed.rank() == 0:
        distributed.group_store().delete_key(_SHARED_KEY)


def _note(number: int, _: Any) -> None:
    global _received, _received_at
    # Launchers repeat signals, so only a later Ctrl-C means that the user will not wait.
    if number == _received == signal.SIGINT and time.monotonic() - _received_at > 1:
        raise KeyboardInterrupt
    if not _received:
        _received = number
        _received_at = time.monotonic()


@contextmanager
def listening() -> Iterator[None]:
    """Turn stop signals into a flag. A launcher may start this early, before the trainer does."""
    global _listening, _received, _trainer_has_heard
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
    """The signal for which `stop_requested` has said True, or 0."""
    return _announced


def is_unheard() -> bool:
    """Whether a signal came after a loop last asked, and so cannot have cut that loop short."""
    return bool(_received) and not _announced and not _trainer_has_heard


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
        pending = self._pending
        self._pending = None
        return pending() if pending else None
