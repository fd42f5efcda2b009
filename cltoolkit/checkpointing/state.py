"""Hold a run's stateful parts in one ordered dict, and save and load them."""

from collections.abc import Mapping
from typing import Any, Protocol

State = dict[str, Any]


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


class TrainState:
    """Each part has its own key in a checkpoint. A part may rely on those loaded before it."""

    def __init__(self, parts: Mapping[str, Stateful]) -> None:
        self._parts = parts

    def state_dict(self) -> State:
        """All ranks call this, and rank 0 gets the whole state. It refers to the live tensors."""
        return {key: part.state_dict() for key, part in self._parts.items()}

    def load_state_dict(self, checkpoint: State) -> None:
        for key, part in self._parts.items():
            part.load_state_dict(checkpoint[key])

    def state_of(self, part: Stateful, checkpoint: State) -> Any:
        """Return what `checkpoint` holds of one part."""
        return checkpoint[self._key_of(part)]

    def replace(self, part: Stateful, checkpoint: State, state: Any) -> None:
        checkpoint[self._key_of(part)] = state

    def _key_of(self, part: Stateful) -> str:
        return next(key for key, own in self._parts.items() if own is part)
