"""What one rank pays as the world grows."""

import math
import os
import tempfile
import time
from itertools import islice
from statistics import median
from typing import Any

import numpy as np
import torch
from torchvision.transforms import v2

import cltoolkit as cl
from cltoolkit.base.console import log
from cltoolkit.data import published
from cltoolkit.experiment.build import strategy_class
from cltoolkit.experiment.named import STRATEGIES
from cltoolkit.launchers.processes import on_ranks

NEED_A_VIT = ("l2p", "dualprompt", "coda-prompt", "inflora")
WORLDS = (1, 8, 64, 256, 1024)
LOCAL_BATCH, STEPS, ROUNDS = 128, 320, 100  # short turns, so that drift falls on all alike


def loader_cost(fashion_mnist: str) -> None:
    """A rank's cost per sample, at a local batch of 128 (target: flat within 20%)"""
    train = published.fashion_mnist(fashion_mnist, None)[0]
    groups = [train.subset(train.targets < 5), train.subset(train.targets >= 5)]
    steps = [v2.RandomCrop(28, 4), v2.RandomHorizontalFlip(), v2.ToImage()]
    transform = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True)])
    sources: dict[tuple[str, int], Any] = {}
    for world in WORLDS:
        layout: Any = {"epoch_group": None, "num_replicas": world, "rank": world - 1}
        size = LOCAL_BATCH * world
        loader = cl.make_loader(groups, size, transform=transform, workers=0, **layout)
        sources["loader", world] = iter(loader)
        sources["sampler", world] = iter(cl.DistributedGroupSampler([10**9] * 2, size, **layout))
    costs: dict[tuple[str, int], list[float]] = {key: [] for key in sources}
    for _ in range(ROUNDS):
        for key, batches in sources.items():
            started = time.perf_counter()
            samples = sum(map(len, islice(batches, STEPS)))
            costs[key].append(1e9 * (time.perf_counter() - started) / samples)
    print("| Ranks | Loader on S, one thread | Sampler over 2 x 10^9 samples |\n|---|---|---|")
    for world in WORLDS:
        pairs = [(median(costs[n, world]), median(costs[n, 1])) for n in ("loader", "sampler")]
        print(f"| {world} |", *(f"{cost:.0f} ns ({cost / alone:.2f}) |" for cost, alone in pairs))


def collectives(_: str) -> None:
    """Collectives in a step of ResNet-18 with 100 classes and 64 new samples, on two real ranks"""
    os.environ["KINETO_LOG_LEVEL"] = "6"  # or the profiler announces each start and stop
    print("| Strategy | Collectives | Bytes reduced |\n|---|---|---|")
    for name, (count, size) in on_ranks(2, _count_all, timeout=1200)[0].items():
        print(f"| {name} | {count:g} | {size:,.0f} |")


def _count_all() -> dict[str, tuple[int, int]]:
    log.setLevel("WARNING")
    pixels = np.random.default_rng(0).integers(0, 256, (512, 4, 4, 3), np.uint8)
    data = cl.data.from_arrays(pixels, np.arange(len(pixels)) % 100)
    return {name: _count(name, data) for name in STRATEGIES if name not in NEED_A_VIT}


def _count(name: str, data: cl.data.Images) -> tuple[int, int]:
    """Those of the third step of the last experience that trains, as torch's profiler sees them."""
    profiles: list[Any] = []

    class Profile(cl.strategies.Strategy):
        def after_step(self, step: Any) -> None:
            if step.context.place[1] == 1:
                profiles.append(torch.profiler.profile(record_shapes=True))
                profiles[-1].start()
            elif step.context.place[1] == 2:
                profiles[-1].stop()

    settings = {"fisher_samples": 2} if "ewc" in name else {}
    strategy = strategy_class(name)(**settings) + Profile()
    model = cl.models.resnet18((3, 4, 4), 100)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with tempfile.TemporaryDirectory() as folder:  # only rank 0 writes
        options: dict[str, Any] = {"eval": {"every": 0}, "sync_batchnorm": False}
        trainer = cl.Trainer(model, optimizer, strategy, output=folder, **options)
        trainer.fit(cl.benchmarks.class_incremental(data, data, 2))
    events = [e for p in profiles[-1:] for e in p.events() if e.name.startswith("gloo:")]
    widths = {"float": 4, "double": 8, "int": 4, "long int": 8, "unsigned char": 1, "bool": 1}
    sizes = [math.prod(e.input_shapes[0]) * widths[e.input_dtypes[0]] for e in events]
    return len(events), sum(sizes)
