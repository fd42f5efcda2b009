"""The GPU feed, in plain torch operations, so that it also runs (and is tested) on a CPU."""

import copy
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from cltoolkit.augment.kernels import geometry
from cltoolkit.augment.kernels.geometry import ERASE_SIZE, ERASE_START, FLIPPED, PIPELINE, START
from cltoolkit.augment.pipelines import Pipelines


def window(
    images: torch.Tensor, rows: torch.Tensor, table: torch.Tensor, size: tuple[int, int]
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


class DeviceFeed:
    """Moves batches to a device. On a GPU that happens on a side stream, beside the step before."""

    def __init__(self, device: torch.device, pin_memory: bool, channels_last: bool) -> None:
        self.device = device
        self.pin_memory = pin_memory and device.type == "cuda"
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def send(self, value: Any) -> Any:
        """Start copying an array, a tensor or a nest of tensors, on the current stream."""
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value)
        if isinstance(value, torch.Tensor):
            pinned = value.pin_memory() if self.pin_memory else value
            return pinned.to(self.device, non_blocking=True)
        if isinstance(value, Mapping):
            sent = {name: self.send(part) for name, part in value.items()}
            if isinstance(value, UserDict):  # such as a tokenizer's batch, which has more in it
                value = copy.copy(value)
                value.update(sent)
                return value
            return sent
        return [self.send(part) for part in value] if isinstance(value, list | tuple) else value

    def finish(self, pixels: torch.Tensor, table: torch.Tensor, pipelines: Pipelines) -> Any:
        return self.laid_out(finish(pixels, table, self.send(pipelines.normalisation), pipelines))

    def laid_out(self, x: Any) -> Any:
        is_image = isinstance(x, torch.Tensor) and x.ndim == 4
        if not is_image:
            return x
        # With one channel both layouts count as contiguous, and only `to` sets the strides.
        return x.to(memory_format=self.layout).contiguous(memory_format=self.layout)

    def beside_step(self, work: Callable[[], list[Any]]) -> list[Any]:
        """Run `work` on the side stream. What the current stream does next waits for it."""
        if self._stream is None:
            return work()
        current = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._stream):
            results = work()
        current.wait_stream(self._stream)
        _hand_over(results, current)
        return results


def _hand_over(value: Any, stream: torch.cuda.Stream) -> None:
    """Keep the allocator from reusing these tensors while `stream` still reads them."""
    if isinstance(value, torch.Tensor):
        value.record_stream(stream)
    elif isinstance(value, Mapping | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            _hand_over(part, stream)
