"""Draws each sample's augmentation from its key, with torchvision's distributions.

A stage of a fused transform comes down to this: a box of the source is resized; a window of the
result, which may reach into padding, is read, perhaps backwards; a rectangle of that is erased.
The result is a work table, one row per sample, that every backend reads.
"""

import math

import numpy as np

from cltoolkit.base.jit import inlined, kernel, mix, uniform
from cltoolkit.data.images.records import COLUMNS, HEIGHT, WIDTH

# An operation is a code and its arguments.
OPERATION_LENGTH = 8
MIRROR, UPEND, PAD, RANDOM_CROP, CENTER_CROP = range(1, 6)
RESIZE, RESIZE_SHORTER, RESIZED_CROP, ERASE = range(6, 10)
BILINEAR, BICUBIC = 1, 2  # also each filter's radius
EITHER_FILTER = 3  # one of the two, at random
CONSTANT, EDGE, REFLECT = range(3)

# The work table's columns follow a record's. Pairs are (vertical, horizontal).
BOX_START = COLUMNS
BOX_SIZE = BOX_START + 2
RESIZED = BOX_SIZE + 2
START = RESIZED + 2
SIZE = START + 2
FLIPPED = SIZE + 2
ERASE_START = FLIPPED + 2
ERASE_SIZE = ERASE_START + 2
FILTER, PAD_MODE, FILL, PIPELINE, NORMALISATION, OUTPUT = range(ERASE_SIZE + 2, ERASE_SIZE + 8)
WORK_COLUMNS = OUTPUT + 1

ATTEMPTS = 10


@kernel
def place(
    records: np.ndarray, keys: np.ndarray, pipelines: np.ndarray, operations: np.ndarray
) -> tuple[np.ndarray, int]:
    """The work table, and the first row that is too small for its crop, or -1."""
    table = np.zeros((len(records), WORK_COLUMNS), np.int64)
    for row in range(len(records)):
        work = table[row]
        for column in range(COLUMNS):
            work[column] = records[row, column]
        work[PIPELINE] = pipelines[row]
        work[BOX_SIZE] = work[RESIZED] = work[SIZE] = work[HEIGHT]
        work[BOX_SIZE + 1] = work[RESIZED + 1] = work[SIZE + 1] = work[WIDTH]
        for number in range(operations.shape[1]):
            if not _apply(work, operations[pipelines[row], number], mix(keys[row], number)):
                return table, row
    return table, -1


@inlined
def _apply(work: np.ndarray, operation: np.ndarray, key: int) -> bool:
    code = int(operation[0])
    if code in (MIRROR, UPEND):
        work[FLIPPED + (code == MIRROR)] ^= uniform(key, 0) < operation[1]
    elif code == PAD:
        for axis in range(2):
            before = int(operation[1 + 2 * axis])
            after = int(operation[2 + 2 * axis])
            _crop(work, axis, -before, work[SIZE + axis] + before + after)
        work[PAD_MODE] = int(operation[5])
        work[FILL] = int(operation[6])
    elif code in (RANDOM_CROP, CENTER_CROP):
        for axis in range(2):
            size = int(operation[1 + axis])
            slack = work[SIZE + axis] - size
            if slack < 0 and not operation[3]:
                return False
            if code == RANDOM_CROP:
                _crop(work, axis, mix(key, axis) % (slack + 1), size)
            else:
                _crop(work, axis, round(slack / 2) if slack >= 0 else -(-slack // 2), size)
    elif code == ERASE:
        if uniform(key, 0) < operation[1]:
            _erase(work, operation, mix(key, 1))
    elif code != 0:
        if code == RESIZED_CROP:
            _random_box(work, operation, key)
        return _resize(work, operation, key)
    return True


@inlined
def _crop(work: np.ndarray, axis: int, start: int, size: int) -> None:
    if work[FLIPPED + axis]:
        start = work[SIZE + axis] - start - size
    work[START + axis] += start
    work[SIZE + axis] = size


@inlined
def _resize(work: np.ndarray, operation: np.ndarray, key: int) -> bool:
    shorter = min(work[SIZE], work[SIZE + 1])
    for axis in range(2):
        start = work[START + axis]
        size = work[SIZE + axis]
        if start < 0 or start + size > work[BOX_SIZE + axis]:
            return False
        resized = int(operation[1 + axis])
        if operation[0] == RESIZE_SHORTER:
            resized = resized * size // shorter
        work[BOX_START + axis] = start
        work[BOX_SIZE + axis] = size
        work[START + axis] = 0
        work[RESIZED + axis] = work[SIZE + axis] = resized
    work[FILTER] = int(operation[3])
    if work[FILTER] == EITHER_FILTER:
        work[FILTER] = BILINEAR if uniform(key, 2 + ATTEMPTS) < 0.5 else BICUBIC
    return True


@inlined
def _random_sides(work: np.ndarray, operation: np.ndarray, key: int) -> tuple[int, int]:
    """The sides a and b of a rectangle with a random share of the area, and a random a / b."""
    share = operation[4] + uniform(key, 0) * (operation[5] - operation[4])
    ratio = operation[6] * math.exp(uniform(key, 1) * math.log(operation[7] / operation[6]))
    area = work[SIZE] * work[SIZE + 1] * share
    return round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))


@inlined
def _random_box(work: np.ndarray, operation: np.ndarray, key: int) -> None:
    height, width = work[SIZE], work[SIZE + 1]
    for attempt in range(ATTEMPTS):
        box_width, box_height = _random_sides(work, operation, mix(key, 2 + attempt))
        if 0 < box_height <= height and 0 < box_width <= width:
            _crop(work, 0, mix(key, 0) % (height - box_height + 1), box_height)
            _crop(work, 1, mix(key, 1) % (width - box_width + 1), box_width)
            return
    box_height = max(1, min(height, round(width / operation[6])))
    box_width = max(1, min(width, round(height * operation[7])))
    _crop(work, 0, (height - box_height) // 2, box_height)
    _crop(work, 1, (width - box_width) // 2, box_width)


@inlined
def _erase(work: np.ndarray, operation: np.ndarray, key: int) -> None:
    for attempt in range(ATTEMPTS):
        height, width = _random_sides(work, operation, mix(key, 2 + attempt))
        if height < work[SIZE] and width < work[SIZE + 1]:
            work[ERASE_START] = mix(key, 0) % (work[SIZE] - height + 1)
            work[ERASE_START + 1] = mix(key, 1) % (work[SIZE + 1] - width + 1)
            work[ERASE_SIZE] = height
            work[ERASE_SIZE + 1] = width
            return
