"""The effects that mix a pixel with a grey, or turn its hue."""

import numpy as np

from cltoolkit.augment.kernels.calls import arguments_at, as_byte, blend, image_of, values_of
from cltoolkit.base.jit import inlined

# Narrow types, so that a vector register holds many pixels.
Level = np.int32
Real = np.float32

_HALF = np.float32(0.5)
_ONE = np.float32(1)
_TOP_LEVEL = np.float32(255)
_RED, _GREEN, _BLUE = np.array([0.299, 0.587, 0.114], np.float32)


@inlined
def _grey(values: np.ndarray, pixel: int) -> Level:
    red = _RED * np.float32(values[3 * pixel])
    green = _GREEN * np.float32(values[3 * pixel + 1])
    blue = _BLUE * np.float32(values[3 * pixel + 2])
    return np.int32(red + green + blue + _HALF)


@inlined
def _blend_all(values: np.ndarray, base: float, arguments: int) -> None:
    factor, rounding = arguments_at(arguments)[:2]
    for place in range(len(values)):
        values[place] = blend(base, values[place], factor, rounding)


def brightness(sample: int, arguments: int) -> None:
    """Arguments: the factor, and what to add before the result is cut off."""
    _blend_all(values_of(image_of(sample)), 0, arguments)


def contrast(sample: int, arguments: int) -> None:
    """Arguments: as for `brightness`."""
    image = image_of(sample)
    values = values_of(image)
    area = image.shape[0] * image.shape[1]
    total = 0
    if image.shape[2] == 1:
        for pixel in range(area):
            total += values[pixel]
    else:
        for pixel in range(area):
            total += _grey(values, pixel)
    _blend_all(values, round(total / area), arguments)


def saturation(sample: int, arguments: int) -> None:
    """Arguments: as for `brightness`. A factor of 0 makes the image grey."""
    image = image_of(sample)
    if image.shape[2] == 1:
        return
    values = values_of(image)
    factor, rounding = arguments_at(arguments)[:2]
    for pixel in range(len(values) // 3):
        grey = _grey(values, pixel)
        for channel in range(3):
            values[3 * pixel + channel] = blend(grey, values[3 * pixel + channel], factor, rounding)


def hue(sample: int, arguments: int) -> None:
    """Arguments: the share of a full turn, from -0.5 to 0.5."""
    image = image_of(sample)
    if image.shape[2] == 1:
        return
    values = values_of(image)
    turn = np.float32(6 * arguments_at(arguments)[0])
    for pixel in range(len(values) // 3):
        red = np.int32(values[3 * pixel])
        green = np.int32(values[3 * pixel + 1])
        blue = np.int32(values[3 * pixel + 2])
        highest = max(red, green, blue)
        spread = np.float32(highest - min(red, green, blue))
        angle = _angle(red, green, blue, highest, spread) + turn * spread
        _paint(values, pixel, highest, spread, angle)


def hue_as_pillow(sample: int, arguments: int) -> None:
    """As `hue`, by way of a hue and a saturation of 8 bits, which moves pixels by a few levels.

    The order of the steps is Pillow's, since it decides which way a tie is cut off.
    """
    image = image_of(sample)
    if image.shape[2] == 1:
        return
    values = values_of(image)
    turn = np.int32(255 * arguments_at(arguments)[0])
    for pixel in range(len(values) // 3):
        red = np.int32(values[3 * pixel])
        green = np.int32(values[3 * pixel + 1])
        blue = np.int32(values[3 * pixel + 2])
        highest = max(red, green, blue)
        spread = np.float32(highest - min(red, green, blue))
        hue_level = (_hue_level(red, green, blue, highest, spread) + turn) & 255
        saturation_level = np.int32(spread / np.float32(max(highest, np.int32(1))) * _TOP_LEVEL)
        spread = np.float32(highest) * np.float32(saturation_level) * np.float32(1 / 255)
        angle = np.float32(np.int32(hue_level)) * np.float32(6 / 255) * spread
        _paint(values, pixel, highest, spread, angle)


@inlined
def _hue_level(red: Level, green: Level, blue: Level, highest: Level, spread: Real) -> Level:
    is_red = highest == red
    is_green = highest == green
    start = np.float32(0) if is_red else np.float32(2) if is_green else np.float32(4)
    behind = blue if is_red else red if is_green else green
    ahead = green if is_red else blue if is_green else red
    # Pillow adds the lack of `behind` and takes off that of `ahead`. The lower one's lack is 1.
    lack = np.float32(np.int32(highest - max(behind, ahead))) / (spread if spread > 0 else _ONE)
    sixths = (start + _ONE) - lack if behind < ahead else (start - _ONE) + lack
    share = (sixths if spread > 0 else start) / np.float32(6)
    return np.int32((share + _ONE if share < 0 else share) * _TOP_LEVEL)


@inlined
def _paint(values: np.ndarray, pixel: int, highest: Level, spread: Real, angle: Real) -> None:
    for channel in range(3):
        lack = _lack(angle - np.float32(2 * channel) * spread, spread)
        values[3 * pixel + channel] = as_byte(np.float32(highest) - lack + _HALF)


@inlined
def _angle(red: Level, green: Level, blue: Level, highest: Level, spread: Real) -> Real:
    """The hue, with a full turn as 6 times `spread`. In these units nothing is divided."""
    near_green = np.float32(2) * spread + np.float32(np.int32(blue - red))
    near_blue = np.float32(4) * spread + np.float32(np.int32(red - green))
    not_red = near_green if highest == green else near_blue
    return np.float32(np.int32(green - blue)) if highest == red else not_red


@inlined
def _lack(angle: Real, spread: Real) -> Real:
    """How far a channel lies below the highest, at this angle from its own colour."""
    distance = abs(angle)
    around = abs(np.float32(6) * spread - distance)
    distance = distance if distance < around else around
    lack = (distance if distance > spread else spread) - spread
    return lack if lack < spread else spread
