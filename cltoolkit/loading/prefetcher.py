"""Moves every backend's chunks to the device, and cuts them into batches.

On a GPU the copies and the last steps of augmentation run on a side stream. The training thread is
ahead of the GPU, so they overlap with the step before.
"""

from collections.abc import Generator, Iterable
from contextlib import closing
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from cltoolkit.data import fields
from cltoolkit.loading.batch import Batch, Block, Chunk

_LABEL_COLUMNS = 5


class DevicePrefetcher:
    def __init__(self, device: torch.device, pin_memory: bool, channels_last: bool) -> None:
        self.device = device
        self._on_cpu = device.type == "cpu"
        self._pin_memory = pin_memory and device.type == "cuda"
        self._channels_last = channels_last
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def batches(
        self, chunks: Generator[Chunk, None, None], world: int
    ) -> Generator[Batch, None, None]:
        with closing(chunks):
            for job, labels, blocks in chunks:
                local_counts = job.draw.local_counts.tolist()
                global_counts = job.draw.global_counts.tolist()
                sizes = list(map(sum, local_counts))
                is_one_block = isinstance(blocks, Block)
                inputs, numbers = self._moved(blocks if is_one_block else None, labels)  # type: ignore[arg-type]
                if is_one_block:
                    xs, ys = (_pieces(column, sizes) for column in inputs)
                    steps: Iterable[Any] = zip(xs, ys, strict=True)
                else:
                    steps = map(self._step, blocks)  # type: ignore[arg-type]
                columns = [_pieces(column, sizes) for column in numbers]  # cheaper all at once
                if len(columns) < _LABEL_COLUMNS:
                    columns.insert(0, [None] * len(sizes))
                for (x, y), label, *rest, local, whole in zip(
                    steps, *columns, local_counts, global_counts, strict=True
                ):
                    scale = sum(local) * world / (sum(whole) or 1)
                    yield Batch(x, label if y is None else y, *rest, local, whole, scale)  # type: ignore[call-arg]

    def _step(self, block: Block) -> tuple[Any, Any]:
        """For a block of arrays that holds one step."""
        if self._on_cpu and not self._channels_last:
            return torch.from_numpy(block.x), None if block.y is None else torch.from_numpy(block.y)
        return self._moved(block, None)[0]

    def _moved(self, block: Block | None, labels: np.ndarray | None) -> tuple[Any, Any]:
        """Return a block's (x, y), and the labels. What the current stream does next waits."""
        if block is not None and isinstance(block.x, torch.Tensor) and block.x.is_cuda:
            # The current stream is the one that has been made to wait for it.
            return (self._laid_out(block.x, block), block.y), self._moved(None, labels)[1]
        if self._stream is None:
            return self._finished(block), labels if self._on_cpu else self._send(labels)
        current = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._stream):
            moved = self._finished(block), self._send(labels)
        current.wait_stream(self._stream)
        for tensor in fields.tensors_in(moved):
            if tensor.is_cuda:  # or the allocator would reuse it while the step still reads it
                tensor.record_stream(current)
        return moved

    def _finished(self, block: Block | None) -> tuple[Any, Any]:
        if block is None:
            return None, None
        stays_an_array = self._on_cpu and not self._channels_last and type(block.x) is np.ndarray
        if stays_an_array and block.y is None:
            return block.x, None
        x = self._send(block.x)
        x = x if block.finish is None else block.finish(x)
        return self._laid_out(x, block), self._send(block.y)

    def _send(self, value: Any) -> Any:
        return None if value is None else fields.to(value, self._copy)

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        must_pin = self._pin_memory and tensor.is_cpu and tensor.layout is torch.strided
        return (tensor.pin_memory() if must_pin else tensor).to(self.device, non_blocking=True)

    def _laid_out(self, x: Any, block: Block) -> Any:
        is_image = isinstance(x, torch.Tensor) and x.ndim == 4
        if not is_image or (block.keeps_layout and not self._channels_last):
            return x
        layout = torch.channels_last if self._channels_last else torch.contiguous_format
        # With one channel both layouts count as contiguous, and only `to` sets the strides.
        return x.to(memory_format=layout).contiguous(memory_format=layout)


def _pieces(column: Any, sizes: list[int]) -> list[Any]:
    if isinstance(column, np.ndarray) and column.dtype.kind in "biufc":
        # A tensor each, so that saving one does not save them all.
        bounds = pairwise(accumulate(sizes, initial=0))
        return [torch.from_numpy(column[start:stop]) for start, stop in bounds]
    if column is None or len(sizes) == 1:
        return [column] * len(sizes)
    return column.split(sizes)
