"""Write a copy of a checkpoint from a thread, while training goes on."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from cltoolkit.checkpointing import devices
from cltoolkit.parallel import sharded


class Background:
    """Run one save at a time. The memory of its copies is used again, which halves the stall."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._staged: dict[Any, torch.Tensor] = {}  # the last save's copies, by place and form

    def copy_of(self, state: dict[str, Any]) -> dict[str, Any]:
        """Copy `state` into host memory. Call it when no save is under way.

        torch's `DefaultStager` would drop `requires_grad`, and cannot copy a sparse tensor.
        """
        earlier = self._staged
        self._staged = {}
        storages: dict[Any, torch.UntypedStorage] = {}  # so that tied weights and views stay one

        def staged(values: torch.Tensor) -> torch.Tensor:
            place = len(self._staged), type(values), values.shape, values.stride(), values.dtype
            if place in earlier:
                sharded.local(earlier[place]).copy_(sharded.local(values))
            else:
                earlier[place] = values.to("cpu", copy=True)
            self._staged[place] = earlier.pop(place)
            return self._staged[place]

        def on_host(tensor: torch.Tensor) -> torch.Tensor:
            if sharded.is_shard(tensor):
                return staged(tensor.detach())
            if not devices.is_dense(tensor):
                return devices.as_leaf(tensor.detach().to("cpu", copy=True), tensor)
            storage = tensor.untyped_storage()  # two of one array may start at the same address
            memory = tensor.device, storage.data_ptr(), storage.nbytes(), tensor.dtype
            if memory not in storages:
                storages[memory] = staged(devices.bytes_under(tensor)).untyped_storage()
            return devices.over(storages[memory], tensor)

        def copied(leaf: torch.Tensor) -> torch.Tensor:
            return devices.marked(on_host(leaf)) if devices.is_for_gpu(leaf) else on_host(leaf)

        return pytree.tree_map_only(torch.Tensor, copied, state)

    def start(self, write: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=self.run, args=[write], name="save", daemon=True)
        self._thread.start()

    def run(self, write: Callable[[], None]) -> None:
        """Write in this thread. Either way, `wait` returns any error."""
        try:
            write()
        except Exception as error:
            self._error = error

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def wait(self, seconds: float | None = None) -> BaseException | None:
        """Wait for the save that is under way, and return its error, if it had one."""
        if self._thread is not None:
            self._thread.join(seconds)
        error = self._error
        self._error = None
        return error
