"""What `cltoolkit doctor` finds on this node, and what a run would choose from it."""

import importlib.util
import platform
import shutil
from importlib.metadata import version
from itertools import islice

import torch

from cltoolkit import distributed
from cltoolkit.augment.kernels import jpeg
from cltoolkit.augment.pipelines import Pipelines
from cltoolkit.base import files
from cltoolkit.base.errors import InputError
from cltoolkit.base.version import VERSION
from cltoolkit.benchmarks import Benchmark
from cltoolkit.data.dataset import join
from cltoolkit.data.formats.beton_format import load_ffcv
from cltoolkit.experiment.benchmark import build_benchmark, examples_of
from cltoolkit.experiment.schema import Config
from cltoolkit.loading import node
from cltoolkit.loading.engine import Engine
from cltoolkit.loading.ffcv.backend import without_loader
from cltoolkit.loading.tuning import tune


def findings() -> dict[str, str]:
    found = node.inspect()
    cards = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "torchvision", "numba"))
    has_turbo = jpeg.library() is not jpeg.UNAVAILABLE
    return {
        "Versions": f"cltoolkit {VERSION}, Python {platform.python_version()}, {libraries}",
        "CPUs in the affinity mask": str(found.visible_cpus),
        "CPUs in the cgroup quota": f"{found.cgroup_cpus:g}" if found.cgroup_cpus else "no limit",
        "CPUs from SLURM": str(found.slurm_cpus or "not in a job"),
        "Local ranks": str(found.local_ranks),
        "Memory": _gigabytes(found.memory),
        "Free shared memory": _gigabytes(found.shared_memory) if found.shared_memory else "none",
        "GPUs": ", ".join(f"{cards.count(c)} x {c}" for c in dict.fromkeys(cards)) or "none",
        "JPEG decoder": "libjpeg-turbo" if has_turbo else "slow: install Pillow with pip",
        "FFCV": _ffcv(),
        "wandb": version("wandb") if importlib.util.find_spec("wandb") else "not installed",
        "sbatch": shutil.which("sbatch") or "not on the PATH",
    }


def choices(config: Config) -> dict[str, str]:
    device = distributed.pick_device(config.train.device)
    benchmark = build_benchmark(config)
    options = benchmark.loader_options(config.loader)
    examples = examples_of(benchmark).compact()
    tuning = tune(node.inspect(), options, device)
    cache = files.cache_folder(options.cache_dir)
    free = shutil.disk_usage(next(path for path in (cache, *cache.parents) if path.exists())).free
    chosen = {"Device": str(device), "CPUs per rank": str(tuning.node.cpus_per_rank)}
    for name in ("workers", "persistent_workers", "pin_memory", "prefetch", "torch_threads"):
        chosen[f"loader.{name}"] = str(getattr(tuning, name)).lower()
    chosen["loader.cache_dir"] = f"{cache} ({_gigabytes(free)} free)"
    engine = Engine(options, torch.device("cpu"), quiet=True, ffcv=benchmark.ffcv)
    first = benchmark.stream[0]
    uses = {
        "training": (examples, benchmark.transform),
        "evaluation": ((first.test or examples).compact(), benchmark.eval_transform),
    }
    for use, (data, transform) in uses.items():
        backend, why = engine.choose(data, Pipelines(transform), evaluation=use == "evaluation")
        if backend is engine.ffcv:
            why = _ffcv_way(engine.ffcv.files.why_no_loader(data), benchmark, use)
        chosen[f"Backend for {use}"] = f"{backend.name} ({why})"
    return chosen


def _ffcv_way(reason: str | None, benchmark: Benchmark, use: str) -> str:
    """What the log of a run would say. Here there are no ranks, and no replay has begun."""
    if reason is not None:
        return without_loader(reason).why
    way = "an ffcv.Loader, with distributed=True when there are several ranks"
    if not benchmark.stream.keep_past:
        return f"{way}; none for replay or for data that this lazy stream makes as it goes"
    first_two = join([experience.train for experience in islice(benchmark.stream, 2)])
    if use == "training" and len(first_two.compact().sources) > 1:
        return f"{way}; none for replay, since the experiences lie in different sources"
    return way


def _ffcv() -> str:
    try:
        load_ffcv()
    except InputError as error:
        return str(error)
    return version("ffcv")


def _gigabytes(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
