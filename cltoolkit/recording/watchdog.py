"""Ends a rank that has stalled, so that its job can be started again.

Time is counted in the watchdog's own ticks: the clock runs on while SLURM suspends a job.
"""

import faulthandler
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from cltoolkit import distributed
from cltoolkit.base import heartbeat, ranks
from cltoolkit.base.console import log
from cltoolkit.recording import backstop, preemption

STALL_EXIT_CODE = 75
BATCH_STALL_MINUTES = 30
_STALL_GRACE_SECONDS = 5  # for the other ranks to log their stacks too
_TICK_SECONDS = 1

# A launcher adds what must happen before a stalled process exits, such as a requeue.
on_stall: list[Callable[[str], None]] = []


@contextmanager
def watching(minutes: float | None) -> Iterator[None]:
    """Log this rank's stacks and exit, after `minutes` without progress.

    With None it watches only batch jobs and jobs on several machines, since a person may be in a
    debugger. 0 turns it off. Under torchrun it also warns when a stop is taking too long.
    """
    if minutes is None:
        minutes = BATCH_STALL_MINUTES if _is_unattended() else 0
    with ExitStack() as stack:
        if minutes:
            limit = minutes * 60
            # Where there are other ranks, they end the job, and can still requeue it.
            exit_code = 0 if distributed.has_peers() else STALL_EXIT_CODE
            timeout = limit + _STALL_GRACE_SECONDS
            pulse = stack.enter_context(backstop.guarding(timeout, exit_code))
            stack.enter_context(_in_a_thread(lambda done: _watch(limit, pulse, done)))
        # Only torchrun itself sets this. A submitted script has its other variables, but no kill.
        if "TORCHELASTIC_ERROR_FILE" in os.environ:
            stack.enter_context(_in_a_thread(_warn_of_the_kill))
        yield


def _is_unattended() -> bool:
    # torchrun never notices a machine that has frozen, and the collectives wait for hours.
    place = ranks.place()
    if "TORCHELASTIC_RUN_ID" in os.environ and place.world_size > place.local_world_size:
        return True
    return "SLURM_JOB_ID" in os.environ and not os.isatty(0)


@contextmanager
def _in_a_thread(work: Callable[[threading.Event], None]) -> Iterator[None]:
    done = threading.Event()
    thread = threading.Thread(target=work, args=(done,), name="watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _silences(tick: float, done: threading.Event) -> Iterator[float]:
    """At each tick until `done`, the seconds that this process has run since its last progress."""
    beats = heartbeat.beats()
    silent_ticks = 0
    while not done.wait(tick):
        silent_ticks = silent_ticks + 1 if heartbeat.beats() == beats else 0
        beats = heartbeat.beats()
        yield silent_ticks * tick


def _watch(limit: float, pulse: Callable[[], None], done: threading.Event) -> None:
    for silence in _silences(min(limit / 10, _TICK_SECONDS), done):
        pulse()
        if silence >= limit:
            _end(limit, pulse)


def _end(limit: float, pulse: Callable[[], None]) -> None:
    def keep_pulsing() -> None:  # a requeue can take longer than the backstop would wait
        while True:
            pulse()
            time.sleep(_TICK_SECONDS)

    threading.Thread(target=keep_pulsing, daemon=True).start()
    who = f"Rank {distributed.rank()} on {socket.gethostname()}"
    message = f"{who} has made no progress for {limit:.0f} s."
    print(f"{message} Its stacks:", file=sys.stderr, flush=True)
    faulthandler.dump_traceback(file=2)
    time.sleep(_STALL_GRACE_SECONDS)
    for action in on_stall:
        action(message)
    os._exit(STALL_EXIT_CODE)


def _warn_of_the_kill(done: threading.Event) -> None:
    """Say what to set while this rank still can: torchrun's SIGKILL leaves no time for a word."""
    allowed = int(os.environ.get(ranks.SHUTDOWN_VARIABLE, ranks.TORCHRUNS_SHUTDOWN_SECONDS))
    waited = 0.0
    for silence in _silences(_TICK_SECONDS, done):
        # A long call holds up the handler, so the signal may be as old as the last progress.
        waited = waited + _TICK_SECONDS if preemption.received() else silence
        if preemption.received() and waited >= allowed / 3:
            log.warning(
                f"Rank {distributed.rank()} is still stopping, and torchrun kills it {allowed} s "
                "after the signal, saved or not. To allow for slow steps and saves, start torchrun "
                f"with {ranks.SHUTDOWN_VARIABLE}={max(ranks.SHUTDOWN_SECONDS, 2 * allowed)}."
            )
            return
