"""Samples that were copied out of their sources, so that those can be freed."""

import numpy as np

from cltoolkit.base.keys import key_of
from cltoolkit.data import digests
from cltoolkit.data.images.records import ImageRecord
from cltoolkit.data.source import InMemoryImages, Sample, Source


class Copies(Source):
    """They keep the ids that they had."""

    def __init__(self, samples: list[Sample], ids: np.ndarray) -> None:
        self.samples = samples
        self._original_ids = ids

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, row: int) -> Sample:
        return self.samples[row]

    def fingerprint(self) -> int:
        return key_of(self.digests(np.arange(len(self))))

    def digests(self, rows: np.ndarray) -> np.ndarray:
        return np.array([digests.of_value(self.samples[row][:2]) for row in rows], np.int64)

    def _ids(self, rows: np.ndarray) -> np.ndarray:
        return self._original_ids[rows]


class ImageCopies(Copies, InMemoryImages):
    def __init__(self, samples: list[Sample], ids: np.ndarray) -> None:
        super().__init__(samples, ids)
        self._table = np.array([sample.x.record() for sample in samples], np.int64)

    def __reduce__(self) -> tuple[type, tuple[list[Sample], np.ndarray]]:
        return ImageCopies, (self.samples, self._original_ids)  # the table holds addresses

    def records(self, rows: np.ndarray) -> np.ndarray:
        return self._table[rows]


def copies_of(samples: list[Sample], ids: np.ndarray) -> Copies:
    are_images = all(isinstance(sample.x, ImageRecord) for sample in samples)
    return ImageCopies(samples, ids) if are_images else Copies(samples, ids)
