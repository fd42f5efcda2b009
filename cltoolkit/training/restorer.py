"""Bring a new run to where a checkpoint was written.

First the checkpoint is adapted to what has changed in the program. Then the stream is walked
without training: the strategy adapts the model for each experience again, and the buffers take
their samples back. Only then is the state loaded.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from cltoolkit.base import migrations
from cltoolkit.base.errors import InputError
from cltoolkit.checkpointing import final_weights
from cltoolkit.checkpointing.callbacks import CallbackState
from cltoolkit.checkpointing.state import State, TrainState
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.user_code.seeding import seeded
from cltoolkit.strategies.base import Callback
from cltoolkit.training.batches.buffers import Buffers
from cltoolkit.training.changes import Changes
from cltoolkit.training.checkpointer import Checkpointer
from cltoolkit.training.eval.cached_passes import Pause
from cltoolkit.training.eval.evaluator import Evaluator
from cltoolkit.training.eval.history import EvaluationHistory
from cltoolkit.training.experiences import Experiences
from cltoolkit.training.hooks import Hooks
from cltoolkit.training.optim.learner import Learner, adapt_state
from cltoolkit.training.optim.schedules import Schedules, settings_before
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
        position = self.state.state_of(self.position, checkpoint)
        earlier_check = migrations.take_data_check(position)
        saved = Position(**position)
        self.checkpointer.note_saved(saved)
        newcomers = self._adapt(checkpoint, changes)

        owners = self.state.state_of(self.callbacks, checkpoint)
        self.callbacks.load_buffers(owners)
        reached = self._walk_to(
            saved, changes, earlier_check, self.callbacks.replay_numbers(owners)
        )
        self.buffers.assemble()
        self.state.load_state_dict(checkpoint)
        if reached is None:
            return False

        item, has_other_data = reached
        has_other_keys = earlier_check is not None and item.experience.validation is not None
        if has_other_data or has_other_keys or changes.differences:
            self.position.forget_plan()
        self.position.contents = item.contents
        if saved.stage == "done" and self.experiences.has_next():
            with seeded(0):
                self.evaluator.reopen_after(item.experience, self.poll)
        elif saved.stage != "done" and newcomers:
            with seeded(0):
                self.hooks.join_experience(newcomers)
        return has_other_data

    def _adapt(self, checkpoint: State, changes: Changes) -> list[Callback]:
        """Change a checkpoint to suit this program. Returns the callbacks that it does not have."""
        state_of = partial(self.state.state_of, checkpoint=checkpoint)
        newcomers = self.callbacks.fit_to_this_run(
            state_of(self.callbacks), changes.affect_attributes
        )
        with seeded(0):
            self.evaluator.complete_untrained_scores(state_of(self.history), self.poll)
        if changes.affect_schedule:  # a new one joins the phase, as if it had applied throughout
            unscheduled = settings_before(state_of(self.schedules))
            adapt_state(state_of(self.learner), unscheduled, changes.optimizer_keys)
            self.state.replace(self.schedules, checkpoint, None)
        return newcomers

    def restore_weights(self, results: State, weights: dict[str, Any], changes: Changes) -> None:
        """Load a finished run whose checkpoints are gone."""
        last = results["experiences"] - 1
        saved = Position(last, step=results["steps"], contents=results.get("contents", 0))
        self.checkpointer.note_saved(saved)
        self._walk_to(saved, changes, migrations.take_data_check(dict(results)), lambda _: None)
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
        self,
        saved: Position,
        changes: Changes,
        earlier_check: Callable[[Sequence[Dataset]], bool] | None,
        set_numbers: Callable[[int], None],
    ) -> tuple[StreamItem, bool] | None:
        """Pass over the experiences that have been trained.

        Returns:
            The last that has begun, if any has, and whether the data up to there has changed.
        """
        self.experiences.start(saved)
        if saved.experience < 0:
            return None
        for item in self.experiences:
            experience = item.experience
            is_current = experience.index == saved.experience
            is_same = item.contents == saved.contents
            if earlier_check is not None:
                is_same = earlier_check(item.new_data)
            if is_current and not (is_same or changes.allow_other_data):
                raise changes.data_error(saved.experience, can_be_accepted=True)
            if not self.buffers.fit(experience):
                raise changes.data_error(saved.experience, can_be_accepted=False)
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
                return item, not is_same
        raise changes.shorter_stream(saved.experience)
