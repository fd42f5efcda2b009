"""`make_loader`: batches from several groups of data, for users' own training loops."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import torch

from cltoolkit.augment.pipelines import Pipelines
from cltoolkit.augment.transforms import Transforms
from cltoolkit.base.errors import InputError
from cltoolkit.base.options import LoaderOptions, parse
from cltoolkit.data.class_names import matched
from cltoolkit.data.convert import as_dataset, is_list_of_datasets
from cltoolkit.data.dataset import Dataset, join
from cltoolkit.loading.batch import Batch, sampled_pass
from cltoolkit.loading.engine import Engine
from cltoolkit.loading.ffcv.setup import FfcvSetup
from cltoolkit.sampling.sampler import DistributedGroupSampler

_waited = 0.0


def seconds_waited() -> float:
    """How long this process's loops have waited for the batches of any loader."""
    return _waited


class Loader:
    """Each iteration gives one epoch of this rank's batches. `make_loader` makes it.

    A `with` block closes it at its end.

    Attributes:
        backend: What serves the batches: "packed", "ffcv" or "torch", or "gather" for tokens.
        ffcv_distributed: Whether an `ffcv.Loader` with distributed=True divides the rows among the
            ranks. With the "ffcv" backend, the log says why not.
    """

    def __init__(
        self, data: Dataset, pipelines: Pipelines, sampler: DistributedGroupSampler, engine: Engine
    ) -> None:
        self._data = data
        self._sampler = sampler
        self._engine = engine
        self._pipelines = pipelines
        self.backend: str = engine.prepare(data, pipelines).name
        self.ffcv_distributed: bool = False
        if self.backend == "ffcv":
            first_pass = sampled_pass(self._data, pipelines, self._sampler, epoch=0)
            self.ffcv_distributed = engine.ffcv.way(first_pass).distributed

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Batch]:
        global _waited
        asked = time.perf_counter()
        sampler = self._sampler
        sampler.begin_pass()
        work = sampled_pass(self._data, self._pipelines, sampler, sampler.epoch, sampler.step)
        batches = self._engine.batches(work)
        for batch in batches:
            sampler.step += 1
            _waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()
            if not self._engine.is_running(batches):
                raise RuntimeError(
                    "This loader was closed, or iterated again, in mid-epoch. It runs one "
                    "iteration at a time: make a second loader for the other."
                )
        sampler.end_pass()

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. Without it, they count up from 0."""
        self._sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, int]:
        """The position after the last batch consumed. It loads on any number of ranks."""
        return self._sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next iteration go on from a saved position.

        Args:
            state: What `state_dict` gave, on a loader with the same groups, batch size, ratios and
                seed.
        """
        self._sampler.load_state_dict(state)

    def close(self) -> None:
        """Stop the workers now, not when the loader is collected."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def make_loader(
    groups: Any,
    batch_size: int,
    ratios: Sequence[float] | None = None,
    transform: Transforms = None,
    backend: str = "auto",
    shuffle: bool = True,
    seed: int = 0,
    *,
    epoch_group: int | Literal["longest"] | None = 0,
    drop_last: bool = False,
    oversample: bool = True,
    num_replicas: int | None = None,
    rank: int | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    device: torch.device | str = "cpu",
    channels_last: bool = False,
    ffcv: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Loader:
    """Make a loader that draws every batch from all `groups`, in their `ratios`.

    The global batches and their augmentation are the same on any number of ranks and workers.

    Args:
        groups: A list of datasets, or one dataset. Each is `Dataset` or a map-style torch dataset.
        batch_size: The global batch, summed over ranks and groups.
        ratios: One weight per group; equal by default. Weights that sum to `batch_size` are the
            groups' fixed sizes.
        transform: A torchvision transform, or a list with one per group. If it does not convert the
            images, they come out as floats in [0, 1].
        backend: "auto", "packed", "ffcv", "prefer-ffcv" or "torch". "auto" takes "packed" if our
            kernels can run the whole transform on this data, and otherwise "torch".
        shuffle: Whether each pass over a group is in a fresh order.
        seed: Decides the order and the augmentation. It must be the same on all ranks.
        epoch_group: One pass over this group is an epoch. With "longest" it lasts until every group
            has been seen whole. With None the epoch never ends.
        drop_last: Whether to drop a short last batch.
        oversample: Whether the other groups start again when they run out. If not, batches shrink.
        num_replicas: The number of ranks; from torch.distributed by default.
        rank: This process's rank; from torch.distributed by default.
        collate_fn: Takes a list of transformed samples, and returns (x, y). It needs "torch".
            `data.Collate` is one that pads.
        device: Where the batches arrive.
        channels_last: Whether images have that memory format.
        ffcv: For that backend: a "pipeline" of FFCV's own operations in place of `transform`, and
            `ffcv.Loader`'s os_cache, batches_ahead, num_workers or recompile.
        settings: Any key of a config's `[loader]` table, such as `workers` or `cache_dir`.
    """
    if ffcv and backend == "auto":
        backend = "ffcv"
    options = parse(LoaderOptions, {"backend": backend, **settings})
    setup = _ffcv_setup(ffcv, transform)
    parts = matched(list(map(as_dataset, groups if is_list_of_datasets(groups) else [groups])))
    if isinstance(transform, list | tuple) and len(transform) != len(parts):
        raise InputError(
            f"There are {len(transform)} transforms for {len(parts)} groups. Give one for each, "
            "or join steps with torchvision's Compose."
        )
    sampler = DistributedGroupSampler(
        parts,
        batch_size,
        ratios=ratios,
        epoch_group=epoch_group,
        shuffle=shuffle,
        seed=seed,
        drop_last=drop_last,
        num_replicas=num_replicas,
        rank=rank,
        oversample=oversample,
    )
    engine = Engine(options, _device(device), channels_last=channels_last, ffcv=setup)
    return Loader(join(parts).compact(), Pipelines(transform, collate_fn), sampler, engine)


def _ffcv_setup(ffcv: Mapping[str, Any] | None, transform: Transforms) -> FfcvSetup:
    if not isinstance(ffcv, Mapping | None):
        raise InputError(
            f'ffcv is {ffcv!r}. Give a dict, as in ffcv={{"pipeline": [...], "os_cache": False}}, '
            'or just backend="ffcv".'
        )
    options = dict(ffcv or {})
    pipeline = options.pop("pipeline", None)
    if pipeline is not None and transform is not None:
        raise InputError("There is both a transform and an FFCV pipeline. Give only one of them.")
    return FfcvSetup.of(pipeline, None, options)


def _device(name: torch.device | str) -> torch.device:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise InputError(f'device is {name!r}. Use "cpu", "cuda" or "cuda:N".') from None
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(
            f'device is {name!r}, but torch finds {count} GPUs. Use another, or "cpu".'
        )
    return device
