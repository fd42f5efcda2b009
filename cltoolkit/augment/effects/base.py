"""What effects are made from, and what they draw from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cltoolkit.base.jit import kernel, mix, uniform


class NotFusedError(Exception):
    """A step that the kernels cannot run with the same meaning. The message says why."""


def require(condition: bool, why: str) -> None:
    if not condition:
        raise NotFusedError(why)


@dataclass(frozen=True)
class Form:
    """How torchvision would hold the image at a step. The kernels always hold uint8."""

    is_pil: bool
    is_float: bool  # from 0 to 1

    @property
    def levels_per_unit(self) -> int:
        return 255 if self.is_float else 1

    @property
    def rounding(self) -> float:
        """Blends of uint8 pixels are cut off. Those of floats are not, so we round them."""
        return 0.5 if self.is_float else 0.0


@dataclass
class Draws:
    """Some samples. Each draw gives a number for each, from its key alone."""

    keys: np.ndarray
    heights: np.ndarray
    widths: np.ndarray
    made: int = 0

    def __len__(self) -> int:
        return len(self.keys)

    def uniform(self, low: float | np.ndarray = 0, high: float | np.ndarray = 1) -> np.ndarray:
        self.made += 1
        return low + (high - low) * _uniforms(self.keys, self.made)

    def below(self, count: int) -> np.ndarray:
        return self.uniform(0, count).astype(np.int64)

    def chance(self, probability: float | np.ndarray) -> np.ndarray:
        return self.uniform() < probability

    def sign(self) -> np.ndarray:
        return np.where(self.chance(0.5), -1.0, 1.0)

    def choice(self, weights: Sequence[float]) -> np.ndarray:
        bounds = np.cumsum(weights)
        return np.searchsorted(bounds[:-1], self.uniform(0, bounds[-1]), side="right")

    def branch(self, number: int) -> "Draws":
        """The same samples, with other draws."""
        return replace(self, keys=_mixed(self.keys, number), made=0)

    def take(self, rows: np.ndarray) -> "Draws":
        """Some of the samples. Their draws go on from here."""
        return Draws(self.keys[rows], self.heights[rows], self.widths[rows], self.made)


# Gives the calls that the samples get, in order. Each is [samples, CALL_LENGTH].
Effect = Callable[[Draws], list[np.ndarray]]


def only(chosen: np.ndarray, calls: list[np.ndarray]) -> list[np.ndarray]:
    """`calls`, for the `chosen` samples alone."""
    for call in calls:
        call[:, 0] *= chosen
    return calls


@kernel
def _uniforms(keys: np.ndarray, number: int) -> np.ndarray:
    numbers = np.empty(len(keys))
    for row in range(len(keys)):
        numbers[row] = uniform(keys[row], number)
    return numbers


@kernel
def _mixed(keys: np.ndarray, number: int) -> np.ndarray:
    mixed = np.empty(len(keys), np.int64)
    for row in range(len(keys)):
        mixed[row] = mix(keys[row], number)
    return mixed
