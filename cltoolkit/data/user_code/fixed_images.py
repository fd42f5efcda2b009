"""A user's dataset of images as a source that can be packed, if it never augments them."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np

from cltoolkit import distributed
from cltoolkit.base.keys import key_of
from cltoolkit.data.images.forms import as_record
from cltoolkit.data.images.records import ImageRecord
from cltoolkit.data.source import Packable, Provenance
from cltoolkit.data.user_code.seeding import draws_in
from cltoolkit.data.user_code.torch_dataset import TorchDataset


class _NotFixedError(Exception):
    pass


class FixedImages(Packable):
    """Each row is read under two seeds first, since a store would keep one random draw for good."""

    def __init__(self, source: TorchDataset) -> None:
        self._source = source
        self._serial = source._serial

    def __len__(self) -> int:
        return len(self._source)

    @property
    def _title(self) -> str:
        return self._source._title

    @property
    def _provenance(self) -> Provenance:
        return Provenance(self._source.first_probe.legacy_key)

    @cached_property
    def _verdict(self) -> tuple[int, str | None]:
        """The fingerprint, or why there is none. One rank reads the dataset for all."""

        def read_all() -> tuple[int, str | None]:
            try:
                return key_of(self._digests), None
            except _NotFixedError as error:
                return 0, str(error)

        return distributed.once(f"fixed/{self._source.first_probe.key}", read_all)

    @property
    def unsupported_reason(self) -> str | None:
        return self._verdict[1]

    def fingerprint(self) -> int:
        return self._verdict[0]

    def digests(self, rows: np.ndarray) -> np.ndarray:
        return self._digests[rows]

    @cached_property
    def _digests(self) -> np.ndarray:
        digests = self._source.isolated(lambda: map(self._digest, range(len(self))))
        return np.fromiter(digests, np.int64, len(self))

    def _digest(self, row: int) -> int:
        source = self._source
        found = set()
        for key in range(1 + source.has_code):
            try:
                read = partial(source._unchecked, row)
                sample, has_drawn = draws_in(read, key, source.generators)
            except Exception as error:
                raise _NotFixedError(f"sample {row} of {self._title} raises {error!r}") from None
            source._check_label(row, sample.y)
            record = as_record(sample.x)
            if record is None:
                raise _NotFixedError(f"sample {row} of {self._title} is no grey or RGB uint8 image")
            found.add(key_of(row, record.height, record.data))
            if has_drawn or len(found) > 1:
                raise _NotFixedError(f"{self._title} augments its sample {row}")
        return found.pop()

    def read_image(self, row: int) -> ImageRecord:
        (record,) = self._images([row], threads=1)
        return record

    def _images(self, rows: Sequence[int], threads: int) -> Iterator[ImageRecord]:
        def records() -> Iterator[ImageRecord]:
            for row in rows:
                record = as_record(self._source[row].x)
                assert record is not None
                yield record.copy()

        return self._source.isolated(records)
