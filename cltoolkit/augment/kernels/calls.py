"""Runs effects: the kernels that change a sample's uint8 pixels in place.

An effect is a C function, which is compiled when a transform first asks for it. So one transform
never waits for the kernels of another.
"""

from collections.abc import Callable

import numba
import numpy as np

from cltoolkit.augment.kernels import vectors
from cltoolkit.augment.kernels.geometry import OUTPUT, SIZE, WORK_COLUMNS
from cltoolkit.base.jit import c_function, inlined, kernel, pointer
from cltoolkit.data.images.records import CHANNELS

# It takes the addresses of the sample's row in the work table, and of its arguments.
EffectKernel = Callable[[int, int], None]

# A call is the effect's address, or 0 for none, and then its arguments. All are float64.
MOST_ARGUMENTS = 13
CALL_LENGTH = 1 + MOST_ARGUMENTS


def no_calls(count: int) -> np.ndarray:
    return np.zeros((count, CALL_LENGTH))


def calls_of(effect: EffectKernel, count: int, *arguments: float | np.ndarray) -> np.ndarray:
    """A call for each of `count` samples. An argument is one number, or one for each."""
    calls = no_calls(count)
    calls[:, 0] = c_function(effect, "void(int64, int64)").address
    for place, argument in enumerate(arguments, 1):
        calls[:, place] = argument
    return calls


@kernel
def run_calls(table: np.ndarray, program: np.ndarray) -> None:
    """`program` is [rows, calls, CALL_LENGTH]. It acts on the pixels that `table` has rendered."""
    for row in range(len(table)):
        for number in range(program.shape[1]):
            call = program[row, number]
            if call[0]:
                vectors.call((np.int64(call[0]), table[row].ctypes.data, call[1:].ctypes.data))


@inlined
def arguments_at(address: int) -> np.ndarray:
    return numba.carray(pointer(address), MOST_ARGUMENTS, np.float64)


@inlined
def image_of(sample: int) -> np.ndarray:
    """[height, width, channels]"""
    work = numba.carray(pointer(sample), WORK_COLUMNS, np.int64)
    shape = work[SIZE], work[SIZE + 1], work[CHANNELS]
    return numba.carray(pointer(work[OUTPUT]), shape, np.uint8)


@inlined
def values_of(image: np.ndarray) -> np.ndarray:
    """[height * width * channels]"""
    return numba.carray(pointer(image.ctypes.data), image.size, np.uint8)


@inlined
def as_byte(value: float | np.float32) -> int:
    """Cut off, as Pillow and torchvision do. To round, add a half first."""
    return min(max(np.int32(value), np.int32(0)), np.int32(255))  # type: ignore[return-value]


@inlined
def blend(base: float | np.int32, value: float, factor: float, rounding: float) -> int:
    """`base` at a factor of 0, `value` at 1, and further from `base` above that."""
    difference = np.float32(value) - np.float32(base)
    return as_byte(np.float32(base) + np.float32(factor) * difference + np.float32(rounding))
