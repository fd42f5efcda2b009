"""Sources: the leaves that hold samples. A sample's identity is (source, row)."""

import itertools
import os
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from cltoolkit import distributed
from cltoolkit.base import heartbeat
from cltoolkit.base.errors import InputError
from cltoolkit.base.keys import key_of
from cltoolkit.data.decoding import Encoding, as_pixels, read_file
from cltoolkit.data.records import ADDRESS, COLUMNS, RAW, Sample

UNREAD = -1  # a label or task that is only known once the sample is read
_STAT_THREADS = 16  # a shared filesystem answers many requests at once
_STAT_BLOCK = 4096

serials = itertools.count()


class Item(NamedTuple):
    """What a user's dataset returned for one row."""

    x: Any
    y: Any
    task: Any = None


class Source:
    """A fixed list of samples."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.serial = next(serials)  # orders sources by age, in this process

    def __len__(self) -> int:
        return self.size

    @cached_property
    def identity(self) -> int:
        """The same in every process and on every machine that has this data."""
        raise NotImplementedError

    @cached_property
    def fingerprint(self) -> int:
        """Changes with the data, as far as that can be told without reading all of it again."""
        return self.identity

    def ids(self, rows: np.ndarray) -> np.ndarray:
        """Sample ids: the row in the low 32 bits, and a hash of the source above them."""
        return rows + (self.identity >> 32 << 32)

    def sample(self, row: int) -> Sample | Item:
        raise NotImplementedError


class ArraySource(Source):
    """Images in one uint8 array of shape [N, height, width, channels], read in place."""

    def __init__(self, pixels: np.ndarray) -> None:
        super().__init__(len(pixels))
        self.pixels = np.ascontiguousarray(pixels)

    @cached_property
    def identity(self) -> int:
        return key_of(str(self.pixels.shape), self.pixels)

    def sample(self, row: int) -> Sample:
        return Sample.raw(self.pixels[row])

    def records(self, rows: np.ndarray) -> np.ndarray:
        _, height, width, channels = self.pixels.shape
        stride = height * width * channels
        table = np.empty((len(rows), COLUMNS), np.int64)
        table[:] = 0, stride, height, width, channels, RAW, 0
        table[:, ADDRESS] = self.pixels.ctypes.data + rows * stride
        return table


class FileSource(Source):
    """Image files below `root`. The names are two arrays, so forked workers never copy them."""

    def __init__(self, root: Path, names: Sequence[str], channels: int = 3) -> None:
        super().__init__(len(names))
        self.root, self.channels = root, channels
        encoded = [os.fsencode(name) for name in names]
        self._names = np.frombuffer(b"".join(encoded), np.uint8)
        self._ends = np.cumsum([0, *map(len, encoded)])

    def name(self, row: int) -> str:
        return os.fsdecode(self._names[self._ends[row] : self._ends[row + 1]].tobytes())

    def path(self, row: int) -> Path:
        return self.root / self.name(row)

    @cached_property
    def identity(self) -> int:
        return key_of(self.root.name, self._names, self._ends, self.channels)

    @cached_property
    def fingerprint(self) -> int:
        """Names and sizes. Times are left out, so that a copy of the folder is the same data."""

        def look() -> int:
            return key_of(self._names, self._ends, self.channels, self.stat()[:, 0])

        return distributed.once(f"sizes/{key_of(str(self.root), self.identity)}", look)

    def stat(self) -> np.ndarray:
        """Each file's size, a key of its name, and a key of its name, size and times: [N, 3]."""

        def look(start: int) -> np.ndarray:
            rows = []
            for row in range(start, min(start + _STAT_BLOCK, self.size)):
                name = self.name(row)
                try:
                    found = os.stat(os.path.join(self.root, name))
                    state = found.st_size, found.st_mtime_ns, found.st_ctime_ns
                except OSError:  # reading it gives the error, with the remedy
                    state = 0, 0, 0
                rows.append((state[0], key_of(name), key_of(f"{name}{state}")))
            heartbeat.beat()
            return np.array(rows)

        with ThreadPoolExecutor(_STAT_THREADS) as pool:
            return np.concatenate(list(pool.map(look, range(0, self.size, _STAT_BLOCK))))

    def sample(self, row: int) -> Sample:
        return read_file(self.path(row), self.channels, Encoding("raw"))


class DatasetSource(Source):
    """A user's map-style dataset of (x, y) or (x, y, task)."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(len(dataset))
        self.dataset = dataset

    def sample(self, row: int) -> Item:
        return as_item(self.dataset[int(row)])

    @cached_property
    def identity(self) -> int:
        """Its length and a few of its samples, read under a fixed seed."""
        parts: list[Any] = [self.size]
        for row in sorted({0, self.size // 2, self.size - 1}) if self.size else []:
            with seeded(0):
                parts += map(_content, self.sample(row)[:2])
        return key_of(*parts)

    @cached_property
    def gives_fixed_pixels(self) -> bool:
        """Whether it returns uint8 images with no augmentation of its own, so can be stored."""
        with seeded(0):
            untouched = next_draws()
        readings = set()
        for _ in range(8):  # it may have a generator of its own
            with seeded(0):
                pixels = as_pixels(self.sample(0).x)
                if pixels is None or next_draws() != untouched:
                    return False
            readings.add(key_of(pixels))
        return len(readings) == 1

    @cached_property
    def labels(self) -> np.ndarray:
        """The label and task of every row, [N, 2], from one pass over the dataset."""
        labels = np.empty((self.size, 2), np.int64)
        with seeded(0):
            for row in range(self.size):
                item = self.sample(row)
                task = 0 if item.task is None else item.task
                labels[row] = self._number(row, "label", item.y), self._number(row, "task", task)
                heartbeat.beat()
        return labels

    def _number(self, row: int, kind: str, value: Any) -> int:
        array = np.asarray(value)
        if array.size != 1 or array.dtype.kind not in "biuf" or array < 0 or array % 1 != 0:
            raise InputError(
                f"Sample {row} of {type(self.dataset).__name__} has the {kind} {value!r}. "
                f"A {kind} must be a whole number from 0."
            )
        return int(array.item())


class CopySource(Source):
    """Samples that were copied out of their sources, so that those can be freed."""

    def __init__(self, samples: list[Sample | Item], ids: np.ndarray, table: np.ndarray) -> None:
        super().__init__(len(samples))
        self.samples, self._ids, self.table = samples, ids, table

    @cached_property
    def identity(self) -> int:
        return key_of(self._ids)

    def ids(self, rows: np.ndarray) -> np.ndarray:
        return self._ids[rows]

    def sample(self, row: int) -> Sample | Item:
        return self.samples[row]

    def records(self, rows: np.ndarray) -> np.ndarray:
        return self.table[rows]

    @property
    def holds_images(self) -> bool:
        return bool(self.table[:, ADDRESS].all())


def as_item(value: Any) -> Item:
    if not isinstance(value, tuple | list) or len(value) not in (2, 3):
        raise InputError(
            f"A dataset returned a {type(value).__name__} that is not (x, y) or (x, y, task). "
            "Wrap it in a dataset that returns one of those."
        )
    return Item(*value)


def _content(value: Any) -> Any:
    """Something hashable for `value` that holds no memory address."""
    pixels = as_pixels(value)
    if pixels is not None:
        return pixels
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value
    return str(value) if isinstance(value, int | float | str | np.number) else type(value).__name__


def seed_generators(key: int) -> None:
    """Seed the generators that users' datasets and transforms draw from."""
    torch.default_generator.manual_seed(key)
    random.seed(key)
    np.random.seed(key % 2**32)


def next_draws() -> tuple[float, ...]:
    """A draw from each of those generators. It shows whether any was used since it was seeded."""
    return torch.rand(()).item(), random.random(), np.random.random()


@contextmanager
def seeded(key: int) -> Iterator[None]:
    """Seed the generators for a block, and leave them as they were."""
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    seed_generators(key)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])
