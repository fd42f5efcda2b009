"""The forms in which a transform may take an image: PIL, a tensor or an array.

Pixels that came from a user's dataset remember their form, which its transform was written for.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from cltoolkit.data.images.decoding import as_pixels
from cltoolkit.data.images.records import ImageRecord

Form = Callable[[np.ndarray], Any]  # from uint8 [height, width, channels]


def pil(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[:, :, 0])


def tensor(pixels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(pixels.transpose(2, 0, 1).copy())


def array(pixels: np.ndarray) -> np.ndarray:
    return pixels.copy()


def plane(pixels: np.ndarray) -> np.ndarray:
    return pixels[:, :, 0].copy()


class FromPil(ImageRecord):
    form = staticmethod(pil)


class FromTensor(ImageRecord):
    form = staticmethod(tensor)


class FromArray(ImageRecord):
    form = staticmethod(array)


class FromPlane(ImageRecord):
    form = staticmethod(plane)


class PilTicket(NamedTuple):
    """A sample of a stock torchvision dataset, which we read ourselves."""

    ticket: Any

    def read(self) -> ImageRecord:
        return FromPil(
            *(self.ticket if isinstance(self.ticket, ImageRecord) else self.ticket.read())
        )


def as_record(x: Any) -> ImageRecord | None:
    """What a user's dataset gave, if it is an image for the kernels."""
    pixels = as_pixels(x)
    if pixels is None:
        return None
    if isinstance(x, np.ndarray):
        return (FromPlane if x.ndim == 2 else FromArray).raw(pixels)
    return (FromTensor if isinstance(x, torch.Tensor) else FromPil).raw(pixels)


def form_of(sample: ImageRecord) -> Form | None:
    """None for the images of our own readers, which take whatever form a transform needs."""
    return getattr(sample, "form", None)
