"""What `cltoolkit bench` measures: each loader alone, and the model alone, on this node."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace

import torch

from cltoolkit import distributed
from cltoolkit.base.errors import InputError
from cltoolkit.base.options import LoaderOptions, WandbOptions
from cltoolkit.experiment.build import build
from cltoolkit.experiment.schema import Config
from cltoolkit.loading.batch import Batch, sampled_pass
from cltoolkit.loading.engine import Engine
from cltoolkit.parallel.choice import parallelism_for
from cltoolkit.recording.metrics_logger import MetricsLogger
from cltoolkit.sampling import DistributedGroupSampler
from cltoolkit.training.reuse import UserObjects
from cltoolkit.training.run import build_run
from cltoolkit.training.storage import MemoryStorage

BACKENDS = ("packed", "ffcv", "torch")
_PLAIN = {"world_invariant": False}  # the timed steps have no keys for their rows
HEADROOM = 1.5  # a loader that is this much faster than the model keeps it fed
CLOSE_ENOUGH = 0.9  # of the fastest loader's speed; fewer workers are then the better choice


@dataclass
class Speeds:
    """In images per second, summed over this node's ranks."""

    global_batch_size: int
    model: float = 0
    loaders: dict[tuple[str, int], float] = field(default_factory=dict)  # by backend and workers
    unavailable: dict[str, str] = field(default_factory=dict)  # why, by backend

    @property
    def best(self) -> tuple[str, int]:
        enough = CLOSE_ENOUGH * max(self.loaders.values())
        return next(choice for choice, speed in self.loaders.items() if speed >= enough)

    @property
    def is_bound_by_data(self) -> bool:
        return self.loaders[self.best] < HEADROOM * self.model


def measure(config: Config, seconds: float) -> Speeds:
    """Time each for about `seconds`, on the first experience, with full batches."""
    device = distributed.start(config.train.device)
    trainer, benchmark = build(config)
    setup = replace(trainer._setup, train=trainer._setup.train.model_copy(update=_PLAIN))
    benchmark = setup.targets.for_training(benchmark)
    parallelism = parallelism_for(setup.train, device)
    UserObjects(setup).prepare(parallelism, is_resumed=False)
    logger = MetricsLogger((), WandbOptions())
    run = build_run(setup, benchmark, parallelism, MemoryStorage(), logger, None)
    pipelines = setup.pipelines(benchmark.transform)
    data = benchmark.stream[0].train.compact()

    def engine_for(options: LoaderOptions) -> Engine:
        return Engine(options, device, channels_last=config.train.channels_last, quiet=True)

    def batches(engine: Engine) -> Iterator[Batch]:
        sampler = DistributedGroupSampler([data], speeds.global_batch_size, epoch_group=None)
        return engine.batches(sampled_pass(data, pipelines, sampler, 0))

    with run.running():
        engine = run.loop.loading.engine
        run.loop.begin_experience(next(iter(run.experiences)))
        phase = run.loop.hooks.training_phase()
        sizes = [group.global_batch_size for group in phase.groups] if phase else []
        speeds = Speeds(round(sum(sizes)) or config.train.batch_size)
        batch = next(batches(engine))
        engine.end_pass()
        for group in setup.optimizer.param_groups:
            group["lr"] = 0  # one batch over and over could drive the weights to NaN
        step = run.loop.steps.plain_step_on(batch)
        speeds.model = _per_second(step, seconds, device) * speeds.global_batch_size
        most = engine.tuning.node.cpus_per_rank

    for backend in BACKENDS:
        for workers in sorted({min(2**power, most) for power in range(most.bit_length() + 1)}):
            options = config.loader.model_copy(update={"backend": backend, "workers": workers})
            try:
                with closing(engine_for(options)) as engine:
                    steps = _per_second(batches(engine).__next__, seconds, device)
            except InputError as error:
                speeds.unavailable[backend] = str(error)
                break
            speeds.loaders[backend, workers] = steps * speeds.global_batch_size
    if not speeds.loaders:
        raise InputError(speeds.unavailable["torch"])
    return speeds


def _per_second(step: Callable[[], object], seconds: float, device: torch.device) -> float:
    """The slowest rank's rate. Rounds double until one is long, so start-up never counts."""
    step()
    count = 4
    while True:
        started = time.perf_counter()
        for _ in range(count):
            step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        (took,) = distributed.all_reduce_max([round(1e6 * (time.perf_counter() - started))])
        if took >= 1e6 * seconds / 2 and count > 4:
            return count / took * 1e6
        count *= 2
