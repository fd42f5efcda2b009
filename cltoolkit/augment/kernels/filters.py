"""The effects that mix a pixel with its neighbours."""

import math

import numpy as np

from cltoolkit.augment.kernels.calls import arguments_at, as_byte, blend, image_of, values_of
from cltoolkit.augment.kernels.geometry import REFLECT
from cltoolkit.augment.kernels.window import folded
from cltoolkit.base.jit import inlined

_REACH = 4.5  # in deviations. All weights beyond add up to under a hundredth of a level


def blur(sample: int, arguments: int) -> None:
    """Gaussian, with reflected borders. Arguments: the deviation, the kernel's width and height."""
    image = image_of(sample)
    height, width, channels = image.shape
    deviation, kernel_width, kernel_height = arguments_at(arguments)[:3]
    across = _gaussian(deviation, kernel_width)
    down = _gaussian(deviation, kernel_height)
    length = width * channels
    margin = len(across) // 2
    values = values_of(image)
    source = _copy_of(values)
    padded = np.empty(length + 2 * margin * channels, np.float32)
    inner = padded[margin * channels : margin * channels + length]
    line = np.empty(length, np.float32)
    for row in range(height):
        inner.fill(0)
        for tap in range(len(down)):
            start = folded(row + tap - len(down) // 2, height, REFLECT) * length
            _add(inner, down[tap], source[start:])
        for step in range(1, margin + 1):
            for column in (-step, width - 1 + step):
                origin = folded(column, width, REFLECT) * channels
                for channel in range(channels):
                    padded[(margin + column) * channels + channel] = inner[origin + channel]
        line.fill(0.5)
        for tap in range(len(across)):
            _add(line, across[tap], padded[tap * channels :])
        target = values[row * length :]
        for place in range(length):
            target[place] = as_byte(line[place])


@inlined
def _gaussian(deviation: float, size: float) -> np.ndarray:
    radius = min(int(size) // 2, int(_REACH * deviation + 0.5))
    weights = np.empty(2 * radius + 1, np.float32)
    total = 0.0
    for tap in range(len(weights)):
        weights[tap] = math.exp(-0.5 * ((tap - radius) / deviation) ** 2)
        total += weights[tap]
    for tap in range(len(weights)):
        weights[tap] /= total
    return weights


@inlined
def _add(sums: np.ndarray, weight: float, values: np.ndarray) -> None:
    for place in range(len(sums)):
        sums[place] += weight * np.float32(values[place])


@inlined
def _copy_of(values: np.ndarray) -> np.ndarray:
    copy = np.empty(len(values), np.uint8)
    for place in range(len(values)):
        copy[place] = values[place]
    return copy


def sharpness(sample: int, arguments: int) -> None:
    """Blends with a smoothed image, but for the border. Arguments: as for `brightness`."""
    image = image_of(sample)
    height, width, channels = image.shape
    factor, rounding = arguments_at(arguments)[:2]
    length = width * channels
    values = values_of(image)
    source = _copy_of(values)
    columns = np.empty(length, np.int16)  # the sums of three rows
    left = columns
    middle = columns[channels:]
    right = columns[2 * channels :]
    for row in range(1, height - 1):
        start = row * length
        above = source[start - length :]
        own = source[start:]
        below = source[start + length :]
        for place in range(length):
            columns[place] = above[place] + own[place] + below[place]
        target = values[start + channels :]
        for place in range(length - 2 * channels):
            value = target[place]
            total = np.int32(left[place] + middle[place] + right[place] + 4 * np.int16(value))
            smooth = np.int32(np.float32(total) * np.float32(1 / 13) + np.float32(0.5))
            target[place] = blend(smooth, value, factor, rounding)
