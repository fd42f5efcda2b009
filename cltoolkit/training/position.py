"""Track how far a run is."""

from dataclasses import asdict, dataclass
from typing import Any

from cltoolkit.base import run_files
from cltoolkit.base.errors import InputError
from cltoolkit.training.stream import StreamItem

MAX_PHASES = 1000


@dataclass
class Position:
    """How far the run is. With the seed, it decides every batch to come."""

    experience: int = -1
    stage: str = "done"  # of that experience: "train", "evaluate" or "done"
    phase: int = 0
    epoch: int = 0
    phase_step: int = 0
    is_ending: bool = False  # a hook has ended the phase early
    step: int = 0
    contents: int = 0  # a key of all data up to here
    plan: int | None = None  # a key of the phase that is under way
    order: int | None = None  # a key of the order in which that phase takes its first group
    first_step: int = -1  # of this experience

    @property
    def checkpoint_name(self) -> str:
        is_stepless = self.step == self.first_step
        return run_files.checkpoint_name(self.step, self.experience if is_stepless else None)

    def begin_experience(self, item: StreamItem) -> None:
        self.experience = item.experience.index
        self.stage = "train"
        self.phase = 0
        self.first_step = self.step
        self.contents = item.contents

    def forget_plan(self) -> None:
        """Let the phase that is under way go on with other groups, epochs or data."""
        self.plan = None

    def begin_phase(self, plan: int, order: int | None, epoch_steps: int) -> None:
        """Enter a phase, or the rest of one. `order` is None if a count of steps bounds it."""
        if self.plan is None and self.phase_step:
            self._fit_to(order, max(epoch_steps, 1))
        if self.plan not in (None, plan):
            raise InputError(
                f"Phase {self.phase} of experience {self.experience} does not have the groups, "
                "epochs or validation data that it had when the run stopped. Restore them, and let "
                "groups and training_phase depend only on the context and on saved attributes."
            )
        self.plan = plan
        self.order = order

    def _fit_to(self, order: int | None, epoch_steps: int) -> None:
        """Keep the step in a phase that has changed. If its order has, begin the epoch again."""
        if None not in (order, self.order) and order != self.order:
            self.phase_step = self.epoch * epoch_steps
        elif not 0 <= self.phase_step - self.epoch * epoch_steps <= epoch_steps:
            self.epoch = self.phase_step // epoch_steps

    def next_step(self) -> None:
        self.step += 1
        self.phase_step += 1

    def next_epoch(self) -> None:
        self.epoch += 1

    def end_phase_early(self) -> None:
        self.is_ending = True

    def next_phase(self) -> None:
        self.phase += 1
        self.epoch = 0
        self.phase_step = 0
        self.is_ending = False
        self.plan = self.order = None
        if self.phase > MAX_PHASES:
            raise InputError(
                f"An experience has had {MAX_PHASES} phases, which is the limit. Let "
                "training_phase return None after the last one."
            )

    def end_training(self) -> None:
        self.stage = "evaluate"

    def end_experience(self) -> None:
        self.stage = "done"

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
