"""The effects that map each level of a channel to another."""

import numpy as np

from cltoolkit.augment.kernels.calls import arguments_at, as_byte, image_of, values_of
from cltoolkit.base.jit import inlined

_LANES = 96  # a multiple of the channels, and of the bytes in a vector register


def solarize(sample: int, arguments: int) -> None:
    """Arguments: the level from which values are inverted. With 0, all are."""
    values = values_of(image_of(sample))
    threshold = np.int32(np.ceil(arguments_at(arguments)[0]))
    for place in range(len(values)):
        value = values[place]
        values[place] = np.uint8(255 - value) if value >= threshold else value


def lighten_shadows(sample: int, arguments: int) -> None:
    """Arguments: what is added to the values below 128. It is at most 128."""
    values = values_of(image_of(sample))
    added = np.uint8(arguments_at(arguments)[0])
    for place in range(len(values)):
        value = values[place]
        values[place] = np.uint8(value + added) if value < 128 else value


def posterize(sample: int, arguments: int) -> None:
    """Arguments: how many of the high bits are kept."""
    values = values_of(image_of(sample))
    kept = np.uint8(0xFF00 >> min(max(int(arguments_at(arguments)[0]), 0), 8))
    for place in range(len(values)):
        values[place] &= kept


def autocontrast(sample: int, arguments: int) -> None:
    """Stretches each channel to the full range."""
    image = image_of(sample)
    values = values_of(image)
    channels = image.shape[2]
    lowest = np.full(_LANES, 255, np.uint8)
    highest = np.zeros(_LANES, np.uint8)
    for start in range(0, len(values), _LANES):
        block = values[start : start + _LANES]
        for lane in range(len(block)):
            lowest[lane] = min(lowest[lane], block[lane])
            highest[lane] = max(highest[lane], block[lane])
    levels = np.empty((channels, 256), np.uint8)
    for channel in range(channels):
        low = 255
        high = 0
        for lane in range(channel, _LANES, channels):
            low = min(low, int(lowest[lane]))
            high = max(high, int(highest[lane]))
        scale = 255 / (high - low) if high > low else 1.0
        offset = -low * scale if high > low else 0.0
        for level in range(256):
            levels[channel, level] = as_byte(level * scale + offset)
    _look_up(values, levels)


def equalize(sample: int, arguments: int) -> None:
    """Makes each channel's histogram flat."""
    image = image_of(sample)
    values = values_of(image)
    channels = image.shape[2]
    area = len(values) // channels
    counts = _histograms(values, channels)
    levels = np.empty((channels, 256), np.uint8)
    for channel in range(channels):
        brightest = 255
        while counts[channel, brightest] == 0:
            brightest -= 1
        step = (area - counts[channel, brightest]) // 255
        per_pixel = 1 / max(step, 1)
        below = step // 2
        for level in range(256):
            levels[channel, level] = min(int((below + 0.5) * per_pixel), 255) if step else level
            below += counts[channel, level]
    _look_up(values, levels)


@inlined
def _histograms(values: np.ndarray, channels: int) -> np.ndarray:
    counts = np.zeros((channels, 256), np.int32)
    if channels == 1:
        for value in values:
            counts[0, value] += 1
    else:
        for pixel in range(len(values) // 3):
            for channel in range(3):
                counts[channel, values[3 * pixel + channel]] += 1
    return counts


@inlined
def _look_up(values: np.ndarray, levels: np.ndarray) -> None:
    if len(levels) == 1:
        for place in range(len(values)):
            values[place] = levels[0, values[place]]
    else:
        for pixel in range(len(values) // 3):
            for channel in range(3):
                values[3 * pixel + channel] = levels[channel, values[3 * pixel + channel]]
