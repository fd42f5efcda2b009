"""Continual learning on multi-GPU clusters.

Names are imported on first use, so that `import cltoolkit` does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cltoolkit.base.version import VERSION

if TYPE_CHECKING:
    from cltoolkit import benchmarks, data, distributed, models, objectives, strategies, testing
    from cltoolkit.base.errors import InputError, Interrupted
    from cltoolkit.benchmarks import enable_ffcv
    from cltoolkit.launchers import submit
    from cltoolkit.loading import Batch, EmptySafeCollate, Loader, make_loader
    from cltoolkit.recording.own_loop import Throughput
    from cltoolkit.recording.preemption import stop_requested
    from cltoolkit.sampling import DistributedGroupSampler
    from cltoolkit.training import Results, Trainer

__version__ = VERSION

__all__ = [
    "Batch",
    "DistributedGroupSampler",
    "EmptySafeCollate",
    "InputError",
    "Interrupted",
    "Loader",
    "Results",
    "Throughput",
    "Trainer",
    "benchmarks",
    "data",
    "distributed",
    "enable_ffcv",
    "make_loader",
    "models",
    "objectives",
    "stop_requested",
    "strategies",
    "submit",
    "testing",
]

_HOMES = {
    "Batch": "loading",
    "DistributedGroupSampler": "sampling",
    "EmptySafeCollate": "loading",
    "InputError": "base.errors",
    "Interrupted": "base.errors",
    "Loader": "loading",
    "Results": "training",
    "Throughput": "recording.own_loop",
    "Trainer": "training",
    "enable_ffcv": "benchmarks",
    "make_loader": "loading",
    "stop_requested": "recording.preemption",
    "submit": "launchers",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"cltoolkit.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"cltoolkit.{name}")
    raise AttributeError(f"module 'cltoolkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
