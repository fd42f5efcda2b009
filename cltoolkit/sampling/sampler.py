"""The batch sampler that gives the same global batches on any number of ranks."""

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any, Literal

import numpy as np
from torch.utils.data import Sampler

from cltoolkit import distributed
from cltoolkit.base import ranks
from cltoolkit.base.errors import InputError, whole_number
from cltoolkit.base.keys import key_of
from cltoolkit.sampling import hosts
from cltoolkit.sampling.epoch import Epoch
from cltoolkit.sampling.quotas import Quotas, whole_weights

MAX_GROUP_SIZE = 2**48
_ROWS_PER_DRAW = 4096


class DistributedGroupSampler:
    """Yields this rank's indices into the concatenation of several groups, one list per step.

    A global batch is a pure function of (seed, epoch, step). It holds the groups in order, each in
    its ratio. Each rank takes every `num_replicas`-th row, and nothing is padded. With several
    groups the ranks take turns at the places, so that each gets each group in its ratio over time.

    Args:
        group_sizes: An int, or anything with a length, for each group.
        batch_size: The global batch, summed over ranks.
        ratios: One weight per group; equal by default. Weights that sum to `batch_size` are the
            groups' fixed sizes.
        epoch_group: One pass over this group is an epoch. With "longest" it lasts until every
            group has been seen whole. With None the epoch never ends.
        shuffle: Whether each pass over a group is in a fresh order.
        seed: The same on all ranks.
        drop_last: Whether to drop a short last batch.
        num_replicas: The world size; from torch.distributed by default.
        rank: From torch.distributed by default.
        oversample: Whether the other groups start again when they run out. If not, they drop
            out, and batches shrink.
    """

    _awaits_group = False  # it was made before the process group, which it is to follow
    _early_epoch: int | None = None  # of a pass that Lightning began before it set the epoch

    def __init__(
        self,
        group_sizes: Sequence[int | Sized],
        batch_size: int,
        ratios: Sequence[float] | None = None,
        epoch_group: int | Literal["longest"] | None = 0,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        num_replicas: int | None = None,
        rank: int | None = None,
        *,
        oversample: bool = True,
    ) -> None:
        self.group_sizes = _sizes(group_sizes)
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self._weights = _weights(ratios, self.group_sizes)
        self._quotas = Quotas(self._weights, self.batch_size)
        self._covers_all = epoch_group == "longest"
        self._lead = (
            self._quotas.slowest(self.group_sizes)
            if self._covers_all
            else _lead(epoch_group, self._weights)
        )
        self.num_replicas, self.rank = _layout(num_replicas, rank)
        self._awaits_group = num_replicas is None and self.num_replicas == 1
        self.shuffle = bool(shuffle)
        self.drop_last = drop_last
        self.oversample = oversample
        self.seed = whole_number("seed", seed, -(2**63))
        if not oversample:
            _check_running_out(self._lead, self._weights, self.batch_size)
        self.epoch = 0
        self.step = 0
        self._started = False
        self._plan: tuple[int, Epoch] | None = None
        if self.plan(0).steps == 0:
            raise InputError(
                f"Group {self._lead} does not fill one batch of {batch_size}, so drop_last=True "
                "leaves nothing. Lower batch_size, or set drop_last=False."
            )

    def plan(self, epoch: int) -> Epoch:
        """The global batches of `epoch`, for loaders that read ahead."""
        if self._plan is None or self._plan[0] != epoch:
            plan = Epoch(
                np.array(self.group_sizes),
                self._quotas,
                self._lead,
                number=epoch,
                key=key_of("sampler", self.seed, epoch),
                shuffle=self.shuffle,
                drop_last=self.drop_last,
                oversample=self.oversample,
                covers_all=self._covers_all,
            )
            self._plan = epoch, plan
        return self._plan[1]

    def __len__(self) -> int:
        steps = self.plan(self.epoch).steps
        if steps is None:
            raise TypeError("A sampler with epoch_group=None never ends, so it has no length.")
        return steps

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass `epoch`. A position that was just loaded for that epoch is kept."""
        if hosts.is_restarting_count():
            return
        if epoch != self.epoch or self._started:
            self.epoch = whole_number("epoch", epoch, 0)
            self.step = 0
        self._started = False

    @property
    def sampler(self) -> hosts.EpochSetter:
        """Where Lightning looks for a batch sampler's `set_epoch`."""
        return hosts.EpochSetter(self._follow)

    def _follow(self, epoch: int) -> None:
        if hosts.is_restarting_count():
            return
        begun = self._early_epoch
        self._early_epoch = None
        if begun is not None and begun < epoch:
            raise InputError(
                f"The run resumes at epoch {epoch}, but the loader's workers have already begun "
                f"epoch {begun}. To go on from this checkpoint, set num_workers=0. For later "
                "ones, use torchdata's StatefulDataLoader, or save at the ends of epochs."
            )
        self.set_epoch(epoch)

    def begin_pass(self) -> Epoch:
        """Move to the next epoch, unless `set_epoch` or `load_state_dict` has chosen one."""
        if self._started:
            self.epoch += 1
            self.step = 0
        self._started = True
        if (epoch := hosts.starting_epoch()) is not None:
            self._start_early(epoch)
        if self._awaits_group:
            distributed.require_group()
            self.num_replicas, self.rank = _layout(None, None)
        return self.plan(self.epoch)

    def _start_early(self, epoch: int) -> None:
        """Lightning starts a loader, whose workers read ahead, before it sets the epoch."""
        if epoch != self.epoch:
            self.epoch = epoch
            self.step = 0
        elif self.step == self.plan(epoch).steps:  # it would take the empty rest for an epoch
            self.epoch = epoch + 1
            self.step = 0
        self._early_epoch = self.epoch

    def end_pass(self) -> None:
        """Note that the consumer has left its loop, so that saved state names the next epoch."""
        self.epoch += 1
        self.step = 0
        self._started = False

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, since DataLoader makes iterators that it never starts.
        plan = self.begin_pass()
        if self.num_replicas > 1:
            hosts.refuse_second_sharding()
        offsets = np.cumsum([0, *self.group_sizes])
        most = max(1, _ROWS_PER_DRAW * self.num_replicas // self.batch_size)
        for start, stop in spans(self.step, plan.steps, most):
            draw = plan.draw(start, stop, self.rank, self.num_replicas)
            indices = (offsets[draw.group] + draw.index).tolist()
            row = 0
            for step, size in enumerate(draw.local_counts.sum(1).tolist(), start):
                self.step = step + 1
                row += size
                yield indices[row - size : row]
        self.end_pass()

    def state_dict(self) -> dict[str, int]:
        """The position after the last batch handed out. It holds no rank, so any world loads it."""
        return {"epoch": self.epoch, "step": self.step, "settings": self._settings()}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next pass the rest of the saved epoch."""
        if state.get("settings") != self._settings():
            raise InputError(
                "This state is from a sampler with other group sizes, batch size, ratios or seed. "
                "Build the sampler as it was; only the number of ranks may change."
            )
        self.epoch = state["epoch"]
        self.step = state["step"]
        self._started = False

    def _settings(self) -> int:
        groups = self.group_sizes, self._weights, self._lead, self.batch_size
        flags = self.shuffle, self.drop_last, self.oversample, self._covers_all
        return key_of(repr((groups, self.seed, *map(bool, flags))))


def spans(start: int, stop: int | None, most: int) -> Iterator[tuple[int, int]]:
    """Cut the steps into runs of up to `most`. The first are short, so a first batch is quick."""
    length = 1
    while stop is None or start < stop:
        end = start + length if stop is None else min(start + length, stop)
        yield start, end
        start = end
        length = min(4 * length, most)


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence | np.ndarray) and not isinstance(value, str)


def _sizes(groups: Any) -> list[int]:
    if isinstance(groups, Sampler):
        raise InputError(
            "This sampler divides the batches among the ranks itself, so it takes no other "
            "sampler. In Lightning, pass use_distributed_sampler=False to the Trainer."
        )
    if not _is_list(groups) or len(groups) == 0:
        raise InputError("group_sizes must be a list with one size or dataset for each group.")
    sizes = [
        whole_number(
            f"The size of group {place}", len(group) if isinstance(group, Sized) else group, 0
        )
        for place, group in enumerate(groups)
    ]
    if max(sizes) > MAX_GROUP_SIZE:
        raise InputError(f"A group has {max(sizes)} samples. The limit is 2**48.")
    return sizes


def _weights(ratios: Sequence[float] | None, sizes: list[int]) -> list[int]:
    if ratios is not None and not _is_list(ratios):
        raise InputError(f"ratios is {ratios!r}. Give a list with one number for each group.")
    ratios = [1] * len(sizes) if ratios is None else list(ratios)
    if len(ratios) != len(sizes):
        raise InputError(f"There are {len(ratios)} ratios for {len(sizes)} groups. Give one each.")
    for group, (ratio, size) in enumerate(zip(ratios, sizes, strict=True)):
        if not isinstance(ratio, numbers.Real) or not 0 <= ratio < math.inf:
            raise InputError(f"The ratio of group {group} is {ratio!r}. Use a number, 0 or more.")
        if size == 0 and ratio > 0:
            raise InputError(f"Group {group} is empty. Leave it out, or give it a ratio of 0.")
    if not any(ratios):
        raise InputError("All ratios are 0. Give at least one group a positive ratio.")
    return whole_weights(ratios)


def _lead(epoch_group: Any, weights: list[int]) -> int | None:
    if epoch_group is None:
        return None
    if not isinstance(epoch_group, numbers.Integral) or not 0 <= int(epoch_group) < len(weights):
        raise InputError(
            f'epoch_group is {epoch_group!r}. Use 0 to {len(weights) - 1}, "longest" or None.'
        )
    if weights[epoch_group] == 0:
        raise InputError(
            f"Group {epoch_group} sets the epoch but has a ratio of 0, so the epoch would never "
            "end. Give it a positive ratio, or choose another epoch_group."
        )
    return int(epoch_group)


def _check_running_out(lead: int | None, weights: list[int], batch_size: int) -> None:
    if lead is None:
        raise InputError("With epoch_group=None the groups must cycle. Set oversample=True.")
    needed = -(-sum(weights) // weights[lead])
    if batch_size < needed:
        raise InputError(
            f"Group {lead} sets the epoch but is not in every batch, so some would be empty once "
            f"the others run out. Raise batch_size to {needed}, or set oversample=True."
        )


def _layout(num_replicas: int | None, rank: int | None) -> tuple[int, int]:
    if num_replicas is None:
        num_replicas = distributed.world_size()
        if not ranks.place().is_from_srun:  # there, Lightning may make the group later
            distributed.require_group()
    num_replicas = whole_number("num_replicas", num_replicas, 1)
    if rank is None:
        if num_replicas > 1 and distributed.world_size() == 1:
            raise InputError(
                f"num_replicas is {num_replicas}, but there is no process group to give this "
                "process's rank. Pass rank too."
            )
        rank = distributed.rank() if num_replicas > 1 else 0
    if whole_number("rank", rank, 0) >= num_replicas:
        raise InputError(f"rank is {rank}. With {num_replicas} replicas it must be below that.")
    return num_replicas, int(rank)
