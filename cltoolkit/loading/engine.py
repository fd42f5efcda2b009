"""The engine: what lives across epochs and experiences, and picks the backend for each pass."""

from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

import torch

from cltoolkit import distributed
from cltoolkit.augment.pipelines import Pipelines
from cltoolkit.base.console import log, say
from cltoolkit.base.errors import InputError
from cltoolkit.base.options import LoaderOptions
from cltoolkit.data.dataset import Dataset, lacks_labels
from cltoolkit.data.formats.beton_format import load_ffcv
from cltoolkit.data.formats.features import are_features, is_table
from cltoolkit.data.source import Source
from cltoolkit.data.store.reader import Store
from cltoolkit.loading import gather, node
from cltoolkit.loading.batch import Batch, Pass, sampled_pass
from cltoolkit.loading.ffcv.backend import FfcvBackend, Way, way_of
from cltoolkit.loading.ffcv.files import BetonFiles
from cltoolkit.loading.ffcv.setup import NO_SETUP, FfcvSetup
from cltoolkit.loading.packed import PackedBackend, Threads
from cltoolkit.loading.prefetcher import DeviceFeed
from cltoolkit.loading.readers import Readers
from cltoolkit.loading.resident import ResidentBackend
from cltoolkit.loading.tuning import tune
from cltoolkit.loading.workers import transfer
from cltoolkit.loading.workers.backend import TorchBackend
from cltoolkit.sampling.sampler import DistributedGroupSampler

_NOT_FFCV = "not FFCV, since "
_OWN_TARGETS = "the samples have targets of their own"


def choose(asked: str, data: Dataset, pipelines: Pipelines, has_collate: bool) -> tuple[str, str]:
    """The backend that serves `data`, and why."""
    if is_table(data) and not has_collate:
        if data.has_own_targets and any(pipeline.steps for pipeline in pipelines.each):
            raise InputError("Tokens go to the model as they are. Leave the transform out.")
        return "gather", "the rows are numbers already, and need no worker"
    if asked == "torch":
        return "torch", "as asked"
    obstacle = "there is a collate_fn" if has_collate else pipelines.reason
    if data.has_own_targets:
        obstacle = obstacle or _OWN_TARGETS
    in_data = (source.obstacle(may_run_code=asked != "auto") for source in data.sources)
    obstacle = obstacle or next(filter(None, in_data), None)
    if obstacle is None and lacks_labels(data):
        obstacle = _OWN_TARGETS
    if obstacle is not None:
        if asked in ("packed", "ffcv"):
            raise InputError(
                f'The {asked} backend cannot be used: {obstacle}. Use "auto" or "torch".'
            )
        return "torch", obstacle if asked == "auto" else _NOT_FFCV + obstacle
    if asked in ("auto", "packed"):
        return "packed", "the whole transform is fused" if asked == "auto" else "as asked"
    try:
        load_ffcv()
    except InputError as error:
        if asked == "ffcv":
            raise
        return choose("auto", data, pipelines, has_collate)[0], str(error).rstrip(".")
    return "ffcv", "as asked"


class Engine:
    """Runs one pass at a time."""

    def __init__(
        self,
        options: LoaderOptions,
        device: torch.device,
        *,
        channels_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        beside_model: bool = False,
        quiet: bool = False,
        ffcv: FfcvSetup = NO_SETUP,
    ) -> None:
        self.options = options
        self._collate_fn = collate_fn
        self.rank = distributed.rank()
        self.world = distributed.world_size()
        self.tuning = tune(node.inspect(), options, device)
        node_cpus = self.tuning.node.cpus_per_rank * self.tuning.node.local_ranks
        self.readers = Readers(options, node_cpus)
        self._ffcv = ffcv
        self._betons = BetonFiles(self.readers, ffcv.has_operations)
        self._busy = beside_model and device.type == "cpu" and options.workers is None
        self._feed = DeviceFeed(device, self.tuning.pin_memory, channels_last)
        limit = options.resident_megabytes * 2**20 if device.type == "cuda" else 0
        self._resident = ResidentBackend(self.readers, self._feed, limit) if limit else None
        self._backends: dict[str, TorchBackend | FfcvBackend | PackedBackend] = {}
        self._quiet = quiet
        self._announced: set[str] = set()
        self._running: Generator[Batch, None, None] | None = None
        if distributed.local_rank() == 0 and not quiet:
            log.info(f"Node {self.tuning.describe()}")

    def choice(self, data: Dataset, pipelines: Pipelines, evaluation: bool) -> tuple[str, str]:
        """The backend that serves `data`, and why. This builds no store."""
        asked = self.options.backend
        has_collate = self._collate_fn is not None
        if self._ffcv.operations(evaluation) is None:
            return choose(asked, data, pipelines, has_collate)
        # No other backend can stand in for FFCV's own operations.
        if asked not in ("ffcv", "prefer-ffcv"):
            raise InputError(
                f"The {asked} backend cannot run an FFCV pipeline. Use the ffcv backend, or give a "
                "torchvision transform in its place."
            )
        name, why = choose("prefer-ffcv", data, Pipelines(None), has_collate)
        obstacle = self.ffcv_obstacle(data) if name == "ffcv" else why.removeprefix(_NOT_FFCV)
        if obstacle is not None:
            raise InputError(
                f"The FFCV pipeline cannot run, since {obstacle}. It needs RGB images in one "
                ".beton file. Write one with cltoolkit.data.write_beton and open it with "
                "from_beton, or give a torchvision transform in the pipeline's place."
            )
        return name, why

    def ffcv_obstacle(self, data: Dataset) -> str | None:
        """Why no `ffcv.Loader` can read `data`, if none can."""
        return self._betons.obstacle(data)

    def ffcv_way(self, work: Pass) -> Way:
        """How the ffcv backend serves `work`. It says so the first time."""
        way = way_of(work, self.ffcv_obstacle(work.data))
        self._announce(way.why, f"ffcv ({way.why})")
        return way

    def _announce(self, topic: str, text: str) -> None:
        if topic not in self._announced and not self._quiet:
            self._announced.add(topic)
            say(f"Loader backend: {text}")

    def expect(self, data: Dataset) -> None:
        """Let workers that start later inherit these datasets, so that they are never copied."""
        for source in data.sources:
            if source.is_users_code:
                transfer.register(source)

    def prepare(self, data: Dataset, pipelines: Pipelines, evaluation: bool = False) -> str:
        """Build the stores that a pass over `data` will read, and return its backend."""
        name, why = self.choice(data, pipelines, evaluation)
        if name != "ffcv":  # which way it takes depends on the pass
            self._announce(name, f"{name} ({why})")
        if name == "torch":
            self.backend(name).open_stores(data)
        elif name != "gather":
            for source in data.sources:
                (self._betons if name == "ffcv" else self.readers).of(source)
        return name

    def store_of(self, source: Source) -> Store | None:
        """A store of `source` that is already open."""
        return self._betons.store_of(source) or self.readers.store_of(source)

    def batches(self, work: Pass) -> Generator[Batch, None, None]:
        """The batches of `work`. This ends the pass before it, if that is still open."""
        self.end_pass()
        if are_features(work.data):  # whose images' backend has been announced
            name = "gather"
        else:
            name = self.prepare(work.data, work.pipelines, work.evaluation)
        if name == "gather":
            self._running = gather.batches(work, self._feed)
            return self._running
        backend = self.backend(name)
        if name != "torch":
            work.data.resolve_labels()
        if name == "packed" and self._resident is not None and self._resident.suits(work):
            backend = self._resident
        if name == "ffcv":
            self._running = backend.batches(work, self.ffcv_way(work))
        else:
            self._running = backend.batches(work)
        assert self._running is not None
        return self._running

    def backend(self, name: str) -> Any:
        if name not in self._backends:
            self._backends[name] = self._new_backend(name)
        return self._backends[name]

    def _new_backend(self, name: str) -> TorchBackend | FfcvBackend | PackedBackend:
        if name == "torch":
            use_stores = self.options.backend != "torch"
            return TorchBackend(self.readers, self._feed, self.tuning, self._collate_fn, use_stores)
        if name == "ffcv":
            return FfcvBackend(self._betons, self._ffcv, self._feed, self.tuning, self._busy)
        threads = Threads(self.tuning.workers, self._busy)
        return PackedBackend(threads, self.readers.records, self._feed, self.tuning)

    def warm_up(self, data: Dataset, pipelines: Pipelines) -> str:
        """Pack `data` and load its kernels ahead of training. Returns the backend."""
        name = self.prepare(data, pipelines)
        if name != "torch":  # its workers must start with the real batch size
            one_row_each = DistributedGroupSampler([1], self.world, epoch_group=None)
            list(self.batches(replace(sampled_pass(data, pipelines, one_row_each, 0), stop=1)))
        return name

    def is_running(self, batches: Generator[Batch, None, None]) -> bool:
        return batches is self._running

    def end_pass(self) -> None:
        if self._running is not None:
            self._running.close()
            self._running = None

    def close(self) -> None:
        """Stop all threads and workers. A later pass starts new ones."""
        self.end_pass()
        while self._backends:
            self._backends.popitem()[1].close()
