"""Checks a dataset and its transform against the contract of docs/own-data.md."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np

from cltoolkit.base.console import log, say
from cltoolkit.base.errors import InputError, whole_number
from cltoolkit.base.keys import key_of
from cltoolkit.data import digests
from cltoolkit.data.convert import as_dataset
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.index import spread
from cltoolkit.data.source import Source
from cltoolkit.data.user_code import isolation
from cltoolkit.data.user_code.samples import whole
from cltoolkit.data.user_code.seeding import seed_generators
from cltoolkit.data.user_code.torch_dataset import TorchDataset
from cltoolkit.loading.loader import make_loader

Value = TypeVar("Value")

_BATCH_SIZE = 8
_SEEDABLE = (
    "Draw from the global generators of torch, numpy or random, or from one that is kept as an "
    "attribute"
)


def check_dataset(
    dataset: Any,
    transform: Any = None,
    *,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    samples: int | None = 1000,
) -> None:
    """Raise AssertionError unless a dataset gives the same batches however it is loaded.

    Each sample must load, have the label that is listed for it, and depend only on its row and the
    seed. Batches must be equal with no workers and with two. Everything runs in throwaway
    processes, so the dataset and the transform stay as they are.

    Args:
        dataset: A map-style torch dataset, or a `data.Source`.
        transform: As for `make_loader`.
        collate_fn: As for `make_loader`.
        samples: How many rows to check, from all over the dataset. With None, all are.
    """
    if samples is not None:
        whole_number("samples", samples, 1)
    try:
        size = _isolated(partial(_length, dataset))
        positions = spread(size, samples or size)
        _check_samples(dataset, positions)
        _check_labels(dataset, positions)
        _check_fingerprint(dataset)
        _check_batches(partial(_batches, dataset, positions, transform, collate_fn))
    except (InputError, isolation.ForkError) as error:
        raise AssertionError(str(error)) from None
    say(f"The dataset passes: {len(positions):,} of its {size:,} samples have been checked.")


def _isolated(work: Callable[[], Value]) -> Value:
    (result,) = isolation.stream(lambda: [work()])
    return result


def _length(dataset: Any) -> int:
    data = as_dataset(dataset)
    if not len(data):
        raise InputError("The dataset has no samples.")
    for source in data.user_sources:
        if not source.is_fork_safe:
            raise InputError(
                f"{source._title} cannot be read in a forked process, so it gets no workers, and "
                "cannot be checked. Start its threads, and open its connections, at the first read."
            )
    return len(data)


def _check_samples(dataset: Any, positions: np.ndarray) -> None:
    first, again = (_isolated(partial(_read, dataset, positions)) for _ in range(2))
    _require_same(
        positions,
        first,
        again,
        f"differs from one process to the next, under one seed. {_SEEDABLE}.",
    )
    backwards = _isolated(partial(_read, dataset, positions[::-1]))[::-1]
    _require_same(
        positions,
        first,
        backwards,
        "depends on the rows that were read before it, and each worker reads other rows. Keep no "
        f"counter or iterator in the dataset. {_SEEDABLE}.",
    )


def _check_labels(dataset: Any, positions: np.ndarray) -> None:
    def labels(seed: int) -> list[Any]:
        samples = _samples(as_dataset(dataset), positions, seed)
        return [whole(sample.y) for _, _, sample in samples]

    first, second = (_isolated(partial(labels, seed)) for seed in range(2))
    _require_same(
        positions,
        first,
        second,
        "has another label at each read. Draw random labels once, when the dataset is made.",
    )


def _require_same(positions: np.ndarray, first: list[int], second: list[int], how: str) -> None:
    for position, one, other in zip(positions, first, second, strict=True):
        if one != other:
            raise InputError(f"Sample {position} {how}")


def _read(dataset: Any, positions: np.ndarray) -> list[int]:
    """Return the digest of each sample, and check that the next read leaves it alone."""
    found: list[int] = []
    previous = None
    for position, source, sample in _samples(as_dataset(dataset), positions):
        if previous is not None and digests.of_value(previous) != found[-1]:
            raise InputError(
                f"Reading sample {position} overwrites the sample before it. Return a copy, and "
                "not a buffer that is used again."
            )
        previous = sample[:3] if isinstance(source, TorchDataset) else None
        found.append(digests.of_value(sample[:3]))
    return found


def _samples(
    data: Dataset, positions: np.ndarray, seed: int = 0
) -> Iterator[tuple[int, Source, Any]]:
    some = data.take(positions)
    for position, place, row in zip(positions.tolist(), some.source_of, some.rows, strict=True):
        source = some.sources[place]
        seed_generators(key_of(seed, position), getattr(source, "generators", {}))
        try:
            yield position, source, source[int(row)]
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"Sample {position} raises {error!r}.") from error


def _check_fingerprint(dataset: Any) -> None:
    if isinstance(dataset, Source) and len({_isolated(dataset.fingerprint) for _ in range(2)}) > 1:
        raise InputError(
            f"{dataset._title}.fingerprint() differs from one process to the next, so no run could "
            "resume. Compute it from the data alone, as cltoolkit.data.file_digest does."
        )


def _batches(
    dataset: Any, positions: np.ndarray, transform: Any, collate_fn: Any, workers: int
) -> list[int]:
    """The second epoch shows what the first has left behind in a transform or in the dataset."""
    log.setLevel("ERROR")
    some = as_dataset(dataset).take(positions)
    with tempfile.TemporaryDirectory() as cache:
        settings = {"backend": "torch", "workers": workers, "cache_dir": cache}
        with make_loader(
            some,
            _BATCH_SIZE,
            transform=transform,
            collate_fn=collate_fn,
            **settings,  # type: ignore[arg-type]
        ) as loader:
            return [digests.of_value([batch.x, batch.y]) for _ in range(2) for batch in loader]


def _check_batches(batches: Callable[[int], Iterable[int]]) -> None:
    if _isolated(partial(batches, 0)) != _isolated(partial(batches, 2)):
        raise InputError(
            "The batches differ between no workers and two. The transform or the dataset keeps "
            "something from one sample to the next, changes the stored data in place, or shares a "
            "connection that was opened before the workers started. Keep no counter, work on "
            "copies, and open connections at the first read."
        )
