"""Effects that are made of others."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from cltoolkit.augment.effects.base import Draws, Effect, Form, only

Translate = Callable[[Any, Form], Effect]


def in_turn(effects: Sequence[Effect], draws: Draws) -> list[np.ndarray]:
    return [call for effect in effects for call in effect(draws)]


def at_times(probability: float, effect: Effect, draws: Draws) -> list[np.ndarray]:
    return only(draws.chance(probability), effect(draws))


def random_apply(translate: Translate, step: Any, form: Form) -> Effect:
    effects = [translate(inner, form) for inner in step.transforms]
    return partial(at_times, step.p, partial(in_turn, effects))


def random_choice(translate: Translate, step: Any, form: Form) -> Effect:
    effects = [translate(inner, form) for inner in step.transforms]
    return partial(_one_of, effects, step.p or [1] * len(effects))


def _one_of(effects: Sequence[Effect], weights: Sequence[float], draws: Draws) -> list[np.ndarray]:
    chosen = draws.choice(weights)
    return [
        call
        for place, effect in enumerate(effects)
        for call in only(chosen == place, effect(draws))
    ]
