"""A frozen backbone's outputs, which take the place of its images."""

import numpy as np

from cltoolkit.base.keys import key_of
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.source import Gatherable


class Features(Gatherable):
    """They keep the ids of their images."""

    def __init__(self, table: np.ndarray, ids: np.ndarray) -> None:
        self.table = table
        self._image_ids = ids

    def __len__(self) -> int:
        return len(self.table)

    def gather(self, rows: np.ndarray) -> np.ndarray:
        return self.table[rows]

    def fingerprint(self) -> int:
        return key_of(self.table)

    def _ids(self, rows: np.ndarray) -> np.ndarray:
        return self._image_ids[rows]


def are_features(dataset: Dataset) -> bool:
    features = {source for source in dataset.sources if isinstance(source, Features)}
    return bool(features) and len(dataset) > 0 and features.issuperset(dataset.compact().sources)
