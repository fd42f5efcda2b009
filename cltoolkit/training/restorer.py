"""Bring a new run to where a checkpoint was written.

It walks the stream without training, and lets the strategy adapt the model for each experience
again. The buffers take their samples back on the way. Only then is the state loaded.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cltoolkit.base.errors import InputError
from cltoolkit.checkpointing import final_weights
from cltoolkit.checkpointing.callbacks import CallbackState
from cltoolkit.checkpointing.state import State, TrainState
from cltoolkit.data.user_code.seeding import seeded
from cltoolkit.training.batches.buffers import Buffers
from cltoolkit.training.changes import Changes
from cltoolkit.training.checkpointer import Checkpointer
from cltoolkit.training.eval.cached_passes import Pause
from cltoolkit.training.eval.evaluator import Evaluator
from cltoolkit.training.eval.history import EvaluationHistory
from cltoolkit.training.experiences import Experiences
from cltoolkit.training.hooks import Hooks
from cltoolkit.training.optim.learner import Learner
from cltoolkit.training.optim.schedules import Schedules
from cltoolkit.training.position import Position
from cltoolkit.training.stream import StreamItem


@dataclass(frozen=True)
class Restorer:
    state: TrainState
    experiences: Experiences
    position: Position
    history: EvaluationHistory
    callbacks: CallbackState
    buffers: Buffers
    learner: Learner
    schedules: Schedules
    hooks: Hooks
    evaluator: Evaluator
    checkpointer: Checkpointer
    poll: Pause

    def restore(self, checkpoint: State, changes: Changes) -> bool:
        """Load a checkpoint into a program that has these changes. Returns whether its data has."""
        saved = Position(**self.state.state_of(self.position, checkpoint))
        self.checkpointer.note_saved(saved)
        owners = self.state.state_of(self.callbacks, checkpoint)
        newcomers = self.callbacks.fit_to_this_run(owners, changes.affect_attributes)
        with seeded(0):
            history = self.state.state_of(self.history, checkpoint)
            self.evaluator.complete_untrained_scores(history, self.poll)
        self.callbacks.load_buffers(owners)
        item = self._walk_to(saved, changes, self.callbacks.replay_numbers(owners))
        self.buffers.assemble()
        if changes.affect_optimizer:
            self.learner.keep_own_groups(changes.optimizer_keys)
        self.state.load_state_dict(checkpoint)
        if changes.affect_optimizer:
            self.schedules.forget_saved()
        if item is None:
            return False
        has_other_data = not saved.has_data_of(item)
        if has_other_data or changes.differences:
            self.position.forget_plan()
        self.position.take_keys_of(item)
        with seeded(0):
            if saved.stage == "done":
                self.evaluator.reopen_after(item.experience, self.poll)
            elif newcomers:
                self.hooks.join_experience(newcomers)
        return has_other_data

    def require_same_metrics(self) -> None:
        self.evaluator.require_same_metrics()

    def restore_weights(self, results: State, weights: dict[str, Any], changes: Changes) -> None:
        """Load a finished run whose checkpoints are gone."""
        keys = {key: results[key] for key in ("contents", "legacy_data") if key in results}
        saved = Position(results["experiences"] - 1, step=results["steps"], **keys)
        self.checkpointer.note_saved(saved)
        self._walk_to(saved, changes, lambda experience: None)
        try:
            final_weights.load(self.learner.model, weights)
        except RuntimeError as error:
            raise InputError(
                "The run's last checkpoint is gone, and model.pt alone does not fit the model "
                f"that the program makes. Restore the checkpoint. {error}"
            ) from None
        self.learner.follow()
        self.position.load_state_dict(saved.state_dict())

    def _walk_to(
        self, saved: Position, changes: Changes, set_numbers: Callable[[int], None]
    ) -> StreamItem | None:
        """Pass over the experiences that have been trained, and return the last that has begun."""
        self.experiences.start(saved)
        if saved.experience < 0:
            return None
        for item in self.experiences:
            experience = item.experience
            is_current = experience.index == saved.experience
            if is_current and not (changes.allow_other_data or saved.has_data_of(item)):
                raise changes.data_error(saved.experience, can_be_accepted=True)
            if not self.buffers.fit(experience):
                break
            self.learner.grow_heads(experience.index)
            if self.hooks.adapts:
                set_numbers(experience.index)
                with seeded(0):
                    self.hooks.adapt_model()
            if is_current and saved.stage == "train":
                self.buffers.begin(experience)
            else:
                self.buffers.recover(experience)
            if is_current:
                if saved.stage != "done":
                    self.experiences.put_back(item)
                return item
        raise changes.data_error(saved.experience, can_be_accepted=False)
