"""Say how a program differs from the one that wrote a checkpoint, and what that bears on."""

from collections.abc import Sequence
from dataclasses import dataclass

from cltoolkit.base.errors import InputError
from cltoolkit.recording.differences import Difference
from cltoolkit.recording.run_record import ACCEPT_CHANGES


@dataclass(frozen=True)
class Changes:
    """By the time that a checkpoint is loaded, each of the differences has been allowed."""

    stored_in: str  # for messages
    differences: Sequence[Difference] = ()
    allow_other_data: bool = False
    other_remedy: str = "choose another output"

    @property
    def affect_attributes(self) -> bool:
        return any(difference.affects_attributes for difference in self.differences)

    @property
    def affect_schedule(self) -> bool:
        return any(difference.affects_schedule for difference in self.differences)

    @property
    def optimizer_keys(self) -> set[str]:
        return {key for difference in self.differences for key in difference.optimizer_keys}

    def shorter_stream(self, experience: int) -> InputError:
        return InputError(
            f"The stream is shorter than that of {self.stored_in}, whose run has reached "
            f"experience {experience}. Give the longer stream, or {self.other_remedy}."
        )

    def data_error(self, experience: int, can_be_accepted: bool) -> InputError:
        accepting = f"To go on with the new data, {ACCEPT_CHANGES}."
        if not can_be_accepted:
            accepting = "The new data lacks samples that a replay buffer holds."
        return InputError(
            f"The data has changed since {self.stored_in} was written: the training or test "
            f"samples of experiences 0 to {experience} are not the same. Restore the data, or "
            f"{self.other_remedy}. {accepting}"
        )
