"""timm's RandAugment, as `create_transform(auto_augment="rand-m9-mstd0.5-inc1")` makes it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from cltoolkit.augment.effects.base import Draws, Effect, Form, require
from cltoolkit.augment.effects.motions import Resampler
from cltoolkit.augment.effects.operations import BLENDS, operation
from cltoolkit.augment.kernels.calls import no_calls

_FULL_MAGNITUDE = 10

# An operation's amount, from its strength (1 at full magnitude), and the samples.
_AMOUNTS: dict[str, Callable[[np.ndarray, Draws], np.ndarray]] = {
    **dict.fromkeys(["AutoContrast", "Equalize", "Invert"], lambda strength, _: 0 * strength),
    **dict.fromkeys(BLENDS, lambda strength, _: 0.1 + 1.8 * strength),
    **dict.fromkeys(
        [f"{name}Increasing" for name in BLENDS],
        lambda strength, draws: np.maximum(1 + 0.9 * strength * draws.sign(), 0.1),
    ),
    "Posterize": lambda strength, _: np.floor(4 * strength),
    "PosterizeIncreasing": lambda strength, _: 4 - np.floor(4 * strength),
    "Solarize": lambda strength, _: np.floor(256 * strength),
    "SolarizeIncreasing": lambda strength, _: 256 - np.floor(256 * strength),
    "SolarizeAdd": lambda strength, _: np.minimum(np.floor(110 * strength), 128),
    "Rotate": lambda strength, draws: 30 * strength * draws.sign(),
    "ShearX": lambda strength, draws: 0.3 * strength * draws.sign(),
    "ShearY": lambda strength, draws: 0.3 * strength * draws.sign(),
    "TranslateXRel": lambda strength, draws: strength * draws.widths * draws.sign(),
    "TranslateYRel": lambda strength, draws: strength * draws.heights * draws.sign(),
}


class _Operation(NamedTuple):
    name: str
    probability: float
    magnitude: float
    deviation: float  # of the magnitude; if infinite, that is uniform from 0
    largest: float
    shift_share: float
    painters: list[Resampler]  # one is chosen at random

    def calls(self, draws: Draws) -> np.ndarray:
        if math.isinf(self.deviation):
            magnitudes = draws.uniform(0, self.magnitude)
        else:
            magnitudes = self.magnitude + self.deviation * ndtri(draws.uniform(2.0**-53))
        amounts = _AMOUNTS[self.name](magnitudes.clip(0, self.largest) / _FULL_MAGNITUDE, draws)
        if self.name.endswith("Rel"):
            amounts *= self.shift_share
        name = self.name.removesuffix("Increasing").removesuffix("Rel")
        painted = np.stack([operation(name, amounts, painter, draws) for painter in self.painters])
        calls = painted[draws.below(len(self.painters)), np.arange(len(draws))]
        calls[:, 0] *= draws.chance(self.probability)  # an address of 0 is no call
        return calls


def rand_augment(step: Any, form: Form) -> Effect:
    require(form.is_pil, "the image is a tensor")
    require(step.choice_weights is None, "its operations have weights")
    return partial(_layers, [_translated(own, form) for own in step.ops], step.num_layers)


def _translated(own: Any, form: Form) -> _Operation:
    require(getattr(own, "name", None) in _AMOUNTS, f"it holds {getattr(own, 'name', own)}")
    resample = own.kwargs["resample"]
    filters = resample if isinstance(resample, list | tuple) else [resample]
    return _Operation(
        name=own.name,
        probability=own.prob,
        magnitude=own.magnitude,
        deviation=max(own.magnitude_std, 0),
        largest=own.magnitude_max or _FULL_MAGNITUDE,
        shift_share=own.hparams.get("translate_pct", 0.45),
        painters=[Resampler.of(kind, own.kwargs["fillcolor"], form) for kind in filters],
    )


def _layers(operations: list[_Operation], count: int, draws: Draws) -> list[np.ndarray]:
    layers = []
    for _ in range(count):
        numbers = draws.below(len(operations))
        own_draws = draws.branch(-draws.made - 1)
        calls = no_calls(len(draws))
        for number, own in enumerate(operations):
            rows = np.flatnonzero(numbers == number)
            calls[rows] = own.calls(own_draws.take(rows))
        layers.append(calls)
    return layers
