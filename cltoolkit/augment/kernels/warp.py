"""The effects that rotate, shift, scale and shear an image inside its frame.

Their arguments are the fields of `Motion`, then the kind of edge, then a fill for each channel.
"""

import math
from typing import NamedTuple

import numpy as np

from cltoolkit.augment.kernels import vectors
from cltoolkit.augment.kernels.calls import arguments_at, as_byte, image_of
from cltoolkit.base.jit import inlined

Numbers = float | np.ndarray


class Motion(NamedTuple):
    """torchvision's parameters, in degrees and pixels. Each is one number, or one per sample."""

    center_x: Numbers
    center_y: Numbers
    angle: Numbers = 0.0  # clockwise
    shift_x: Numbers = 0.0
    shift_y: Numbers = 0.0
    scale: Numbers = 1.0
    shear_x: Numbers = 0.0
    shear_y: Numbers = 0.0


_EDGE = len(Motion._fields)
_FILL = _EDGE + 1

# Pillow cuts an image off at its edge. In a tensor it fades to black, and then to any fill.
CUT, FADED, FADED_TO_FILL = range(3)

_FRACTION_BITS = 32
_ONE = 2**_FRACTION_BITS
_WORD = 4  # bytes: a pixel is moved at once, whatever its channels
_BORDER = 2  # pixels that a filter may reach beyond the image


@inlined
def _inverse(arguments: np.ndarray) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
    """The source's x and y, in fixed point: at the first pixel, per column, and per row."""
    center_x, center_y, angle, shift_x, shift_y, scale, shear_x, shear_y = arguments[:_EDGE]
    sheared = math.radians(angle - shear_y)
    stretch = math.cos(math.radians(shear_y))
    slope = math.tan(math.radians(shear_x))
    y_by_row = math.cos(sheared) / stretch / scale
    y_by_column = -math.sin(sheared) / stretch / scale
    x_by_row = y_by_row * slope + math.sin(math.radians(angle)) / scale
    x_by_column = y_by_column * slope + math.cos(math.radians(angle)) / scale
    column = 0.5 - center_x - shift_x
    row = 0.5 - center_y - shift_y
    x = center_x + x_by_column * column + x_by_row * row
    y = center_y + y_by_column * column + y_by_row * row
    return (
        (round(x * _ONE), round(x_by_column * _ONE), round(x_by_row * _ONE)),
        (round(y * _ONE), round(y_by_column * _ONE), round(y_by_row * _ONE)),
    )


def nearest(sample: int, arguments: int) -> None:
    image = image_of(sample)
    height, width, channels = image.shape
    settings = arguments_at(arguments)
    (first_x, x_by_column, x_by_row), (first_y, y_by_column, y_by_row) = _inverse(settings)
    source = _followed_by_fill(image, settings[_FILL:])
    origins = np.empty(width, np.uint32)
    line = np.empty(width * channels + _WORD, np.uint8)
    for row in range(height):
        x = first_x + row * x_by_row
        y = first_y + row * y_by_row
        start = np.int64(source.ctypes.data)  # in the loop, or numba would free `source` before it
        target = np.int64(image[row].ctypes.data)
        if x_by_column == _ONE and y_by_column == 0:
            _slide(start, image.shape, x >> _FRACTION_BITS, y >> _FRACTION_BITS, target)
            continue
        for column in range(width):
            left = np.uint32((x + column * x_by_column) >> _FRACTION_BITS)  # huge if negative
            top = np.uint32((y + column * y_by_column) >> _FRACTION_BITS)
            is_inside = (left < np.uint32(width)) & (top < np.uint32(height))
            origins[column] = (top * width + left) * channels if is_inside else image.size
        for column in range(width):  # each word's spare bytes are overwritten by the next
            place = np.int64(line.ctypes.data) + column * channels
            vectors.copy_bytes((start + origins[column], place, _WORD))
        vectors.copy_bytes((line.ctypes.data, target, width * channels))


@inlined
def _followed_by_fill(image: np.ndarray, fill: np.ndarray) -> np.ndarray:
    """A flat copy of `image`, with one more row that holds the fill."""
    _, width, channels = image.shape
    source = np.empty(image.size + width * channels + _WORD, np.uint8)
    vectors.copy_bytes((image.ctypes.data, source.ctypes.data, image.size))
    for channel in range(channels):
        level = as_byte(fill[channel] + 0.5)
        for column in range(width):
            source[image.size + column * channels + channel] = level
    return source


@inlined
def _slide(source: int, shape: tuple[int, int, int], left: int, top: int, target: int) -> None:
    """Write a row that shows row `top` from column `left` on, as shifts and level shears do."""
    height, width, channels = shape
    stride = width * channels
    vectors.copy_bytes((source + height * stride, target, stride))
    if 0 <= top < height and abs(left) < width:
        origin = source + top * stride + max(left, 0) * channels
        place = target + max(-left, 0) * channels
        vectors.copy_bytes((origin, place, (width - abs(left)) * channels))


def bilinear(sample: int, arguments: int) -> None:
    _filtered(image_of(sample), 2, arguments_at(arguments))


def bicubic(sample: int, arguments: int) -> None:
    """With Pillow's filter for affine maps, which is sharper than its filter for resizing."""
    _filtered(image_of(sample), 4, arguments_at(arguments))


@inlined
def _filtered(image: np.ndarray, taps: int, arguments: np.ndarray) -> None:
    height, width, channels = image.shape
    (first_x, x_by_column, x_by_row), (first_y, y_by_column, y_by_row) = _inverse(arguments)
    edge = arguments[_EDGE]
    reach = 0 if edge == CUT else _ONE // 2
    rounding = np.float32(1e-3 if edge == CUT else 0.5)
    source = _bordered(image, edge == CUT)
    weights = np.empty((2, 4), np.float32)
    lines = np.empty((5, 4), np.float32)  # a pixel from each line, and then their blend
    for row in range(height):
        for column in range(width):
            x = first_x + row * x_by_row + column * x_by_column
            y = first_y + row * y_by_row + column * y_by_column
            cover = np.float32(0)
            if -reach <= x < width * _ONE + reach and -reach <= y < height * _ONE + reach:
                left = _weigh(x, taps, weights, 0)
                top = _weigh(y, taps, weights, 1)
                _blend_patch(source, top, left, taps, weights, lines)
                cover = lines[4, 3] if edge == FADED_TO_FILL else np.float32(1)
            for channel in range(channels):
                fill = np.float32(arguments[_FILL + channel])
                value = (lines[4, channel] - fill) * cover + fill if cover else fill
                image[row, column, channel] = as_byte(value + rounding)


@inlined
def _bordered(image: np.ndarray, repeats_edge: bool) -> np.ndarray:
    """Floats [height, width, 4] with a border. The last channel is 1 inside the image."""
    height, width, channels = image.shape
    source = np.zeros((height + 2 * _BORDER, width + 2 * _BORDER, 4), np.float32)
    start = 0 if repeats_edge else _BORDER
    for row in range(start, source.shape[0] - start):
        own_row = min(max(row - _BORDER, 0), height - 1)
        for column in range(start, source.shape[1] - start):
            own_column = min(max(column - _BORDER, 0), width - 1)
            for channel in range(channels):
                source[row, column, channel] = image[own_row, own_column, channel]
            source[row, column, 3] = 1
    return source


@inlined
def _weigh(place: int, taps: int, weights: np.ndarray, axis: int) -> int:
    """Write an axis's weights. Returns the first pixel of the bordered image that they weigh."""
    place -= _ONE // 2
    after = np.float32(place & (_ONE - 1)) * np.float32(1 / _ONE)
    before = np.float32(1) - after
    if taps == 2:
        weights[axis, 0] = before
        weights[axis, 1] = after
    else:
        both = before * after
        weights[axis, 0] = -both * before
        weights[axis, 1] = before + both * before
        weights[axis, 2] = after + both * after
        weights[axis, 3] = -both * after
    return (place >> _FRACTION_BITS) + _BORDER + 1 - taps // 2


@inlined
def _blend_patch(
    source: np.ndarray, top: int, left: int, taps: int, weights: np.ndarray, lines: np.ndarray
) -> None:
    line_bytes = source.strides[0]
    pixel_bytes = 16
    first = np.int64(source.ctypes.data) + top * line_bytes + left * pixel_bytes
    across = np.int64(weights.ctypes.data)
    blends = np.int64(lines.ctypes.data)
    for tap in range(taps):
        target = blends + tap * pixel_bytes
        vectors.blend_pixels((first + tap * line_bytes, pixel_bytes, across, taps, target))
    down = across + weights.strides[0]
    vectors.blend_pixels((blends, pixel_bytes, down, taps, blends + 4 * pixel_bytes))
