"""The engine: what lives across epochs and experiences, and picks the backend for each pass."""

from collections.abc import Generator
from dataclasses import replace

import torch

from cltoolkit import distributed
from cltoolkit.augment.pipelines import Pipelines
from cltoolkit.base.console import log, say
from cltoolkit.base.errors import InputError
from cltoolkit.base.options import LoaderOptions
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.formats.features import are_features
from cltoolkit.loading import node
from cltoolkit.loading.batch import Backend, Batch, Pass, sampled_pass
from cltoolkit.loading.ffcv.backend import FfcvBackend
from cltoolkit.loading.ffcv.setup import NO_SETUP, FfcvSetup
from cltoolkit.loading.gather import GatherBackend
from cltoolkit.loading.packed import PackedBackend, Threads
from cltoolkit.loading.prefetcher import DevicePrefetcher
from cltoolkit.loading.readers import Readers
from cltoolkit.loading.resident import ResidentBackend
from cltoolkit.loading.stores import OpenStores
from cltoolkit.loading.tuning import tune
from cltoolkit.loading.workers.backend import TorchBackend
from cltoolkit.sampling.sampler import DistributedGroupSampler


class Engine:
    """Runs one pass at a time."""

    def __init__(
        self,
        options: LoaderOptions,
        device: torch.device,
        *,
        channels_last: bool = False,
        beside_model: bool = False,
        quiet: bool = False,
        ffcv: FfcvSetup = NO_SETUP,
    ) -> None:
        ffcv.require_backend(options.backend)
        self.options = options
        self.tuning = tuning = tune(node.inspect(), options, device)
        node_cpus = tuning.node.cpus_per_rank * tuning.node.local_ranks
        self.stores = stores = OpenStores(options, node_cpus, tuning.node.memory)
        self._prefetcher = DevicePrefetcher(device, tuning.pin_memory, channels_last)
        self._announcer = announcer = _Announcer(quiet)
        self._running: Generator[Batch, None, None] | None = None

        is_busy = beside_model and device.type == "cpu" and options.workers is None
        readers = Readers(stores, packs_user_code=options.backend == "packed")
        packed: list[Backend] = [
            PackedBackend(readers, Threads(tuning.workers, is_busy), device, tuning)
        ]
        if device.type == "cuda" and options.resident_megabytes:
            packed.insert(0, ResidentBackend(readers, device, options.resident_megabytes * 2**20))
        self.ffcv = FfcvBackend(stores, ffcv, device, tuning, is_busy, announcer.say)
        self.workers = TorchBackend(stores, device, tuning, options)
        in_order: dict[str, list[Backend]] = {
            "auto": [*packed, self.workers],
            "packed": packed,
            "torch": [self.workers],
            "ffcv": [self.ffcv],
            "prefer-ffcv": [self.ffcv, *packed, self.workers],
        }
        self._gather = GatherBackend()
        self._backends = in_order[options.backend]
        if distributed.local_rank() == 0 and not quiet:
            log.info(f"Node {tuning.describe()}")

    def choose(self, data: Dataset, pipelines: Pipelines, evaluation: bool) -> tuple[Backend, str]:
        """Return the first backend that can serve `data`, and why it is that one."""
        if self._gather.unsupported(data, pipelines, evaluation) is None:
            return self._gather, "the rows are numbers already, and need no worker"
        reasons: dict[str, str] = {}
        for backend in self._backends:
            if (reason := backend.unsupported(data, pipelines, evaluation)) is None:
                return backend, self._why(backend, reasons)
            reasons[backend.name] = reason
        raise InputError(
            f'The {backend.name} backend cannot be used: {reason}. Use "auto" or "torch".'
        )

    def _why(self, chosen: Backend, reasons: dict[str, str]) -> str:
        first = self._backends[0].name
        if chosen.name != first:
            return f"not FFCV, since {reasons[first]}" if first == "ffcv" else reasons[first]
        return "the whole transform is fused" if self.options.backend == "auto" else "as asked"

    def prepare(self, data: Dataset, pipelines: Pipelines, evaluation: bool = False) -> Backend:
        """Build the stores that a pass over `data` will read, and return its backend."""
        backend, why = self.choose(data, pipelines, evaluation)
        # FFCV says its way for each pass. For features, their images' backend has been named.
        if backend is not self.ffcv and not are_features(data):
            self._announcer.say(f"{backend.name} ({why})", topic=backend.name)
        backend.prepare(data)
        return backend

    def batches(self, work: Pass) -> Generator[Batch, None, None]:
        """Return the batches of `work`. This ends the pass before it, if that is still open."""
        self.end_pass()
        backend = self.prepare(work.data, work.pipelines, work.evaluation)
        self._running = self._prefetcher.batches(backend.chunks(work), work.world)
        return self._running

    def warm_up(self, data: Dataset, pipelines: Pipelines) -> str:
        """Pack `data` and load its kernels ahead of training. Returns the backend's name."""
        backend = self.prepare(data, pipelines)
        if backend is not self.workers:  # which must start with the real batch size
            one_row_each = DistributedGroupSampler([1], distributed.world_size(), epoch_group=None)
            list(self.batches(replace(sampled_pass(data, pipelines, one_row_each, 0), stop=1)))
        return backend.name

    def is_running(self, batches: Generator[Batch, None, None]) -> bool:
        return batches is self._running

    def end_pass(self) -> None:
        if self._running is not None:
            self._running.close()
            self._running = None

    def close(self) -> None:
        """Stop all threads and workers. A later pass starts new ones."""
        self.end_pass()
        for backend in self._backends:
            backend.close()


class _Announcer:
    """Names each backend once."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._topics: set[str] = set()

    def say(self, text: str, topic: str | None = None) -> None:
        if (topic or text) not in self._topics and not self._quiet:
            self._topics.add(topic or text)
            say(f"Loader backend: {text}")
