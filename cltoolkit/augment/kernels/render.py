"""The fused kernels: from a work table to finished pixels, touching only what the window shows."""

import numba
import numpy as np

from cltoolkit.augment.kernels import jpeg
from cltoolkit.augment.kernels.geometry import (
    BOX_SIZE,
    BOX_START,
    CONSTANT,
    FILTER,
    PAD_MODE,
    RESIZED,
    SIZE,
    START,
)
from cltoolkit.augment.kernels.resample import resample, weigh
from cltoolkit.augment.kernels.window import write_window
from cltoolkit.base.jit import inlined, kernel, pointer, prefetch
from cltoolkit.data.images.records import (
    ADDRESS,
    BYTES,
    CHANNELS,
    CHECKSUM,
    JPEG,
    KIND,
    WIDTH,
    checksum,
)

Region = tuple[int, int, int, int]  # top, left, height, width

# A JPEG is decoded at reduced scale while that leaves this many pixels for each of the output's.
MIN_OVERSAMPLING = 3
# Shuffled small images are over before the CPU sees a pattern, so each is asked for in advance.
PREFETCH_BYTES = 2**14


@kernel
def render_plain(table: np.ndarray) -> None:
    """Raw pixels that need no resize. Small-image runs never compile more than this."""
    for row in range(len(table)):
        work = table[row]
        coming = table[min(row + 1, len(table) - 1)]
        prefetch((coming[ADDRESS], min(coming[BYTES], PREFETCH_BYTES)))
        whole = 0, 0, work[RESIZED], work[RESIZED + 1]
        write_window(work, work[ADDRESS], work[WIDTH] * work[CHANNELS], whole)


@kernel
def render(table: np.ndarray, library: np.ndarray) -> int:
    """Raw pixels or JPEG, resized or not. Returns the first row whose JPEG has changed, or -1.

    Neighbouring rows with the same JPEG share one decode.
    """
    decoded = np.empty(0, np.uint8)
    resized = np.empty(0, np.uint8)
    held, held_source, held_stride = (0, 0, 0, 0), 0, 0  # the region that `decoded` holds
    held_until = 0  # the first row that it does not serve
    for row in range(len(table)):
        work = table[row]
        channels = work[CHANNELS]
        reduction = _reduction(work)
        (top, height) = _visible(work, 0)
        (left, width) = _visible(work, 1)
        shown = top, left, height, width
        if work[FILTER]:
            vertical = _weights(work, 0, reduction, top, height)
            horizontal = _weights(work, 1, reduction, left, width)
            (top, height) = _extent(vertical)
            (left, width) = _extent(horizontal)
        stride = work[WIDTH] * channels
        source = work[ADDRESS] + top * stride + left * channels
        if work[KIND] == JPEG:
            if row >= held_until:
                data = numba.carray(pointer(work[ADDRESS]), work[BYTES], np.uint8)
                if checksum(data) != work[CHECKSUM]:
                    return row
                held, held_until = _for_all_views(table, row, (top, left, height, width))
                if len(decoded) < jpeg.room_for(held[2], held[3]):
                    decoded = np.empty(jpeg.room_for(held[2], held[3]), np.uint8)
                file = (work[ADDRESS], work[BYTES])
                full_width = -(-work[WIDTH] // reduction)
                target = np.int64(decoded.ctypes.data)
                held_source, held_stride = jpeg.decode(
                    library, file, reduction, full_width, held, target
                )
            stride = held_stride
            source = held_source + (top - held[0]) * stride + (left - held[1]) * channels
        if work[FILTER]:
            if len(resized) < shown[2] * shown[3] * channels:
                resized = np.empty(shown[2] * shown[3] * channels, np.uint8)
            resample(source, stride, channels, vertical, horizontal, np.int64(resized.ctypes.data))
            source = np.int64(resized.ctypes.data)
            stride = shown[3] * channels
        write_window(work, source, stride, shown)
    return -1


@inlined
def _for_all_views(table: np.ndarray, row: int, region: Region) -> tuple[Region, int]:
    """`region`, widened for the next rows that show the same JPEG, and the row after those."""
    top, left, height, width = region
    bottom, right = top + height, left + width
    reduction = _reduction(table[row])
    following = row + 1
    while following < len(table) and table[following, ADDRESS] == table[row, ADDRESS]:
        work = table[following]
        if _reduction(work) != reduction:
            break
        top = min(top, work[BOX_START] // reduction)
        left = min(left, work[BOX_START + 1] // reduction)
        bottom = max(bottom, -(-(work[BOX_START] + work[BOX_SIZE]) // reduction))
        right = max(right, -(-(work[BOX_START + 1] + work[BOX_SIZE + 1]) // reduction))
        following += 1
    return (top, left, bottom - top, right - left), following


@inlined
def _visible(work: np.ndarray, axis: int) -> tuple[int, int]:
    """The start and length of what the window shows of the resized image. It is never empty."""
    size = work[RESIZED + axis]
    if work[PAD_MODE] != CONSTANT:
        return 0, size
    start = min(max(work[START + axis], 0), size - 1)
    return start, max(min(work[START + axis] + work[SIZE + axis], size) - start, 1)


@inlined
def _reduction(work: np.ndarray) -> int:
    shrink = min(work[BOX_SIZE] / work[RESIZED], work[BOX_SIZE + 1] / work[RESIZED + 1])
    reduction = 1
    while work[KIND] == JPEG and reduction < 8 and shrink >= 2 * reduction * MIN_OVERSAMPLING:
        reduction *= 2
    return reduction


@inlined
def _weights(
    work: np.ndarray, axis: int, reduction: int, start: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    box_start = work[BOX_START + axis] / reduction
    box_size = work[BOX_SIZE + axis] / reduction
    return weigh(work[FILTER], box_start, box_size, work[RESIZED + axis], start, count)


@inlined
def _extent(weighing: tuple[np.ndarray, np.ndarray]) -> tuple[int, int]:
    firsts, weights = weighing
    return firsts[0], firsts[-1] + weights.shape[1] - firsts[0]
