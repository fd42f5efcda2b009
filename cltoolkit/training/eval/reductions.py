"""Join or add up what a user's function gives for each batch of a pass, over all ranks."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from cltoolkit import distributed
from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.strategies.rows import Rows

Batches = Generator[Rows, None, None]
Function = Callable[[Rows], Any]  # gives a tensor, or a tuple, list or dict of them


def gathered(batches: Batches, size: int, function: Function) -> Any:
    """Return the values of all `size` samples in order, in the form that `function` gives."""
    wholes: list[torch.Tensor] = []
    with closing(batches):
        for rows in batches:
            parts, form = _tensors_in(function(rows), rows, "gather")
            wholes = wholes or [part.new_zeros(size, *part.shape[1:]) for part in parts]
            count = len(rows.index)
            if [(count, *whole.shape[1:]) for whole in wholes] != [part.shape for part in parts]:
                raise InputError(
                    f"The function of context.gather gives {[tuple(p.shape) for p in parts]} for "
                    f"{count} rows. It must give a value of one shape for each row, with the rows "
                    "first. For a sum over the rows, use context.sum."
                )
            for whole, part in zip(wholes, parts, strict=True):
                whole[rows.index.to(whole.device)] = part
    return pytree.tree_unflatten([_summed_over_ranks(whole) for whole in wholes], form)


def summed(batches: Batches, function: Function) -> Any:
    """Return the sum over all batches and ranks, in the form that `function` gives."""
    sums: dict[str, torch.Tensor] = {}  # by each tensor's path in the form
    with closing(batches):
        for rows in batches:
            found = function(rows)
            parts, form = _tensors_in(found, rows, "sum")
            paths = [pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(found)]
            if sums and sums.keys() != set(paths):
                raise _uneven(f"the keys {paths} for one batch and {list(sums)} for another")
            for path, part in zip(paths, parts, strict=True):
                if path in sums and sums[path].shape != part.shape:
                    raise _uneven(f"the shapes {tuple(sums[path].shape)} and {tuple(part.shape)}")
                addend = part.long() if part.dtype == torch.bool else part
                sums[path] = sums[path] + addend if path in sums else addend.clone()
    layout = key_of(*(f"{path}{sums[path].shape}" for path in sorted(sums)))
    highest, lowest = distributed.all_reduce_max([layout, -layout])
    if highest != -lowest:
        raise _uneven("other keys or shapes on one rank than on another")
    totals = {path: _summed_over_ranks(sums[path]) for path in sorted(sums)}
    return pytree.tree_unflatten([totals[path] for path in paths], form)


def _uneven(what: str) -> InputError:
    return InputError(
        f"The function of context.sum gives {what}. It must give the same keys and shapes for "
        "every batch, summed over its rows, as in rows.features.sum(0). For a sum by class, use a "
        "tensor with a row for each class."
    )


def _tensors_in(found: Any, rows: Rows, name: str) -> tuple[list[torch.Tensor], pytree.TreeSpec]:
    leaves, form = pytree.tree_flatten(found)
    for leaf in leaves:
        if not isinstance(leaf, torch.Tensor | np.ndarray | np.number | int | float):
            raise InputError(
                f"The function of context.{name} gives a {type(leaf).__name__}. It must return a "
                "tensor, or a tuple or dict of them."
            )
    device = rows.index.device
    return [
        leaf if torch.is_tensor(leaf) else torch.as_tensor(np.asarray(leaf), device=device)
        for leaf in leaves
    ], form


def _summed_over_ranks(values: torch.Tensor) -> torch.Tensor:
    if values.dtype == torch.bool:
        return distributed.all_reduce_sum(values.to(torch.uint8)).bool()
    return distributed.all_reduce_sum(values.contiguous())
