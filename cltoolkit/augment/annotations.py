"""Masks, boxes and key points, which a transform moves with their image."""

import inspect
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from cltoolkit.augment.transforms import CONVERSIONS, describe, name_of
from cltoolkit.base.errors import InputError
from cltoolkit.data import fields
from cltoolkit.data.images import forms
from cltoolkit.data.images.decoding import as_pixels
from cltoolkit.data.images.forms import as_tensor

# Steps of torchvision's first version that leave every pixel in its place.
_IN_PLACE = CONVERSIONS | {
    *("Grayscale", "RandomGrayscale", "ColorJitter", "GaussianBlur", "RandomInvert", "Lambda"),
    *("RandomPosterize", "RandomSolarize", "RandomAdjustSharpness", "RandomAutocontrast"),
    "RandomEqualize",
}


def moves_with_image(target: Any) -> bool:
    """Whether `target` holds something that a v2 transform treats as part of the picture."""
    if type(target) is int or type(target) is torch.Tensor:
        return False
    tv_tensors = sys.modules.get("torchvision.tv_tensors")
    kinds = Image.Image if tv_tensors is None else Image.Image | tv_tensors.TVTensor
    return any(isinstance(leaf, kinds) for leaf in fields.leaves(target))


def run_together(steps: Sequence[Any], x: Any, target: Any) -> tuple[Any, Any]:
    """`x` and `target` after `steps`. A step that takes one argument gets the image alone."""
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    pixels = as_pixels(x) if isinstance(x, np.ndarray) else None
    if pixels is not None and isinstance(steps[0], v2.Transform):  # which passes arrays by
        x = forms.tensor(pixels)
    for step in steps:
        if isinstance(step, v2.Transform) or _takes_two(step):
            # Beside a target that is an image, v2 would not take a plain tensor for one too.
            x, target = step(tv_tensors.Image(x) if type(x) is torch.Tensor else x, target)
        elif name_of(step) in (None, *_IN_PLACE):
            x = step(x)
        else:
            raise InputError(
                f"{describe(step)} would move the image and leave its mask or boxes behind. "
                "Take it from torchvision.transforms.v2."
            )
    is_converted = any(name_of(step) in (None, *CONVERSIONS) for step in steps)
    if not is_converted and isinstance(x, torch.Tensor) and x.dtype == torch.uint8:
        x = x / 255
    return as_tensor(x), target


def _takes_two(step: Any) -> bool:
    if name_of(step) is not None:
        return False
    try:
        parameters = inspect.signature(getattr(step, "forward", step)).parameters.values()
    except ValueError:  # it is compiled
        return False
    second = list(parameters)[1:2]
    return any(
        one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)
        and (one.default is one.empty or one.name in ("target", "mask", "boxes"))
        for one in second
    )
