"""Decodes only the needed region of a JPEG, through the libjpeg-turbo that Pillow ships.

libjpeg ends the process on a malformed file. So this is only given files that Pillow has decoded
before, and whose checksum still matches.
"""

import ctypes
from functools import cache

import numba
import numpy as np
from PIL import Image, features

from cltoolkit.augment.kernels.vectors import call
from cltoolkit.base.jit import inlined, pointer

_FUNCTIONS = (
    *("std_error", "CreateDecompress", "mem_src", "read_header", "start_decompress"),
    *("crop_scanline", "skip_scanlines", "read_scanlines", "destroy_decompress"),
)
ERRORS, CREATE, SOURCE, HEADER, BEGIN, CROP, SKIP, READ, DESTROY = range(9)
SILENCE, VERSION, STRUCT = range(9, 12)
UNAVAILABLE = np.zeros(12, np.int64)

# Byte offsets in libjpeg's structs on 64-bit systems. They are the same in every ABI version.
_OUT_COLOR_SPACE = 64
_SCALE_NUM = 68
_SCALE_DENOM = 72
_OUTPUT_MESSAGE = 16
_MESSAGE_PARAMETER = 44
_RGB = 2
_STRUCT_ROOM = 2048  # bytes: more than the decompressor or the error manager takes

# Chroma is smoothed across neighbours, so the columns at the edge of a crop differ.
MARGIN = 4
MAX_BLOCK_WIDTH = 32  # a crop starts at a multiple of this, at most


@cache
def library() -> np.ndarray:
    """The addresses and constants that `decode` takes; UNAVAILABLE with another libjpeg."""
    pillow = ctypes.CDLL(Image.core.__file__)  # its symbols include those of its libraries
    if not all(hasattr(pillow, f"jpeg_{name}") for name in _FUNCTIONS):
        return UNAVAILABLE
    functions = [getattr(pillow, f"jpeg_{name}") for name in _FUNCTIONS]
    functions.append(ctypes.CDLL(None).getpid)  # does nothing, in place of printing warnings
    version = int(str(features.version("jpg")).replace(".", ""))
    # Told a wrong size for its struct, the library reports the right one.
    errors, state = (np.zeros(_STRUCT_ROOM // 8, np.int64) for _ in range(2))
    carry_on = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None)
    pillow.jpeg_std_error(ctypes.c_void_p(errors.ctypes.data))
    errors[0], state[0] = ctypes.cast(carry_on, ctypes.c_void_p).value or 0, errors.ctypes.data
    pillow.jpeg_CreateDecompress(ctypes.c_void_p(state.ctypes.data), version, ctypes.c_size_t(0))
    pillow.jpeg_destroy_decompress(ctypes.c_void_p(state.ctypes.data))
    addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    return np.array([*addresses, version, errors.view(np.int32)[_MESSAGE_PARAMETER // 4]])


@inlined
def room_for(height: int, width: int) -> int:
    """The bytes that `decode` may write for a region of this size."""
    return height * (width + 2 * MARGIN + MAX_BLOCK_WIDTH) * 3


@inlined
def decode(
    library: np.ndarray,
    data: tuple[int, int],
    reduction: int,
    full_width: int,
    region: tuple[int, int, int, int],
    target: int,
) -> tuple[int, int]:
    """Decode `region` (top, left, height, width) of the image at 1 / `reduction` of its size.

    `data` is the file's address and length. Returns the address of the region's first RGB pixel,
    which is inside the buffer at `target`, and the bytes per row.
    """
    top, left, height, width = region
    memory = np.zeros(_STRUCT_ROOM // 4 + height + 1, np.int64)
    state = np.int64(memory.ctypes.data)
    errors = state + _STRUCT_ROOM
    crop = state + 2 * _STRUCT_ROOM
    rows = _STRUCT_ROOM // 4 + 1
    memory[0] = call((library[ERRORS], errors))
    memory[(_STRUCT_ROOM + _OUTPUT_MESSAGE) // 8] = library[SILENCE]
    call((library[CREATE], state, library[VERSION], library[STRUCT]))
    call((library[SOURCE], state, data[0], data[1]))
    call((library[HEADER], state, 1))
    fields = numba.carray(pointer(state), _STRUCT_ROOM // 4, np.int32)
    fields[_OUT_COLOR_SPACE // 4] = _RGB
    fields[_SCALE_NUM // 4] = 1
    fields[_SCALE_DENOM // 4] = reduction
    call((library[BEGIN], state))

    span = numba.carray(pointer(crop), 2, np.int32)  # the library widens it to whole blocks
    span[0] = max(left - MARGIN, 0)
    span[1] = min(left + width + MARGIN, full_width) - span[0]
    call((library[CROP], state, crop, crop + 4))
    first_column = np.int64(span[0])
    stride = np.int64(span[1]) * 3
    if top:
        call((library[SKIP], state, top))
    for row in range(height):
        memory[rows + row] = target + row * stride
    done = 0
    while done < height:
        done += call((library[READ], state, state + 8 * (rows + done), height - done)) & 0xFFFFFFFF
    call((library[DESTROY], state))
    # Reading from `memory` last keeps numba from freeing it while the library uses it.
    return memory[rows] + (left - first_column) * 3, stride  # type: ignore[return-value]
