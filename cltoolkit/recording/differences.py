"""Say what a difference between two identities bears on.

The keys are those of a config, and below "built." those that `training/identity/` takes from the
run's objects. They are stored, so they keep their spelling.
"""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

BUILT = "built."
DETAIL = "built.detail."  # reports show no column for these
CODE = "built.detail.code."  # each is the digests of a function, or the members of a class
ARGUMENT = "built.detail.argument."  # what is inside an argument of a strategy or a callback
VALUE = "built.detail.value."  # an attribute, or a variable that users' code reads
FIRST_WEIGHTS = "built.detail.first_weights."

_CODE = re.compile(
    r"built\.(detail\.(code|argument|value|first_weights|strategy|model)\b"
    r"|(detail\.)?(callback|transform|eval_transform)|collate_fn|objective\.)"
    r"|callbacks$|train\.collate_fn$|benchmark\.(eval_)?transform$"
)
_ATTRIBUTES = re.compile(r"built\.(detail\.)?(strategy\.|callback_|code\.|argument\.|value\.)")
_SCHEDULE = re.compile(
    r"(built\.(detail\.)?)?(optimizer|scheduler)\b|built\.detail\.(code|value)\.scheduler\b"
    r"|seed$|train\.("
    r"schedule|warmup_steps|milestones|gamma|first|epochs|steps|tokens|batch_size|drop_last)\b"
)
_LENGTH = re.compile(r"benchmark\.(take|experiences|class_order)$|built\.detail\.model.*\.outputs$")
# What a checkpoint's state belongs to, and what its evaluations so far depend on.
_FIXED_PARTS = {
    "strategy": r"built\.strategy(\.method|\.penalty)*",
    "model": r"built\.(layers|model(\..*)?)",
    "optimizer": r"built\.optimizer",
    "objective": r"built\.(objective|detail\.score)",
    "evaluation": r"eval\.(on|every|every_steps)",
}
_MAX_NAMED = 8


class Difference(NamedTuple):
    key: str
    now: Any
    earlier: Any

    @property
    def can_be_accepted(self) -> bool:
        """Whether an edit to a program has made it, and no setting."""
        return bool(_CODE.match(self.key)) and not self.is_of_length

    @property
    def is_of_length(self) -> bool:
        """Whether a longer stream may have made it. Its data tells whether it begins alike."""
        return bool(_LENGTH.match(self.key))

    @property
    def affects_attributes(self) -> bool:
        """Whether the strategy or a callback may now start with other attributes."""
        return bool(_ATTRIBUTES.match(self.key))

    @property
    def affects_schedule(self) -> bool:
        """Whether the schedule of a phase that is under way no longer holds."""
        return bool(_SCHEDULE.match(self.key))

    @property
    def optimizer_keys(self) -> set[str]:
        """The settings of parameter groups for which the program's values now count."""
        if self.key == f"{DETAIL}optimizer.groups":
            return {"lr", "momentum", "betas", "weight_decay"}
        return {self.key.rpartition(".")[2]} if self.key.startswith("built.optimizer.") else set()

    @property
    def fixed_part(self) -> str | None:
        """The part that it makes another one, so that no checkpoint can be taken over."""
        part = next((p for p, keys in _FIXED_PARTS.items() if re.fullmatch(keys, self.key)), None)
        return None if part == "model" and self._is_of_dropout else part

    @property
    def _is_of_dropout(self) -> bool:
        """A layer is recorded as its class, then its weights' shapes or a dropout's probability."""
        now, earlier = self.now, self.earlier
        is_alike = isinstance(now, list) and now[:-1] == earlier[:-1]
        return is_alike and isinstance(now[-1], float | int)

    def __str__(self) -> str:
        name = re.sub(r"^built\.(detail\.((code|argument|value)\.)?)?", "", self.key)
        if self.key.startswith(CODE):
            return f"the code of {name} has changed"
        if self.key.startswith(FIRST_WEIGHTS):
            return f"{self.key.removeprefix(FIRST_WEIGHTS)} starts from other weights"
        now, earlier = json.dumps(self.now), json.dumps(self.earlier)
        if now.startswith('"#') and earlier.startswith('"#'):  # digests
            return f"{name} has changed"
        return f"{name} is {now}, and was {earlier}"


def worded(differences: Sequence[Difference]) -> str:
    """Name the most telling differences: the keys that the user wrote, before any detail."""

    def depth(difference: Difference) -> int:
        return difference.key.startswith(BUILT) + difference.key.startswith(DETAIL)

    least = min(map(depth, differences))
    return "; ".join([str(each) for each in differences if depth(each) == least][:_MAX_NAMED])
