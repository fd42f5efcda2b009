"""Set up the loader of a run."""

import os
from pathlib import Path
from typing import NamedTuple

import torch

from cltoolkit import distributed
from cltoolkit.augment.pipelines import Pipelines
from cltoolkit.base.keys import key_of
from cltoolkit.benchmarks.benchmark import Benchmark
from cltoolkit.data.dataset import Dataset
from cltoolkit.loading.engine import Engine
from cltoolkit.training.setup import Setup


class Loading(NamedTuple):
    engine: Engine
    for_training: Pipelines
    for_evaluation: Pipelines

    def warm_up(self, train: Dataset) -> str:
        """Load the kernels that training on `train` needs, and return the backend's name."""
        return self.engine.warm_up(train.compact(), self.for_training)


def loading_for(
    setup: Setup, benchmark: Benchmark, output: Path | None, device: torch.device
) -> Loading:
    engine = Engine(
        benchmark.loader_options(setup.loader),
        device,
        channels_last=setup.train.channels_last,
        beside_model=True,
        ffcv=benchmark.ffcv,
    )
    if not benchmark.stream.keep_past:
        name = distributed.run_on_rank0(lambda: key_of(str(output or os.urandom(8))))
        engine.stores.begin_transient(f"{name:016x}")
    pipelines = map(setup.pipelines, (benchmark.transform, benchmark.eval_transform))
    return Loading(engine, *pipelines)
