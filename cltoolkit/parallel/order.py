"""Refuses ranks that take different ways through a model, before their collectives can meet."""

import itertools
from collections.abc import Hashable
from datetime import timedelta

import torch.distributed as dist

from cltoolkit import distributed
from cltoolkit.base.errors import InputError

# A rank waits this long for the others to take the same new way, before it concludes that they
# have taken the old one.
MEETING_TIMEOUT = timedelta(minutes=5)

_orders = itertools.count()


class CallOrder:
    """All ranks have made the same calls so far, so all expect the same one next.

    Only a rank that departs from that asks the others, and a model that always runs alike costs no
    communication.
    """

    def __init__(self, rule: str, remedy: str) -> None:
        self._rule = rule
        self._remedy = remedy
        self._prefix = f"cltoolkit/order/{next(_orders)}"
        self._last_two = "", ""
        self._expected: dict[Hashable, str] = {}
        self._events = 0
        self._meetings = 0

    def note(self, event: str, place: Hashable = None) -> None:
        """`event` is what this rank is about to do, such as "calls experts.2".

        It is expected again at the same `place`, which by default is the two events before it.
        """
        place = self._last_two if place is None else place
        self._events += 1
        if self._expected.get(place) != event:
            # Where nothing is expected yet, every rank comes to ask, however late.
            self._meet(event, MEETING_TIMEOUT if place in self._expected else distributed.TIMEOUT)
            self._expected[place] = event
        self._last_two = self._last_two[1], event

    def _meet(self, event: str, timeout: timedelta) -> None:
        self._meetings += 1
        store = dist.PrefixStore(self._prefix, distributed.group_store())
        own = f"{self._events} {event}"
        first = store.compare_set(f"{self._meetings}/event", "", own).decode()
        if first != own:
            store.set(f"{self._meetings}/outcome", own)
            raise self._refusal(event, first)
        if store.add(f"{self._meetings}/ranks", 1) == distributed.world_size():
            store.set(f"{self._meetings}/outcome", own)
            for name in ("event", "ranks", "outcome"):
                store.delete_key(f"{self._meetings - 1}/{name}")
        try:
            store.wait([f"{self._meetings}/outcome"], timeout)
        except RuntimeError:  # each kind of store has its own
            raise self._refusal(event, "0 does not, or is minutes late") from None
        if (other := store.get(f"{self._meetings}/outcome").decode()) != own:
            raise self._refusal(event, other)

    def _refusal(self, event: str, other: str) -> InputError:
        found = f"Rank {distributed.rank()} {event} where another {other.partition(' ')[2]}."
        return InputError(f"{self._rule} {found} {self._remedy}")
