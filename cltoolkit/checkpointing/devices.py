"""Which of a checkpoint's tensors belong on the GPU.

A checkpoint is read into host memory, and a background save writes host copies. A tensor that came
from a GPU carries a mark, which is saved with it. Weights and optimizer state are copied into
tensors that are there already, so only what a resume keeps as it is goes back to the GPU.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.utils import _pytree as pytree

_MARK = "was_on_gpu"


def marked(tensor: torch.Tensor) -> torch.Tensor:
    vars(tensor)[_MARK] = True
    return tensor


def is_for_gpu(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu or _MARK in vars(tensor)


def mark_where(tree: Any, was_on_gpu: Callable[[torch.Tensor], bool]) -> None:
    for leaf in pytree.tree_leaves(tree):
        if isinstance(leaf, torch.Tensor) and was_on_gpu(leaf):
            marked(leaf)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is no more than a view of its storage."""
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and not tensor.is_quantized
    return is_plain and tensor.layout is torch.strided and not (tensor.is_conj() or tensor.is_neg())


def bytes_under(tensor: torch.Tensor) -> torch.Tensor:
    """All of a dense tensor's storage."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def over(storage: torch.UntypedStorage, tensor: torch.Tensor) -> torch.Tensor:
    """A dense `tensor`, as the same view of a copy of its storage."""
    view = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return as_leaf(view, tensor)


def as_leaf(values: torch.Tensor, pattern: torch.Tensor) -> torch.Tensor:
    """`values`, as a parameter and with a gradient if `pattern` is such."""
    if type(pattern) is nn.Parameter:
        return nn.Parameter(values, pattern.requires_grad)
    return values.requires_grad_(pattern.requires_grad)


class Placer:
    """Moves marked tensors to a device. Those that share memory go on sharing it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # By the id of what is on the host, which is held so that no id is used again.
        self._placed: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._held: list[Any] = []

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._once(tensor, lambda: self._moved(tensor)) if is_for_gpu(tensor) else tensor

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        if not is_dense(tensor):
            return as_leaf(tensor.detach().to(self.device), tensor)
        storage = self._once(
            tensor.untyped_storage(), lambda: bytes_under(tensor).to(self.device).untyped_storage()
        )
        return over(storage, tensor)

    def _once(self, source: Any, move: Callable[[], Any]) -> Any:
        if (placed := self._placed.get(id(source))) is None:
            placed = self._placed[id(source)] = move()
            self._held.append(source)
        return placed

    def tree(self, tree: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, self, tree)
