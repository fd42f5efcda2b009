"""Runs users' code in a throwaway process, so that our own looks at it leave no trace.

Whatever it opens, counts or caches there ends with that process. So workers inherit no handle that
the user has not opened, and the user's objects are never changed.
"""

import gc
import os
import pickle
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn, TypeVar

import psutil
import torch

from cltoolkit.base import stopping
from cltoolkit.base.errors import STOP_SIGNALS
from cltoolkit.data.user_code import inherited_files, script_classes

Value = TypeVar("Value")

FORKS = sys.platform == "linux"  # elsewhere workers are spawned, and inherit nothing
# Code that waits for a thread hangs in a forked process, which has lost all threads but one.
IDLE_SECONDS = 30.0

_MESSAGE_SECONDS = 0.05  # values are sent together, since each message costs a system call
_MESSAGE_VALUES = 64


class ForkError(RuntimeError):
    """The process died, or did nothing for `IDLE_SECONDS`."""


def call(work: Callable[[], Value]) -> Value:
    """Return `work()` from a throwaway process. If it fails there, it runs in this one.

    Some code cannot run after a fork, as when it uses a GPU. Any other failure happens again here,
    with its own traceback.
    """
    with suppress(Exception):
        (result,) = stream(lambda: [work()], may_idle=False)
        return result
    return work()


def stream(work: Callable[[], Iterable[Value]], may_idle: bool = True) -> Iterator[Value]:
    """Yield the values of `work()`, which runs in a throwaway process, and raise its error."""
    if not FORKS:
        yield from work()
        return
    receiver, sender = Pipe(duplex=False)
    _flush()
    open_files = inherited_files.open_files()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about threads
        pid = os.fork()
    if pid == 0:
        receiver.close()
        _serve(work, sender, open_files)
    sender.close()
    try:
        while isinstance(message := _receive(receiver, pid, may_idle), list):
            yield from message
        if message is not None:
            raise message
    finally:
        receiver.close()
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _receive(receiver: Connection, pid: int, may_idle: bool) -> Any:
    """Return a list of values, an error, or None at the end."""
    used, since = None, time.monotonic()
    while not receiver.poll(0.1):
        stopping.check()
        if (now := psutil.Process(pid).cpu_times()) != used:
            used, since = now, time.monotonic()
        if not may_idle and time.monotonic() - since > IDLE_SECONDS:
            raise ForkError(f"it did nothing for {IDLE_SECONDS:g} seconds")
    stopping.check()
    try:
        return pickle.loads(receiver.recv_bytes())
    except EOFError:
        raise ForkError("A process died while it read a dataset. Did memory run out?") from None


def _serve(
    work: Callable[[], Iterable[Any]],
    sender: Connection,
    open_files: list[inherited_files.OpenFile],
) -> NoReturn:
    try:
        gc.freeze()  # the parent's garbage is the parent's to finalise
        torch.set_num_threads(1)  # OpenMP's threads are gone
        for number in STOP_SIGNALS:  # the parent decides when to stop
            signal.signal(number, signal.SIG_IGN)
        inherited_files.reopen(open_files)
        ending = None
        try:
            _send_all(work(), sender)
        except Exception as error:
            ending = _portable(error)
        _flush()
        sender.send_bytes(script_classes.dumps(ending))
    finally:
        os._exit(0)


def _send_all(values: Iterable[Any], sender: Connection) -> None:
    waiting = []
    sent = time.monotonic()
    for value in values:
        waiting.append(value)
        if len(waiting) == _MESSAGE_VALUES or time.monotonic() - sent > _MESSAGE_SECONDS:
            sender.send_bytes(script_classes.dumps(waiting))
            waiting = []
            sent = time.monotonic()
    sender.send_bytes(script_classes.dumps(waiting))


def _portable(error: Exception) -> Exception:
    """Return an error that the parent can unpickle, with this process's traceback as its note."""
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"A dataset or transform raised {error!r}.")
    if not type(error).__module__.startswith("cltoolkit."):  # ours say all in their message
        error.add_note(f"In the process that read it:\n{trace}")
    return error


def _flush() -> None:
    for output in sys.stdout, sys.stderr:
        with suppress(AttributeError, OSError, ValueError):
            output.flush()
