"""Writes a sample's window, padded and flipped: as normalised float planes, or as uint8 pixels."""

import numba
import numpy as np

from cltoolkit.augment.kernels import vectors
from cltoolkit.augment.kernels.geometry import (
    CONSTANT,
    EDGE,
    ERASE_SIZE,
    ERASE_START,
    FILL,
    FLIPPED,
    NORMALISATION,
    OUTPUT,
    PAD_MODE,
    SIZE,
    START,
)
from cltoolkit.augment.kernels.vectors import BLOCK
from cltoolkit.base.jit import inlined, pointer
from cltoolkit.data.images.records import CHANNELS


@inlined
def write_window(
    work: np.ndarray, source: int, stride: int, region: tuple[int, int, int, int]
) -> None:
    """`source` holds `region` (top, left, height, width) of the image; the rest is padding."""
    height = work[SIZE]
    width = work[SIZE + 1]
    channels = work[CHANNELS]
    top, left = work[START] - region[0], work[START + 1] - region[1]
    mirrored = work[FLIPPED + 1]
    mode = work[PAD_MODE]
    normalisation = work[NORMALISATION]
    inside = min(max(-left, 0), width)  # columns inside the image, before any flip
    count = max(min(region[3] - left, width) - inside, 0)
    first = width - inside - count if mirrored else inside
    pixel_bytes, plane_bytes = (4, 4 * height * width) if normalisation else (channels, 0)
    if mode == CONSTANT and (count < width or top < 0 or top + height > region[2]):
        _fill(work)
    for row in range(height):
        source_row = top + (height - 1 - row if work[FLIPPED] else row)
        if not 0 <= source_row < region[2]:
            if mode == CONSTANT:
                continue
            source_row = folded(source_row, region[2], mode)
        line = source + source_row * stride
        target = work[OUTPUT] + row * width * pixel_bytes
        span = line + (left + inside) * channels, target + first * pixel_bytes
        _write_span(span, count, channels, mirrored, plane_bytes, normalisation)
        if mode != CONSTANT:
            for padding in range(width - count):
                column = padding if padding < first else padding + count
                origin = folded(
                    left + (width - 1 - column if mirrored else column), region[3], mode
                )
                pixel = line + origin * channels, target + column * pixel_bytes
                _write_pixel(pixel, channels, plane_bytes, normalisation)
    if normalisation and work[ERASE_SIZE]:
        _erase(work)


@inlined
def folded(index: int, size: int, mode: int) -> int:
    """The place inside an axis of `size` that padding shows at `index`."""
    if mode == EDGE or size == 1:
        return min(max(index, 0), size - 1)
    index = abs(index) % (2 * size - 2)
    return min(index, 2 * size - 2 - index)


@inlined
def _write_span(
    span: tuple[int, int],
    count: int,
    channels: int,
    mirrored: int,
    plane_bytes: int,
    normalisation: int,
) -> None:
    source, target = span
    pixel_bytes = 4 if normalisation else channels
    if not normalisation and not mirrored:
        vectors.copy_bytes((source, target, count * channels))
        return
    if count < BLOCK:
        for column in range(count):
            origin = source + (count - 1 - column if mirrored else column) * channels
            _write_pixel(
                (origin, target + column * pixel_bytes), channels, plane_bytes, normalisation
            )
        return
    block = 0
    while block < count:
        start = min(block, count - BLOCK)  # the last block overlaps the one before
        origin = source + (count - BLOCK - start if mirrored else start) * channels
        place = target + start * pixel_bytes
        if not normalisation:
            if channels == 1:
                vectors.mirror_grey((origin, place))
            else:
                vectors.mirror_rgb((origin, place))
        elif channels == 1:
            if mirrored:
                vectors.mirrored_grey_to_plane((origin, place, plane_bytes, normalisation))
            else:
                vectors.grey_to_plane((origin, place, plane_bytes, normalisation))
        elif mirrored:
            vectors.mirrored_rgb_to_planes((origin, place, plane_bytes, normalisation))
        else:
            vectors.rgb_to_planes((origin, place, plane_bytes, normalisation))
        block += BLOCK


@inlined
def _write_pixel(
    pixel: tuple[int, int], channels: int, plane_bytes: int, normalisation: int
) -> None:
    values = numba.carray(pointer(pixel[0]), channels, np.uint8)
    for channel in range(channels):
        if normalisation:
            plane = numba.carray(pointer(pixel[1] + channel * plane_bytes), 1, np.float32)
            plane[0] = _toned(values[channel], channel, normalisation)
        else:
            numba.carray(pointer(pixel[1]), channels, np.uint8)[channel] = values[channel]


@inlined
def _toned(value: int, channel: int, normalisation: int) -> float:
    scale_and_shift = numba.carray(pointer(normalisation), 6, np.float32)
    return np.float32(value) * scale_and_shift[channel] + scale_and_shift[3 + channel]


@inlined
def _fill(work: np.ndarray) -> None:
    area = work[SIZE] * work[SIZE + 1]
    fill = work[FILL]
    if not work[NORMALISATION]:
        pixels = numba.carray(pointer(work[OUTPUT]), area * work[CHANNELS], np.uint8)
        for place in range(len(pixels)):
            pixels[place] = fill
        return
    for channel in range(work[CHANNELS]):
        plane = numba.carray(pointer(work[OUTPUT] + 4 * area * channel), area, np.float32)
        value = _toned(fill, channel, work[NORMALISATION])
        for place in range(area):
            plane[place] = value


@inlined
def _erase(work: np.ndarray) -> None:
    values = numba.carray(pointer(work[NORMALISATION]), 9, np.float32)
    for channel in range(work[CHANNELS]):
        for row in range(work[ERASE_START], work[ERASE_START] + work[ERASE_SIZE]):
            start = (channel * work[SIZE] + row) * work[SIZE + 1] + work[ERASE_START + 1]
            line = numba.carray(pointer(work[OUTPUT] + 4 * start), work[ERASE_SIZE + 1], np.float32)
            for column in range(len(line)):
                line[column] = values[6 + channel]
