"""How an image is held between its source and the kernels.

A sample is its bytes plus a record. A table of records is an int64 array with the columns below,
which is all that a kernel needs to read images from any mix of arrays, stores and copies.
"""

from typing import NamedTuple, Protocol

import numpy as np

from cltoolkit.base.jit import kernel

ADDRESS, BYTES, HEIGHT, WIDTH, CHANNELS, KIND, CHECKSUM = range(7)
COLUMNS = 7

RAW = 0  # uint8 pixels, [height, width, channels]
JPEG = 1  # an upright JPEG that has decoded before; the checksum says that it is unchanged
ENCODED = 2  # any other image file, for Pillow to decode
FOREIGN_JPEG = 3  # a JPEG in a user's .beton file, which we have never checked


class ImageRecord(NamedTuple):
    data: np.ndarray  # uint8, flat
    height: int
    width: int
    channels: int
    kind: int = RAW
    checksum: int = 0

    @classmethod
    def raw(cls, pixels: np.ndarray) -> "ImageRecord":
        """Wrap uint8 pixels of shape [height, width, channels]."""
        return cls(np.ascontiguousarray(pixels).reshape(-1), *pixels.shape)

    def copy(self) -> "ImageRecord":
        return self._replace(data=self.data.copy())

    def record(self) -> tuple[int, ...]:
        return self.data.ctypes.data, self.data.size, *self[1:]


class Reader(Protocol):
    """Images in this process's address space."""

    def records(self, rows: np.ndarray) -> np.ndarray:
        """The table for `rows`. Its addresses hold while the reader lives."""


@kernel
def checksum(data: np.ndarray) -> int:
    """A sum that is quick enough to check before each decode, and weighs bytes by position."""
    total = np.uint32(0)
    for position in range(len(data)):
        total = np.uint32(total + np.uint32(data[position]) * np.uint32(2 * position + 1))
    return np.int64(total)  # type: ignore
