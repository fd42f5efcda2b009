"""Builds an experiment's stores ahead of training."""

from collections.abc import Iterator

import torch

from cltoolkit.augment.pipelines import Pipelines
from cltoolkit.base.console import say
from cltoolkit.base.errors import InputError, Interrupted
from cltoolkit.benchmarks import Benchmark
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.store.packing import check
from cltoolkit.data.store.reader import Store
from cltoolkit.experiment.benchmark import build_benchmark
from cltoolkit.experiment.schema import Config
from cltoolkit.loading.engine import Engine
from cltoolkit.loading.stores import lies_in_files
from cltoolkit.recording import preemption


def needs_packing(config: Config) -> bool:
    """Whether the run reads from stores. It does not check whether they are built already."""
    benchmark = build_benchmark(config)
    backend = benchmark.loader_options(config.loader).backend
    if backend != "auto":
        return backend != "torch"
    first, *_ = next(_datasets(benchmark))
    return any(map(lies_in_files, first.sources))


def pack(config: Config) -> list[Store]:
    """Build the stores that are missing or stale, and return all that the run will read."""
    benchmark = build_benchmark(config)
    options = benchmark.loader_options(config.loader).model_copy(update={"stage_dir": None})
    engine = Engine(options, torch.device("cpu"), quiet=True, ffcv=benchmark.ffcv)
    stores: dict[Store | None, None] = {}

    def pack_all() -> None:
        for images, pipelines, evaluation in _datasets(benchmark):
            engine.prepare(images, pipelines, evaluation)
            stores.update(dict.fromkeys(map(engine.stores.open_store, images.sources)))

    with preemption.listening():
        signal = preemption.stoppable(pack_all)[1] or preemption.received()
    engine.close()
    if signal:
        say("Stopped. Run the same command again to go on.")
        raise Interrupted(signal, 0)
    return [store for store in stores if store is not None]


def checked(config: Config) -> list[Store]:
    """As `pack`, but every byte is compared with its checksum."""
    stores = pack(config)
    damaged = {path: store for store in stores for path in check(store)}
    for path, store in damaged.items():
        if not store.can_be_packed_again:
            raise InputError(f"{path} is damaged. Restore it from a copy.")
    return pack(config) if damaged else stores


def _datasets(benchmark: Benchmark) -> Iterator[tuple[Dataset, Pipelines, bool]]:
    """All that can be packed in advance, and whether each is for evaluation.

    A run packs for itself what it makes as it goes.
    """
    training = Pipelines(benchmark.transform)
    evaluation = Pipelines(benchmark.eval_transform)
    stream = benchmark.stream
    for experience in stream if stream.ends and stream.keep_past else [stream[0]]:
        yield experience.train.compact(), training, False
        if experience.test is not None:
            yield experience.test.compact(), evaluation, True
