"""The forms in which a transform may take an image: PIL, a tensor or an array."""

from collections.abc import Callable
from typing import Any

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


def as_record(x: Any) -> ImageRecord | None:
    """Return what a user's dataset gave as a record, if it is an image for the kernels."""
    pixels = as_pixels(x)
    return None if pixels is None else ImageRecord.raw(pixels)


def form_of(image: Any) -> Form:
    """Return the form of a user's image, which is the one that its transform was written for."""
    if isinstance(image, np.ndarray):
        return plane if image.ndim == 2 else array
    return tensor if isinstance(image, torch.Tensor) else pil


def as_tensor(x: Any) -> Any:
    """Turn a PIL image into floats in [0, 1], and an image tensor into a plain one."""
    if isinstance(x, Image.Image):
        pixels = np.array(x if x.mode == "L" else x.convert("RGB")).reshape(x.height, x.width, -1)
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255
    return x.as_subclass(torch.Tensor) if isinstance(x, torch.Tensor) else x
