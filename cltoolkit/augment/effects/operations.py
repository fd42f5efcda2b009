"""The operations from which policies such as RandAugment choose, by their usual names."""

import numpy as np

from cltoolkit.augment.effects.base import Draws
from cltoolkit.augment.effects.motions import Resampler, about_middle
from cltoolkit.augment.kernels import colour, filters, levels
from cltoolkit.augment.kernels.calls import calls_of, no_calls
from cltoolkit.augment.kernels.warp import Motion

BLENDS = {
    "Brightness": colour.brightness,
    "Color": colour.saturation,
    "Contrast": colour.contrast,
    "Sharpness": filters.sharpness,
}
_LEVELS = {
    "AutoContrast": levels.autocontrast,
    "Equalize": levels.equalize,
    "Invert": levels.solarize,  # its amount is 0
    "Posterize": levels.posterize,
    "Solarize": levels.solarize,
    "SolarizeAdd": levels.lighten_shadows,
}
MOTIONS = ("Rotate", "ShearX", "ShearY", "TranslateX", "TranslateY")


def operation(name: str, amounts: np.ndarray, painter: Resampler, draws: Draws) -> np.ndarray:
    """A call for each sample. An amount is a factor, a level, bits, degrees, a slope or pixels."""
    if name == "Identity":
        return no_calls(len(draws))
    if name in MOTIONS:
        return painter.calls(_motion(name, amounts, draws), len(draws))
    return calls_of((BLENDS | _LEVELS)[name], len(draws), amounts)


def _motion(name: str, amounts: np.ndarray, draws: Draws) -> Motion:
    if name == "Rotate":
        return about_middle(draws, angle=-amounts)
    if name == "TranslateX":
        return Motion(0, 0, shift_x=amounts)
    if name == "TranslateY":
        return Motion(0, 0, shift_y=amounts)
    degrees = np.degrees(np.arctan(amounts))
    return Motion(0, 0, shear_x=degrees) if name == "ShearX" else Motion(0, 0, shear_y=degrees)
