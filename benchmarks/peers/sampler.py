"""The sampler part: what it costs to jump to any step, in a billion samples and in a million."""

import random
import tracemalloc
from time import perf_counter

from benchmarks.peers.workloads import BATCH

SIZES = (10**6, 10**9)
STEPS = 200


def measure() -> list[dict[str, float]]:
    return [_measure(size) for size in SIZES]


def _measure(size: int) -> dict[str, float]:
    from cltoolkit import DistributedGroupSampler

    def make() -> DistributedGroupSampler:
        return DistributedGroupSampler([size - size // 10, size // 10], BATCH, num_replicas=1)

    def jump(sampler: DistributedGroupSampler, step: int) -> float:
        state, start = sampler.state_dict() | {"epoch": 0, "step": step}, perf_counter()
        sampler.load_state_dict(state)
        next(iter(sampler))
        return perf_counter() - start

    sampler = make()
    steps = [0, len(sampler) - 1, *random.Random(0).sample(range(len(sampler)), STEPS - 2)]
    slowest = max(min(jump(sampler, step) for _ in range(3)) for step in steps)
    tracemalloc.start()
    jump(make(), steps[-1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"samples": size, "slowest_step_seconds": slowest, "peak_bytes": peak}
