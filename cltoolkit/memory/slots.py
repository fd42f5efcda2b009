"""Which samples a buffer holds. Admission ignores the model, so ranks agree without talking."""

from dataclasses import dataclass, replace

import numpy as np

from cltoolkit.base.jit import inlined, kernel, mix

EXPERIENCE, POSITION, LABEL = range(3)  # the columns of `held`
_HELD, _OFFERED = range(2)  # the rows of `tally`
_FILLED, _OFFERS, _CLASSES = range(3)  # `totals`
# A slot of a given class is found by probing at random, which takes as many tries as there are
# classes. With more than this, each class's slots are listed.
PROBED_CLASSES = 1024


@dataclass
class Slots:
    held: np.ndarray  # [capacity, 3]: each sample's experience, its position there, and its label
    tally: np.ndarray  # [2, classes]
    totals: np.ndarray
    balanced: bool
    key: int = 0
    written: list[np.ndarray] | None = None  # since the last `follow`, if it has a twin

    @classmethod
    def empty(cls, capacity: int, balanced: bool) -> "Slots":
        held = np.full((capacity, 3), -1)
        return cls(held, np.zeros((2, 1), np.int64), np.zeros(3, np.int64), balanced)

    def __len__(self) -> int:
        return int(self.totals[_FILLED])

    def twin(self) -> "Slots":
        """Return a copy that `follow` brings up to date, at the cost of the slots that differ."""
        self.written = []
        return replace(self, held=self.held.copy(), written=[])

    def follow(self, original: "Slots") -> None:
        assert self.written is not None and original.written is not None
        for slots in (*self.written, *original.written):
            self.held[slots] = original.held[slots]
        self.written.clear()
        original.written.clear()
        self.tally = original.tally.copy()
        self.totals = original.totals.copy()

    def make_room_for(self, label: int) -> None:
        if label >= self.tally.shape[1]:
            self.tally = np.pad(self.tally, ((0, 0), (0, label + 1 - self.tally.shape[1])))

    def offer(self, experience: int, positions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Offer samples in order. Returns the slot that each one has in the end, or -1."""
        taken = _offer(
            self.held,
            self.tally,
            self.totals,
            self.balanced,
            PROBED_CLASSES,
            self.key,
            experience,
            positions,
            labels,
        )
        if self.written is not None:
            self.written.append(taken[taken >= 0])
        return taken

    def set(self, held: np.ndarray) -> None:
        self.held[: len(held)] = held
        self.held[len(held) :] = -1
        self.totals[_FILLED] = len(held)
        self.tally[_HELD] = np.bincount(held[:, LABEL], minlength=self.tally.shape[1])

    def places(self, slots: np.ndarray, experience: int, earlier: int) -> np.ndarray:
        """Where `slots` are in a pool of `earlier` samples by slot, followed by `experience`."""
        held = self.held[slots]
        return np.where(held[:, EXPERIENCE] == experience, earlier + held[:, POSITION], slots)


@kernel
def _offer(
    held: np.ndarray,
    tally: np.ndarray,
    totals: np.ndarray,
    balanced: bool,
    probed_classes: int,
    key: int,
    experience: int,
    positions: np.ndarray,
    labels: np.ndarray,
) -> np.ndarray:
    taken = np.empty(len(positions), np.int64)
    most, largest_classes = _largest(tally)
    is_listed = False
    first = following = np.empty(0, np.int64)
    for row in range(len(positions)):
        label = labels[row]
        totals[_OFFERS] += 1
        totals[_CLASSES] += tally[_OFFERED, label] == 0
        tally[_OFFERED, label] += 1
        own_key = mix(key, totals[_OFFERS])
        own = tally[_HELD, label]
        offered = tally[_OFFERED, label]
        # The balanced policy is class-balancing reservoir sampling (Chrysakis and Moens 2020).
        if totals[_FILLED] < len(held):
            slot = totals[_FILLED]
        elif not balanced:  # Vitter's algorithm R
            slot = own_key % totals[_OFFERS]
        elif offered == 1 and most == 1:  # more classes than slots: a reservoir of classes
            slot = own_key % totals[_CLASSES]
        elif own < most - 1:
            slot = _probe(held, tally, own_key, -1, most)
        elif own_key % offered >= own:
            slot = len(held)
        elif totals[_CLASSES] <= probed_classes:
            slot = _probe(held, tally, own_key, label, -1)
        else:
            if not is_listed:
                first, following = _lists(held, tally.shape[1])
                is_listed = True
            slot = first[label]
            for _ in range(own_key % offered):
                slot = following[slot]
        taken[row] = slot if slot < len(held) else -1
        if slot >= len(held):
            continue
        evicted = held[slot, LABEL] if slot < totals[_FILLED] else -1
        held[slot, EXPERIENCE] = experience
        held[slot, POSITION] = positions[row]
        held[slot, LABEL] = label
        if evicted == label:
            continue
        if evicted < 0:
            totals[_FILLED] += 1
        else:
            largest_classes -= tally[_HELD, evicted] == most
            tally[_HELD, evicted] -= 1
            if is_listed:
                _relist(first, following, slot, evicted, label)
        tally[_HELD, label] += 1
        if own == most:
            most += 1
            largest_classes = 0
        largest_classes += own + 1 == most
        if largest_classes == 0 and balanced:
            most, largest_classes = _largest(tally)
    for row in range(len(positions)):
        if taken[row] >= 0 and held[taken[row], POSITION] != positions[row]:
            taken[row] = -1
    return taken


@inlined
def _largest(tally: np.ndarray) -> tuple[int, int]:
    """The most samples that a class has in the buffer, and how many classes have so many."""
    most = 0
    classes = 0
    for count in tally[_HELD]:
        if count > most:
            most = count
            classes = 0
        classes += count == most
    return most, classes


@inlined
def _probe(held: np.ndarray, tally: np.ndarray, key: int, label: int, class_size: int) -> int:
    """A random slot that holds `label`, or a class of `class_size` samples."""
    attempt = 0
    while True:
        slot = mix(key, attempt) % len(held)
        if held[slot, LABEL] == label or tally[_HELD, held[slot, LABEL]] == class_size:
            return slot
        attempt += 1


@inlined
def _lists(held: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Each class's slots in order: its first, and the one that follows each. -1 ends a list."""
    first = np.empty(classes, np.int64)
    following = np.empty(len(held), np.int64)
    for label in range(classes):
        first[label] = -1
    for slot in range(len(held) - 1, -1, -1):
        following[slot] = first[held[slot, LABEL]]
        first[held[slot, LABEL]] = slot
    return first, following


@inlined
def _relist(first: np.ndarray, following: np.ndarray, slot: int, old: int, new: int) -> None:
    """Move `slot` from the list of the class `old` to that of `new`."""
    before = _slot_before(first, following, slot, old)
    if before < 0:
        first[old] = following[slot]
    else:
        following[before] = following[slot]
    before = _slot_before(first, following, slot, new)
    if before < 0:
        following[slot] = first[new]
        first[new] = slot
    else:
        following[slot] = following[before]
        following[before] = slot


@inlined
def _slot_before(first: np.ndarray, following: np.ndarray, slot: int, label: int) -> int:
    before = -1
    member = first[label]
    while 0 <= member < slot:
        before = member
        member = following[member]
    return before
