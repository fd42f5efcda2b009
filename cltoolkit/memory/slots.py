"""Which samples a buffer holds. Admission ignores the model, so ranks agree without talking."""

from dataclasses import dataclass, replace

import numpy as np

from cltoolkit.base.jit import inlined, kernel, mix

EXPERIENCE, POSITION, LABEL = range(3)  # the columns of `held`
_HELD, _OFFERED = range(2)  # the rows of `tally`
_FILLED, _OFFERS, _CLASSES = range(3)  # `totals`


@dataclass
class Slots:
    held: np.ndarray  # [capacity, 3]: each sample's experience, its position there, and its label
    tally: np.ndarray  # [2, classes]
    totals: np.ndarray
    balanced: bool
    key: int = 0

    @classmethod
    def empty(cls, capacity: int, balanced: bool) -> "Slots":
        held = np.full((capacity, 3), -1)
        return cls(held, np.zeros((2, 1), np.int64), np.zeros(3, np.int64), balanced)

    def __len__(self) -> int:
        return int(self.totals[_FILLED])

    def copy(self) -> "Slots":
        return replace(
            self, held=self.held.copy(), tally=self.tally.copy(), totals=self.totals.copy()
        )

    def make_room_for(self, label: int) -> None:
        if label >= self.tally.shape[1]:
            self.tally = np.pad(self.tally, ((0, 0), (0, label + 1 - self.tally.shape[1])))

    def offer(self, experience: int, positions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Offer samples in order. Returns the slot that each one has in the end, or -1."""
        state = self.held, self.tally, self.totals
        return _offer(*state, self.balanced, self.key, experience, positions, labels)

    def set(self, held: np.ndarray) -> None:
        self.held[: len(held)], self.held[len(held) :] = held, -1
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
    key: int,
    experience: int,
    positions: np.ndarray,
    labels: np.ndarray,
) -> np.ndarray:
    taken = np.empty(len(positions), np.int64)
    for row in range(len(positions)):
        label = labels[row]
        totals[_OFFERS] += 1
        totals[_CLASSES] += tally[_OFFERED, label] == 0
        tally[_OFFERED, label] += 1
        own_key = mix(key, totals[_OFFERS])
        if totals[_FILLED] < len(held):
            slot = totals[_FILLED]
            totals[_FILLED] += 1
        else:
            if balanced:
                slot = _balanced_slot(held, tally, totals[_CLASSES], label, own_key)
            else:  # Vitter's algorithm R
                slot = own_key % totals[_OFFERS]
            if slot >= len(held):
                taken[row] = -1
                continue
            tally[_HELD, held[slot, LABEL]] -= 1
        held[slot, EXPERIENCE], held[slot, POSITION], held[slot, LABEL] = (
            experience,
            positions[row],
            label,
        )
        tally[_HELD, label] += 1
        taken[row] = slot
    for row in range(len(positions)):
        if taken[row] >= 0 and held[taken[row], POSITION] != positions[row]:
            taken[row] = -1
    return taken


@inlined
def _balanced_slot(held: np.ndarray, tally: np.ndarray, classes: int, label: int, key: int) -> int:
    """Class-balancing reservoir sampling (Chrysakis and Moens 2020). Past the end is a refusal."""
    most = 0
    for count in tally[_HELD]:
        most = max(most, count)
    own, offered = tally[_HELD, label], tally[_OFFERED, label]
    if offered == 1 and most == 1:  # more classes than slots: a reservoir of classes
        return key % classes
    grows = own < most - 1
    if not grows and key % offered >= own:
        return len(held)
    attempt = 0
    while True:
        slot = mix(key, attempt) % len(held)
        if tally[_HELD, held[slot, LABEL]] == most if grows else held[slot, LABEL] == label:
            return slot
        attempt += 1
