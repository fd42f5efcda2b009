"""The kernels' last steps as torch operations, for a GPU. They are tested on a CPU too."""

from collections.abc import Sequence

import torch

from cltoolkit.augment.kernels import geometry
from cltoolkit.augment.kernels.geometry import ERASE_SIZE, ERASE_START, FLIPPED, PIPELINE, START
from cltoolkit.augment.pipelines import Pipelines


def window(
    images: torch.Tensor, rows: torch.Tensor, table: torch.Tensor, size: Sequence[int]
) -> torch.Tensor:
    """Crop, pad and flip `images[rows]` as `table` says: uint8 [rows, height, width, channels]."""
    mode = table[:, geometry.PAD_MODE, None]
    indices = []
    outside = []
    for axis, length in enumerate(size):
        steps = torch.arange(length, device=images.device)
        last = images.shape[1 + axis] - 1
        steps = torch.where(table[:, FLIPPED + axis, None] == 1, length - 1 - steps, steps)
        wanted = table[:, START + axis, None] + steps
        clamped = wanted.clamp(0, last)
        reflected = last - (wanted.abs() % max(2 * last, 1) - last).abs()
        indices.append(torch.where(mode == geometry.REFLECT, reflected, clamped))
        outside.append((wanted != clamped) & (mode == geometry.CONSTANT))
    pixels = images[rows[:, None, None], indices[0][:, :, None], indices[1][:, None, :]]
    padding = outside[0][:, :, None, None] | outside[1][:, None, :, None]
    return torch.where(padding, table[:, geometry.FILL, None, None, None].byte(), pixels)


def finish(
    pixels: torch.Tensor, table: torch.Tensor, normalisation: torch.Tensor, pipelines: Pipelines
) -> torch.Tensor:
    """Normalise and erase uint8 [rows, height, width, channels]. The result is channels-last."""
    if not pipelines.is_float:
        return pixels.permute(0, 3, 1, 2)
    own = normalisation if len(normalisation) == 1 else normalisation[table[:, PIPELINE]]
    scale, shift, erased = own[:, :, None, None, : pixels.shape[3]].unbind(1)
    x = torch.addcmul(shift, pixels, scale)
    if pipelines.erases:
        inside = []
        for axis in range(2):
            steps = torch.arange(x.shape[1 + axis], device=x.device)
            offsets = steps - table[:, ERASE_START + axis, None]
            inside.append((offsets >= 0) & (offsets < table[:, ERASE_SIZE + axis, None]))
        x = torch.where(inside[0][:, :, None, None] & inside[1][:, None, :, None], erased, x)
    return x.permute(0, 3, 1, 2)
