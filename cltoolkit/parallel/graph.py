"""What the present step's autograd graph holds, beyond the loss that a strategy wrote.

A rank or a micro-batch with no rows runs the model on a *filler* row, which keeps it in step with
the others. The filler adds zeros to the gradients, but it must not count as a use of a weight: an
expert that it alone has reached would then be decayed.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

_FILLER = "cltoolkit.filler"  # in a node's metadata


@dataclass
class _Contents:
    has_collectives: bool = False  # so its backward pass communicates
    has_fillers: bool = False


contents = _Contents()


def begin_step() -> None:
    contents.has_collectives = contents.has_fillers = False


def note_filler(output: Any) -> None:
    for leaf in pytree.tree_leaves(output):
        if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
            leaf.grad_fn.metadata[_FILLER] = True  # type: ignore[index]
            contents.has_fillers = True


def used_by_fillers_alone(loss: torch.Tensor) -> set[torch.Tensor]:
    """The weights that `loss` reaches only through a filler, and that have no gradient yet."""
    if not contents.has_fillers:
        return set()
    real = _reached(loss.grad_fn, stop_at_fillers=True)
    nodes = _reached(loss.grad_fn, stop_at_fillers=False) - real
    weights = (node.variable for node in nodes if hasattr(node, "variable"))
    return {weight for weight in weights if weight.grad is None}


def _reached(root: Any, stop_at_fillers: bool) -> set[Any]:
    found = set()
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if node is None or node in found or (stop_at_fillers and _FILLER in node.metadata):
            continue
        found.add(node)
        waiting += [following for following, _ in node.next_functions]
    return found
