"""A rank has the rows `[first::world]` of a global batch. The ranks take turns at `first`."""

import torch


def is_a_share(own, whole, world):
    return any(_are_equal(own, whole[first::world]) for first in range(world))


def are_the_shares(parts, whole):
    """Of all ranks, in their order."""
    world = len(parts)
    return any(
        all(
            _are_equal(own, whole[(rank + turn) % world :: world]) for rank, own in enumerate(parts)
        )
        for turn in range(world)
    )


def are_shares_of_each(own, batches, world):
    return all(is_a_share(*pair, world) for pair in zip(own, batches, strict=True))


def _are_equal(first, second):
    if isinstance(first, list):
        return first == second
    return first.shape == second.shape and torch.allclose(first, second, atol=1e-6)
