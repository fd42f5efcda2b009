"""Decide when a checkpoint is written, and stop the run there after a signal."""

import time
from typing import NoReturn

import torch

from cltoolkit.base import heartbeat, run_files
from cltoolkit.base.console import say
from cltoolkit.base.errors import Interrupted
from cltoolkit.base.options import CheckpointOptions
from cltoolkit.checkpointing import serialization
from cltoolkit.checkpointing.callbacks import CallbackState
from cltoolkit.checkpointing.state import TrainState
from cltoolkit.recording import preemption
from cltoolkit.training.monitor import Monitor, diverged
from cltoolkit.training.optim.learner import Learner
from cltoolkit.training.position import Position
from cltoolkit.training.storage import Storage


class Checkpointer:
    """All ranks call each method together, and take the same decision."""

    def __init__(
        self,
        options: CheckpointOptions,
        storage: Storage,
        state: TrainState,
        position: Position,
        learner: Learner,
        callbacks: CallbackState,
        monitor: Monitor,
    ) -> None:
        self.is_enabled = storage.path is not None
        self._options = options
        self._storage = storage
        self._state = state
        self._position = position
        self._learner = learner
        self._callbacks = callbacks
        self._monitor = monitor
        self._flags = preemption.Flags()
        self.note_saved(position)

    def note_saved(self, position: Position) -> None:
        """Note that the newest checkpoint is at `position`."""
        self.saved_step = position.step
        self._saved_experience = max(position.experience, 0)
        self._saved_at = time.monotonic()

    @property
    def _has_unsaved_training(self) -> bool:
        position = self._position
        return (position.step, position.experience) > (self.saved_step, self._saved_experience)

    @property
    def unsaved_seconds(self) -> float:
        """The age of the newest checkpoint, or 0 if nothing has been trained since."""
        return time.monotonic() - self._saved_at if self._has_unsaved_training else 0.0

    def maybe_checkpoint(self) -> None:
        """Save if it is time to, and save and stop if a signal has come."""
        self._checkpoint_if_due()

    def after_step(self) -> None:
        every = self._options.every_steps
        self._checkpoint_if_due(is_due=every is not None and self._position.step % every == 0)

    def after_experience(self) -> None:
        is_kept = self._options.each_experience
        self._checkpoint_if_due(is_due=is_kept, is_boundary=True, is_kept=is_kept)

    def before_long_work(self) -> None:
        """Save what has been trained, before work during which no checkpoint can be written."""
        self._checkpoint_if_due(is_due=self._has_unsaved_training)

    def _checkpoint_if_due(
        self, is_due: bool = False, is_boundary: bool = False, is_kept: bool = False
    ) -> None:
        heartbeat.beat()
        if not self.is_enabled:
            return
        elapsed = time.monotonic() - self._saved_at
        is_time = elapsed >= 60 * self._options.every_minutes
        is_time = is_time or (self._options.background and self._storage.has_failed_save)
        may_save = elapsed >= self._options.min_seconds
        signal, *timers = self._flags.agree([preemption.received(), is_time, may_save])
        if signal:
            self.stop(signal, is_kept)
        if is_due or timers[0] or (is_boundary and timers[1]):
            self.save(is_kept)

    def stop(self, signal: int, is_kept: bool = False) -> NoReturn:
        """Save and leave, for a signal that all ranks have agreed on."""
        self.save(is_kept, waits=True)
        say(f"Saved at step {self.saved_step}. Run the same command again to go on.")
        raise Interrupted(signal, self.saved_step)

    def save(self, is_kept: bool = False, waits: bool = False) -> None:
        """Write a checkpoint.

        Args:
            is_kept: It is also the experience's own checkpoint, which is never deleted.
            waits: Return only once it is on disk, also with `checkpoint.background`.
        """
        if not self.is_enabled:
            return
        position = self._position
        self._flags.settle()
        self._monitor.log_training()
        if not self._learner.has_finite_weights():
            raise diverged(f"The weights are NaN or infinite at step {position.step}")
        kept = [run_files.kept_checkpoint_name(position.experience)] if is_kept else []
        names = [*kept, position.checkpoint_name]
        self._storage.save(names, self._state.state_dict(), may_lag=not waits)
        self.note_saved(position)

    def check_early(self) -> None:
        """Fail now for what cannot be saved, and not when a signal comes."""
        if self.is_enabled and self._position.experience < 2:
            self._callbacks.pack()
            weights = self._learner.model.state_dict().values()
            extras = [value for value in weights if not isinstance(value, torch.Tensor)]
            if extras:
                serialization.from_bytes(serialization.to_bytes(extras))
