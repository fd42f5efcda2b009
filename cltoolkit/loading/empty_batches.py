"""A collate function for ranks that get no rows."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import default_collate

from cltoolkit.data import fields


class EmptySafeCollate:
    """A DataLoader's `collate_fn` that turns an empty batch into tensors with no rows.

    A rank's batch is empty when the global batch has fewer rows than there are ranks.

    Args:
        dataset: The DataLoader's dataset. An empty batch takes its shapes from `dataset[0]`.
        collate_fn: Collates every batch that has rows.
    """

    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Any] = default_collate) -> None:
        self.dataset = dataset
        self.collate_fn = collate_fn

    def __call__(self, samples: list[Any]) -> Any:
        if samples:
            return self.collate_fn(samples)
        return fields.take(self.collate_fn([self.dataset[0]]), slice(0))
