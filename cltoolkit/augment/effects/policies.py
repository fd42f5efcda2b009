"""torchvision's AutoAugment, RandAugment and TrivialAugmentWide.

The operations, their magnitudes and AutoAugment's policies are read from the step itself.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cltoolkit.augment.effects.base import Draws, Effect, Form, require
from cltoolkit.augment.effects.motions import Resampler
from cltoolkit.augment.effects.operations import BLENDS, operation
from cltoolkit.augment.kernels.calls import no_calls

_AUTO_AUGMENT_BINS = 10
_SIDE = 2**20  # magnitudes are read for an image of this size, and shifts are scaled from it
_SKIPPED = -1  # in place of an operation's number


class _Space(NamedTuple):
    names: list[str]
    magnitudes: np.ndarray  # [operations, bins]
    is_signed: np.ndarray  # [operations]
    shifts_by_share: bool  # of the image's side; or else by pixels
    painter: Resampler

    def calls(self, numbers: np.ndarray, bins: np.ndarray | int, draws: Draws) -> np.ndarray:
        """One operation for each sample, by its number, with a random sign if it takes one."""
        signs = np.where(self.is_signed[numbers], draws.sign(), 1)
        magnitudes = self.magnitudes[numbers, bins] * signs
        calls = no_calls(len(draws))
        for number, name in enumerate(self.names):
            rows = np.flatnonzero(numbers == number)
            own = draws.take(rows)
            amounts = self._amounts(name, magnitudes[rows], own)
            calls[rows] = operation(name, amounts, self.painter, own)
        return calls

    def _amounts(self, name: str, magnitudes: np.ndarray, draws: Draws) -> np.ndarray:
        if name.startswith("Translate"):
            sides = draws.widths if name == "TranslateX" else draws.heights
            return np.trunc(magnitudes * sides / _SIDE if self.shifts_by_share else magnitudes)
        return 1 + magnitudes if name in BLENDS else magnitudes


def _space_of(step: Any, form: Form, bins: int, shifts_by_share: bool) -> _Space:
    require(not form.is_float, "the image is float")
    if hasattr(step, "_AUGMENTATION_SPACE"):  # v2's
        found = {
            name: (magnitudes_for(bins, _SIDE, _SIDE), is_signed)
            for name, (magnitudes_for, is_signed) in step._AUGMENTATION_SPACE.items()
        }
        found["Solarize"] = 255 * found["Solarize"][0].double(), False
    else:
        arguments = (bins, (_SIDE, _SIDE)) if shifts_by_share else (bins,)
        found = step._augmentation_space(*arguments)
    magnitudes = [np.zeros(bins) + (0 if own is None else own.numpy()) for own, _ in found.values()]
    return _Space(
        names=list(found),
        magnitudes=np.array(magnitudes),
        is_signed=np.array([is_signed for _, is_signed in found.values()]),
        shifts_by_share=shifts_by_share,
        painter=Resampler.of(step.interpolation, step.fill, form),
    )


class _Turn(NamedTuple):
    """The first or the second operation of each of AutoAugment's sub-policies."""

    numbers: np.ndarray
    probabilities: np.ndarray
    bins: np.ndarray


def auto_augment(step: Any, form: Form) -> Effect:
    space = _space_of(step, form, _AUTO_AUGMENT_BINS, shifts_by_share=True)
    policies = step._policies if hasattr(step, "_policies") else step.policies
    turns = [
        _Turn(
            numbers=np.array([space.names.index(name) for name, _, _ in entries]),
            probabilities=np.array([probability for _, probability, _ in entries]),
            bins=np.array([own_bin or 0 for _, _, own_bin in entries]),
        )
        for entries in zip(*policies, strict=True)
    ]
    return partial(_by_policy, space, turns)


def _by_policy(space: _Space, turns: list[_Turn], draws: Draws) -> list[np.ndarray]:
    policy = draws.below(len(turns[0].numbers))
    calls = []
    for turn in turns:
        numbers = np.where(draws.chance(turn.probabilities[policy]), turn.numbers[policy], _SKIPPED)
        calls.append(space.calls(numbers, turn.bins[policy], draws))
    return calls


def rand_augment(step: Any, form: Form) -> Effect:
    bins = step.num_magnitude_bins
    require(step.magnitude in range(bins), "its magnitude is not one of its bins")
    space = _space_of(step, form, bins, shifts_by_share=True)
    return partial(_at_one_magnitude, space, step.num_ops, step.magnitude)


def _at_one_magnitude(space: _Space, count: int, magnitude: int, draws: Draws) -> list[np.ndarray]:
    return [space.calls(draws.below(len(space.names)), magnitude, draws) for _ in range(count)]


def trivial_augment(step: Any, form: Form) -> Effect:
    space = _space_of(step, form, step.num_magnitude_bins, shifts_by_share=False)
    return partial(_at_any_magnitude, space)


def _at_any_magnitude(space: _Space, draws: Draws) -> list[np.ndarray]:
    operations, bins = space.magnitudes.shape
    return [space.calls(draws.below(operations), draws.below(bins), draws)]
