"""Keeps FFCV's CUDA streams in order with a training loop that never waits for the GPU.

FFCV has a stream and a set of buffers for each batch in flight, and fills them from its own thread.
It counts on the loop to wait for the GPU now and then. Here FFCV's thread waits instead.
"""

from typing import Any

import torch


class SideStreams:
    """For one iteration of a Loader. Make it on the training thread, before FFCV's buffers."""

    def __init__(self, gpu: torch.device, device: torch.device) -> None:
        self._gpu = gpu
        self._device = device
        self._training = torch.cuda.current_stream(gpu)
        self._last_use: dict[int, torch.cuda.Event] = {}  # of each stream's buffers, by its id

    def begin_batch(self) -> None:
        """On FFCV's thread and stream, before anything is written to that stream's buffers."""
        stream = torch.cuda.current_stream(self._gpu)
        if (event := self._last_use.get(stream.stream_id)) is not None:
            event.synchronize()  # or the host would overwrite pixels that have yet to be copied
        else:  # new buffers on the GPU may be memory that steps in the queue still use
            stream.wait_stream(self._training)

    def end_batch(self, x: Any) -> Any:
        """The loop's own copy of the result. FFCV makes the training stream wait for it."""
        if isinstance(x, torch.Tensor):
            x = x.to(self._device, non_blocking=self._device.type == "cuda", copy=True)
            if x.is_cuda:
                x.record_stream(self._training)
        stream = torch.cuda.current_stream(self._gpu)
        self._last_use[stream.stream_id] = stream.record_event()
        return x

    def finish(self) -> None:
        """Before the buffers are freed. torch would hand pinned ones out again in mid-copy."""
        for event in self._last_use.values():
            if not event.query():
                event.synchronize()
