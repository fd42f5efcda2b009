"""torchvision's steps that change colours, levels or sharpness."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from cltoolkit.augment.effects.base import Draws, Effect, Form, require
from cltoolkit.augment.effects.choices import at_times
from cltoolkit.augment.kernels import colour, filters, levels
from cltoolkit.augment.kernels.calls import EffectKernel, calls_of


def color_jitter(step: Any, form: Form) -> Effect:
    parts: list[tuple[EffectKernel, Sequence[float] | None]] = [
        (colour.brightness, step.brightness),
        (colour.contrast, step.contrast),
        (colour.saturation, step.saturation),
        (colour.hue_as_pillow if form.is_pil else colour.hue, step.hue),
    ]
    ranges = {kernel: ends for kernel, ends in parts if ends is not None}
    return partial(_jitter, ranges, form.rounding)


def _jitter(
    ranges: dict[EffectKernel, Sequence[float]], rounding: float, draws: Draws
) -> list[np.ndarray]:
    """Each sample gets its own factors, in its own order."""
    calls = [
        calls_of(kernel, len(draws), draws.uniform(*ends), rounding)
        for kernel, ends in ranges.items()
    ]
    if len(calls) < 2:
        return calls
    order = np.argsort([draws.uniform() for _ in calls], axis=0)
    return list(np.stack(calls)[order, np.arange(len(draws))])


def gaussian_blur(step: Any, form: Form) -> Effect:
    return partial(_blur, tuple(step.sigma), tuple(step.kernel_size))


def _blur(deviations: Sequence[float], size: Sequence[int], draws: Draws) -> list[np.ndarray]:
    return [calls_of(filters.blur, len(draws), draws.uniform(*deviations), *size)]


def grayscale(step: Any, form: Form) -> Effect:
    return _at_times(step, colour.saturation, 0)


def solarize(step: Any, form: Form) -> Effect:
    require(not form.is_float or step.threshold <= 1, "its threshold is above a float image's 1")
    threshold = round(step.threshold * form.levels_per_unit, 4)
    return _at_times(step, levels.solarize, min(max(threshold, 0), 256))


def invert(step: Any, form: Form) -> Effect:
    return _at_times(step, levels.solarize, 0)


def posterize(step: Any, form: Form) -> Effect:
    require(not form.is_float, "the image is float")
    require(step.bits in range(9), "its bits are not from 0 to 8")
    return _at_times(step, levels.posterize, step.bits)


def adjust_sharpness(step: Any, form: Form) -> Effect:
    require(step.sharpness_factor >= 0, "its factor is negative")
    return _at_times(step, filters.sharpness, step.sharpness_factor, form.rounding)


def autocontrast(step: Any, form: Form) -> Effect:
    return _at_times(step, levels.autocontrast)


def equalize(step: Any, form: Form) -> Effect:
    require(not form.is_float, "the image is float")
    return _at_times(step, levels.equalize)


def _at_times(step: Any, kernel: EffectKernel, *arguments: float) -> Effect:
    return partial(at_times, step.p, partial(_always, kernel, arguments))


def _always(kernel: EffectKernel, arguments: Sequence[float], draws: Draws) -> list[np.ndarray]:
    return [calls_of(kernel, len(draws), *arguments)]
