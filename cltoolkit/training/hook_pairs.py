"""Keep `begin_evaluation` and `end_evaluation` in pairs, also where one evaluation holds another.

A hook may swap weights in for scoring, and swap them back at the end.
"""

from collections.abc import Iterable, Iterator, Sequence

from cltoolkit.strategies.base import Callback, overrides


class HookPairs:
    def __init__(self, owners: Sequence[Callback]) -> None:
        self._owners = owners
        self._begun: set[int] = set()  # by id: the owners that are between their two hooks

    def to_begin(self) -> list[Callback]:
        """For an evaluation that a hook or the user asks for. Those that only watch do not."""
        waiting = [owner for owner in self._owners if id(owner) not in self._begun]
        return [owner for owner in waiting if overrides(owner, "begin_evaluation")]

    def beginning(self, owners: Iterable[Callback]) -> Iterator[Callback]:
        for owner in owners:
            self._begun.add(id(owner))
            yield owner

    def ending(self, owners: Iterable[Callback]) -> Iterator[Callback]:
        """The last to begin ends first. Those that only watch follow, in their order."""
        owners = list(owners)
        begun = [owner for owner in owners if id(owner) in self._begun]
        for owner in [*reversed(begun), *(o for o in owners if id(o) not in self._begun)]:
            self._begun.add(id(owner))
            yield owner
            self._begun.discard(id(owner))

    def take_as_begun(self) -> None:
        """After a resume in the middle of an evaluation."""
        self._begun.update(map(id, self.to_begin()))

    def clear(self) -> None:
        self._begun.clear()
