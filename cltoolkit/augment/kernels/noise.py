"""Fills the erased rectangles of finished images with standard normal noise."""

import math

import numba
import numpy as np

from cltoolkit.augment.kernels.geometry import ERASE_SIZE, ERASE_START, OUTPUT, SIZE
from cltoolkit.base.jit import inlined, kernel, mix, pointer, uniform
from cltoolkit.data.images.records import CHANNELS

NO_NOISE = -1  # in place of a sample's key


@kernel
def fill_with_noise(table: np.ndarray, keys: np.ndarray) -> None:
    for row in range(len(table)):
        work = table[row]
        if keys[row] == NO_NOISE:
            continue
        shape = work[CHANNELS], work[SIZE], work[SIZE + 1]
        planes = numba.carray(pointer(work[OUTPUT]), shape, np.float32)
        left = work[ERASE_START + 1]
        for channel in range(work[CHANNELS]):
            for line in range(work[ERASE_START], work[ERASE_START] + work[ERASE_SIZE]):
                key = mix(keys[row], -2 - channel * work[SIZE] - line)  # no step has such a number
                _fill(planes[channel, line, left : left + work[ERASE_SIZE + 1]], key)


@inlined
def _fill(line: np.ndarray, key: int) -> None:
    """Box and Muller's method, which gives two values at a time."""
    for place in range(0, len(line), 2):
        radius = math.sqrt(np.float32(-2) * math.log(np.float32(1 - uniform(key, place))))
        angle = np.float32(2 * math.pi * uniform(key, place + 1))
        line[place] = radius * math.cos(angle)
        if place + 1 < len(line):
            line[place + 1] = radius * math.sin(angle)
