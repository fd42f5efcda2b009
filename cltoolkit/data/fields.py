"""Inputs and outputs that are a tensor, or dicts and lists of tensors with the rows first."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

MASK = "attention_mask"
IGNORED = -100  # a target that does not count, as torch's losses have it


def first_tensor(tree: Any) -> torch.Tensor | None:
    if isinstance(tree, torch.Tensor):
        return tree
    return next((leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)), None)


def row_count(tree: Any) -> int:
    tensor = first_tensor(tree)
    return len(tree if tensor is None else tensor)


def take(tree: Any, where: slice | torch.Tensor) -> Any:
    """The rows `where` of each tensor. One with no dimensions has no rows, and stays."""
    if isinstance(tree, torch.Tensor):
        return tree[where]
    return pytree.tree_map_only(torch.Tensor, lambda leaf: leaf[where] if leaf.ndim else leaf, tree)


def joined(trees: list[Any]) -> Any:
    """The rows of all `trees`, in order."""
    if len(trees) == 1:
        return trees[0]
    return pytree.tree_map(lambda *leaves: None if leaves[0] is None else torch.cat(leaves), *trees)


def one_row_of_zeros(tree: Any) -> Any:
    """Its attention masks are ones, since attention to nothing can be NaN."""

    def row(path: Any, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        is_mask = bool(path) and getattr(path[-1], "key", None) == MASK
        return leaf.new_full((1, *leaf.shape[1:]), is_mask)

    return pytree.tree_map_with_path(row, tree)


def padded(xs: list[Any], ys: list[Any]) -> tuple[list[Any], list[Any]]:
    """Samples that are sequences with an attention mask, each as long as the longest."""
    if not all(isinstance(x, Mapping) and getattr(x.get(MASK), "ndim", 0) == 1 for x in xs):
        return xs, ys
    lengths = [len(x[MASK]) for x in xs]
    longest = max(lengths)

    def column(values: list[Any], fill: int) -> list[Any]:
        pairs = list(zip(values, lengths, strict=True))
        if not all(getattr(value, "shape", ())[:1] == (length,) for value, length in pairs):
            return values  # it has no value for each token
        tensors = [(torch.as_tensor(value), longest - length) for value, length in pairs]
        return [torch.cat([t, t.new_full((gap, *t.shape[1:]), fill)]) for t, gap in tensors]

    if min(lengths) == longest:
        return xs, ys
    columns = {name: column([x[name] for x in xs], 0) for name in xs[0]}
    rows = [{name: values[row] for name, values in columns.items()} for row in range(len(xs))]
    return rows, column(ys, IGNORED)


def uploaded(values: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy host values to `device`, with no wait for the work that is queued there."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
