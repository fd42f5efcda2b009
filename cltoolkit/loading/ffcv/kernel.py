"""Renders the JPEGs of a user's `.beton` file with FFCV's decoder.

Ours would end the process on a malformed file, and nobody has checked these.
"""

import numpy as np

from cltoolkit.augment.kernels.render import render
from cltoolkit.augment.kernels.vectors import call
from cltoolkit.base.jit import kernel
from cltoolkit.data.images.records import ADDRESS, BYTES, HEIGHT, KIND, RAW, WIDTH


@kernel
def render_foreign(table: np.ndarray, imdecode: int) -> np.ndarray:
    """Render `table` with the C function at `imdecode`. Returns which rows it refused."""
    refused = np.zeros(len(table), np.bool_)
    no_library = np.empty(0, np.int64)
    pixels = np.empty(0, np.uint8)
    for row in range(len(table)):
        decoded = table[row : row + 1].copy()
        work = decoded[0]
        height, width = work[HEIGHT], work[WIDTH]
        if len(pixels) < height * width * 3:
            pixels = np.empty(height * width * 3, np.uint8)
        source = work[ADDRESS], work[BYTES], height, width
        target = np.int64(pixels.ctypes.data), height, width
        whole_and_unscaled = 0, 0, 1, 1, 0, 0
        if row and work[ADDRESS] == table[row - 1, ADDRESS]:  # another view: it is decoded
            refused[row] = refused[row - 1]
        else:
            status = call((imdecode, *source, *target, *whole_and_unscaled))
            refused[row] = status & 0xFFFFFFFF != 0
        if not refused[row]:
            work[ADDRESS] = target[0]
            work[KIND] = RAW
            render(decoded, no_library)
    return refused
