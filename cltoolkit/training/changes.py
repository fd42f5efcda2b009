"""Say how a program differs from the one that wrote a checkpoint, and what that bears on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from cltoolkit.base.errors import InputError
from cltoolkit.recording.run_record import ACCEPT_CHANGES
from cltoolkit.recording.settings import Difference

_OF_ATTRIBUTES = re.compile(r"built\.(detail\.)?(strategy\.|callback_|code\.|argument\.|value\.)")
_OF_OPTIMIZER = re.compile(
    r"(built\.(detail\.)?)?(optimizer|scheduler)\b|seed$|train\.("
    r"schedule|warmup_steps|milestones|gamma|first|epochs|steps|tokens|batch_size|drop_last)\b"
)


@dataclass(frozen=True)
class Changes:
    """By the time that a checkpoint is loaded, each of the differences has been allowed."""

    stored_in: str  # for messages
    differences: Sequence[Difference] = ()
    allow_other_data: bool = False
    other_remedy: str = "choose another output"

    @property
    def affect_attributes(self) -> bool:
        """Whether the strategy or a callback may now start with other attributes."""
        return any(_OF_ATTRIBUTES.match(difference.key) for difference in self.differences)

    @property
    def affect_optimizer(self) -> bool:
        """Whether the saved rates and schedule no longer hold."""
        return any(_OF_OPTIMIZER.match(difference.key) for difference in self.differences)

    @property
    def optimizer_keys(self) -> set[str]:
        keys = (difference.key for difference in self.differences)
        return {key.rpartition(".")[2] for key in keys if key.startswith("built.optimizer.")}

    def data_error(self, experience: int, can_be_accepted: bool) -> InputError:
        accepting = f"To go on with the new data, {ACCEPT_CHANGES}."
        if not can_be_accepted:
            accepting = "The stream is shorter, or lacks samples that a replay buffer holds."
        return InputError(
            f"The data has changed since {self.stored_in} was written: the training or test "
            f"samples of experiences 0 to {experience} are not the same. Restore the data, or "
            f"{self.other_remedy}. {accepting}"
        )
