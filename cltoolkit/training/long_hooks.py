"""Stop a long hook soon after a signal.

A hook that is under way has changed the state in part, so no checkpoint can be written then. One is
written before a hook that may be long, where a resume would begin with that hook. A hook that is
cut short is called again.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from cltoolkit import distributed
from cltoolkit.base.console import say
from cltoolkit.base.errors import Interrupted
from cltoolkit.recording import preemption
from cltoolkit.training.checkpointer import Checkpointer

LONG_SECONDS = 1.0
# After a signal, a hook may go on for the first of these, and longer if training would be lost.
GRACE_SECONDS = 1.0
MAX_GRACE_SECONDS = 20.0
_GRACE_PER_LOST_SECOND = 1 / 30
_FORCE_SECONDS = 2.0  # after the grace, to reach a `poll`, where all ranks stop in step


class LongHooks:
    def __init__(self, checkpointer: Checkpointer) -> None:
        self._checkpointer = checkpointer
        self._is_long = {"end_experience": True}  # by name, as it was last time
        self._stopped: Interrupted | None = None

    def checkpoint_before(self, name: str) -> None:
        if self._is_long.get(name):
            self._checkpointer.before_long_work()

    @contextmanager
    def stoppable(self, name: str) -> Iterator[None]:
        """Run the hooks of this name in the block. Forcing them to end raises StopRequested."""
        if not self._checkpointer.is_enabled:
            yield
            return
        began = time.monotonic()
        with preemption.interrupting(self._grace + _FORCE_SECONDS):
            yield
            if self._stopped is not None:  # the hook has caught it
                raise self._stopped
            is_long = int(time.monotonic() - began > LONG_SECONDS)
            [is_long] = distributed.all_reduce_max_async([is_long], interruptible=True)()
        self._is_long[name] = bool(is_long)

    def poll(self) -> None:
        """Stop with no checkpoint if a signal is past its grace. All ranks call this together."""
        if self._checkpointer.is_enabled and (signal := preemption.overdue(self._grace)):
            self._stopped = stopped_unsaved(signal, self._checkpointer.saved_step)
            raise self._stopped

    @property
    def _grace(self) -> float:
        lost = self._checkpointer.unsaved_seconds
        return min(GRACE_SECONDS + lost * _GRACE_PER_LOST_SECOND, MAX_GRACE_SECONDS)


def stopped_unsaved(signal: int, saved_step: int) -> Interrupted:
    say(f"Stopped. Run the same command again to go on from step {saved_step}.")
    return Interrupted(signal, saved_step)
