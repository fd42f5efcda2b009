"""Antialiased resizing, with the filters of Pillow and torchvision."""

import math

import numba
import numpy as np

from cltoolkit.augment.kernels.geometry import BILINEAR
from cltoolkit.augment.kernels.vectors import BLEND_BLOCK, blend_pixels, blend_rows
from cltoolkit.base.jit import inlined, pointer, prefetch

_SPILL = 4  # `blend_pixels` touches four values at a time
_ROWS_AHEAD = 3


@inlined
def _filter(kind: int, distance: float) -> float:
    if kind == BILINEAR:
        return max(1 - distance, 0.0)
    if distance < 1:
        return (1.5 * distance - 2.5) * distance * distance + 1
    return ((2.5 - 0.5 * distance) * distance - 4) * distance + 2 if distance < 2 else 0.0


@inlined
def weigh(
    kind: int, box_start: float, box_size: float, resized: int, start: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """For `count` outputs from `start` on one axis: each one's first source pixel, and weights.

    All outputs have as many weights, some of them zero, so that the inner loops never vary.
    """
    step = box_size / resized
    stretch = max(step, 1.0)
    radius = kind * stretch
    low, high = int(box_start), math.ceil(box_start + box_size)
    taps = min(math.ceil(2 * radius), high - low)
    firsts = np.empty(count, np.int64)
    weights = np.empty((count, taps), np.float32)
    for output in range(count):
        center = box_start + (start + output + 0.5) * step
        firsts[output] = min(max(math.floor(center - radius + 0.5), low), high - taps)
        total = 0.0
        for tap in range(taps):
            weight = _filter(kind, abs(firsts[output] + tap + 0.5 - center) / stretch)
            weights[output, tap] = weight
            total += weight
        for tap in range(taps):
            weights[output, tap] /= total
    return firsts, weights


@inlined
def resample(
    source: int,
    stride: int,
    channels: int,
    vertical: tuple[np.ndarray, np.ndarray],
    horizontal: tuple[np.ndarray, np.ndarray],
    target: int,
) -> None:
    """Resize into interleaved uint8 at `target`. `source` is the first pixel that is weighed."""
    (tops, row_weights) = vertical
    (lefts, column_weights) = horizontal
    values = (lefts[-1] + column_weights.shape[1] - lefts[0]) * channels
    wide = np.zeros(values + _SPILL, np.float32)
    narrow = np.empty(len(lefts) * channels + _SPILL, np.float32)
    for row in range(len(tops)):
        coming = min(row + _ROWS_AHEAD, len(tops) - 1)  # the CPU does not foresee a crop's lines
        for line in range(tops[max(coming - 1, 0)], tops[coming]):
            prefetch((source + (line - tops[0] + row_weights.shape[1]) * stride, values))
        _blend_line(source + (tops[row] - tops[0]) * stride, stride, row_weights[row], wide, values)
        taps = column_weights.shape[1]
        # The usual counts are spelt out so that the compiler unrolls them.
        if taps == 2:
            _narrow_line(wide, lefts, column_weights, 2, channels, narrow)
        elif taps == 3:
            _narrow_line(wide, lefts, column_weights, 3, channels, narrow)
        elif taps == 4:
            _narrow_line(wide, lefts, column_weights, 4, channels, narrow)
        else:
            _narrow_line(wide, lefts, column_weights, taps, channels, narrow)
        _round_line(narrow, target + row * len(lefts) * channels, len(lefts) * channels)


@inlined
def _blend_line(
    source: int, stride: int, weights: np.ndarray, line: np.ndarray, count: int
) -> None:
    if count < BLEND_BLOCK:
        for value in range(count):
            line[value] = 0
        for tap in range(len(weights)):
            pixels = numba.carray(pointer(source + tap * stride), count, np.uint8)
            for value in range(count):
                line[value] += weights[tap] * np.float32(pixels[value])
        return
    for block in range(0, count, BLEND_BLOCK):
        start = min(block, count - BLEND_BLOCK)
        target = np.int64(line.ctypes.data) + 4 * start
        blend_rows((source + start, stride, weights.ctypes.data, len(weights), target))


@inlined
def _narrow_line(
    wide: np.ndarray,
    lefts: np.ndarray,
    weights: np.ndarray,
    taps: int,
    channels: int,
    narrow: np.ndarray,
) -> None:
    pixel = 4 * channels
    source = np.int64(wide.ctypes.data) - lefts[0] * pixel
    target = np.int64(narrow.ctypes.data)
    for column in range(len(lefts)):
        own_weights = np.int64(weights.ctypes.data) + 4 * taps * column
        blend_pixels(
            (source + lefts[column] * pixel, pixel, own_weights, taps, target + column * pixel)
        )


@inlined
def _round_line(line: np.ndarray, target: int, count: int) -> None:
    pixels = numba.carray(pointer(target), count, np.uint8)
    for value in range(count):
        rounded = np.int32(line[value] + np.float32(0.5))
        pixels[value] = min(max(rounded, np.int32(0)), np.int32(255))
