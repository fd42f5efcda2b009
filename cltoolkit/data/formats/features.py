"""Rows of numbers that go to the model as they are, such as a frozen backbone's features."""

from functools import cached_property

import numpy as np
import torch

from cltoolkit.base.keys import key_of
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.source import Sample, Source


class TableSource(Source):
    is_table = True

    def __init__(self, table: np.ndarray, ids: np.ndarray) -> None:
        super().__init__(len(table))
        self.table = table
        self._ids = ids

    @cached_property
    def identity(self) -> int:
        return key_of(self._ids)

    def ids(self, rows: np.ndarray) -> np.ndarray:
        return self._ids[rows]

    def sample(self, row: int) -> Sample:
        return Sample(torch.from_numpy(self.table[row].copy()), None)

    def empty_columns(self, count: int) -> list[np.ndarray]:
        return [np.empty((count, *self.table.shape[1:]), self.table.dtype)]

    def gather(self, rows: np.ndarray, places: np.ndarray, columns: list[np.ndarray]) -> None:
        columns[0][places] = self.table[rows]

    def obstacle(self, may_run_code: bool) -> str | None:
        return "the samples are features, not images"


def is_table(images: Dataset) -> bool:
    """Whether all its rows can be gathered."""
    if not any(source.is_table for source in images.sources):
        return False
    used = images.compact().sources
    return bool(used) and all(source.is_table for source in used)


def are_features(images: Dataset) -> bool:
    return is_table(images) and not images.has_own_targets
