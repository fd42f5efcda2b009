"""Renders rows with FFCV's JPEG decoder. FFCV's pipeline cannot be cached, and this part can."""

import numba
import numpy as np

from cltoolkit.base.jit import pointer
from cltoolkit.data.records import (
    ADDRESS,
    BYTES,
    CHECKSUM,
    HEIGHT,
    JPEG,
    KIND,
    RAW,
    WIDTH,
    checksum,
)
from cltoolkit.loading.kernels.geometry import WORK_COLUMNS
from cltoolkit.loading.kernels.render import render
from cltoolkit.loading.kernels.vectors import call

SIGNATURE = "int64(int64, int64, int64)"


def render_rows(address: int, rows: int, imdecode: int) -> int:  # pragma: no cover (compiled)
    """Render the work table at `address`, with the C function `imdecode`. Returns 1 on failure."""
    table = numba.carray(pointer(address), (rows, WORK_COLUMNS), np.int64)
    no_library, pixels = np.empty(0, np.int64), np.empty(0, np.uint8)
    for row in range(rows):
        work = table[row]
        if work[KIND] != RAW:
            height, width = work[HEIGHT], work[WIDTH]
            if len(pixels) < height * width * 3:
                pixels = np.empty(height * width * 3, np.uint8)
            file = numba.carray(pointer(work[ADDRESS]), work[BYTES], np.uint8)
            if work[KIND] == JPEG and checksum(file) != work[CHECKSUM]:
                return 1
            source = work[ADDRESS], work[BYTES], height, width
            target = np.int64(pixels.ctypes.data), height, width
            whole_and_unscaled = 0, 0, 1, 1, 0, 0
            if call((imdecode, *source, *target, *whole_and_unscaled)) & 0xFFFFFFFF:
                return 1
            work[ADDRESS], work[KIND] = target[0], RAW
        render(table[row : row + 1], no_library)
    return 0
