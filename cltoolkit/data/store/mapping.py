"""Read-only memory maps that hold no file open, so a run can map thousands of files."""

import ctypes
import mmap
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def map_file(path: Path) -> np.ndarray:
    """The bytes of `path`. They stay mapped while the array, or any view of it, lives."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size == 0:  # mmap refuses it
            return np.empty(0, np.uint8)
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    data = bytes_at(address, size)
    weakref.finalize(data.base, _libc.munmap, address, size).atexit = False
    return data


def bytes_at(address: int, size: int) -> np.ndarray:
    """A view of memory that someone else keeps alive."""
    memory: Any = (ctypes.c_uint8 * size).from_address(address)
    return np.frombuffer(memory, np.uint8)


def read_ahead(addresses: np.ndarray, sizes: np.ndarray) -> None:
    """Have the kernel start reading these mapped ranges from disk, without waiting for them."""
    for address, size in zip(addresses.tolist(), sizes.tolist(), strict=True):
        slack = address % mmap.PAGESIZE
        _libc.madvise(address - slack, size + slack, mmap.MADV_WILLNEED)
