"""Images in one array."""

import mmap
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.data import digests
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.images.records import ADDRESS, COLUMNS, RAW, ImageRecord
from cltoolkit.data.labels import as_labels
from cltoolkit.data.source import InMemoryImages, Packable, Provenance, Sample


def from_arrays(x: Any, y: Any, classes: Iterable[str] | None = None) -> Dataset:
    """A dataset of images that are in memory. The array is read in place, so do not change it.

    Args:
        x: A uint8 array or tensor of shape (N, H, W), or (N, H, W, C) with 1 or 3 channels.
        y: A label for each image: a whole number from 0.
        classes: The name of each label.
    """
    try:
        pixels = np.asarray(x)
    except ValueError:
        raise InputError(
            "The images differ in shape. Resize them, or pass a list of (x, y) where the images go."
        ) from None
    if pixels.dtype != np.uint8:
        raise InputError(
            f"from_arrays takes uint8 pixels, not {pixels.dtype}. Convert them to 0..255, or pass "
            "a torch TensorDataset where the images go."
        )
    if pixels.ndim == 3:
        pixels = pixels[..., None]
    if pixels.ndim != 4 or pixels.shape[3] not in (1, 3) or 0 in pixels.shape[1:]:
        raise InputError(
            f"The images have shape {np.shape(x)}. They must be (N, H, W), or (N, H, W, C) with 1 "
            "or 3 channels last."
        )
    images = Dataset.of(ImageArray(pixels), as_labels(y, len(pixels)), names=classes)
    if images.names is not None and images.targets.max(initial=-1) >= len(images.names):
        raise InputError(
            f"There is a label {images.targets.max()}, but classes has {len(images.names)} names. "
            "Labels count from 0: give each a name."
        )
    return images


class ImageArray(InMemoryImages, Packable):
    """A uint8 array [N, height, width, channels], read in place. It is packed only for FFCV."""

    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels = np.ascontiguousarray(pixels)
        self.channels = self.pixels.shape[3]

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, row: int) -> Sample:
        return Sample(self.read_image(row))

    def read_image(self, row: int) -> ImageRecord:
        return ImageRecord.raw(self.pixels[row])

    def fingerprint(self) -> int:
        return self._id_key

    @cached_property
    def _id_key(self) -> int:
        return key_of(str(self.pixels.shape), self.pixels)

    def digests(self, rows: np.ndarray) -> np.ndarray:
        return digests.of_rows(self.pixels, rows)

    def records(self, rows: np.ndarray) -> np.ndarray:
        _, height, width, channels = self.pixels.shape
        stride = height * width * channels
        table = np.empty((len(rows), COLUMNS), np.int64)
        table[:] = 0, stride, height, width, channels, RAW, 0
        table[:, ADDRESS] = self.pixels.ctypes.data + rows * stride
        return table

    @property
    def _provenance(self) -> Provenance:
        def legacy_stamps() -> np.ndarray:
            return np.array([key_of(row, len(one), one) for row, one in enumerate(self.pixels)])

        return Provenance(self._id_key, legacy_stamps=legacy_stamps)

    @property
    def is_memory_mapped(self) -> bool:
        owner: Any = self.pixels
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
        return isinstance(owner, mmap.mmap)
