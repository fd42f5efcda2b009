"""What a worker of the `torch` backend does: reads, transforms and collates one batch."""

import os
import signal
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from cltoolkit.augment.pipelines import Pipelines
from cltoolkit.base.errors import STOP_SIGNALS, InputError
from cltoolkit.data import fields
from cltoolkit.data.images.records import ImageRecord
from cltoolkit.data.source import UNREAD, Sample
from cltoolkit.data.user_code import isolation
from cltoolkit.data.user_code.object_graph import is_plain_data
from cltoolkit.data.user_code.samples import UnusualKeysError, whole
from cltoolkit.data.user_code.seeding import seed_generators
from cltoolkit.loading.workers import inherited_files
from cltoolkit.loading.workers.row_transforms import (
    WholeRow,
    as_kernel_input,
    moves_labels,
    refuse_plain_mask,
    render_batch,
    transformers,
)
from cltoolkit.loading.workers.transfer import Mailbox, Parcel, UnopenedError


class Row(NamedTuple):
    """A row of a user's dataset."""

    source: Parcel
    row: int


class Order(NamedTuple):
    """One batch to make."""

    samples: list[Any]  # each a Sample, an Item, a Row, or something with read()
    keys: np.ndarray
    groups: np.ndarray
    targets: list[int]
    tasks: list[int]
    pipelines: Parcel
    alive: frozenset[int]
    has_own_targets: bool = False


class Delivery(NamedTuple):
    x: Any
    y: Any
    task: torch.Tensor
    table: torch.Tensor | None = None  # if set, x is uint8 pixels for the GPU to finish
    error: str | None = None
    is_unopened: bool = False  # the error is that a parcel could not be unpickled

    @classmethod
    def failure(cls, error: str, is_unopened: bool = False) -> "Delivery":
        return cls(x=None, y=None, task=torch.empty(0), error=error, is_unopened=is_unopened)


@dataclass
class Worker:
    """The DataLoader's dataset. Its indices are orders."""

    collate_fn: Callable[[list[Any]], Any] | None
    for_gpu: bool
    closing: Any  # a shared flag

    def __post_init__(self) -> None:
        self._mailbox = Mailbox()
        self.open_files: list[inherited_files.OpenFile] = []  # its parent's, at the fork

    def start(self, _: int) -> None:
        """Ignore signals meant for the job. The main process decides when to stop, and saves."""
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: self.closing.value and os._exit(0))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        inherited_files.reopen(self.open_files)
        isolation.restart_thread_pools()

    def __getitem__(self, order: Order) -> Delivery:
        try:
            return _shared(self._make(order))
        except UnopenedError as error:
            return Delivery.failure(str(error), is_unopened=True)
        except InputError as error:  # the DataLoader would put a traceback into its message
            message = str(error)
        except Exception as error:
            if any(file.position is None for file in self.open_files):
                error.add_note(inherited_files.CONNECTION_NOTE)
            # The first would pass for the end of the data, and the second would never arrive.
            if isinstance(error, StopIteration) or (
                get_worker_info() and not is_plain_data(type(error))
            ):
                raise RuntimeError(f"A dataset or transform raised {error!r}.") from error
            if "</torch_" not in str(error):  # how torch names its files in shared memory
                raise
            message = (
                f"A batch does not fit in shared memory ({error}). Enlarge /dev/shm (docker run "
                "--shm-size), or lower loader.workers or loader.prefetch."
            )
        return Delivery.failure(message)

    def _make(self, order: Order) -> Delivery:
        self._mailbox.keep_only(order.alive)
        pipelines: Pipelines = self._mailbox.open(order.pipelines)
        keys = order.keys.tolist()
        items = self._read_all(order.samples, keys)
        ys = _targets(items, order)
        tasks = [
            _task(item) if task == UNREAD else task
            for item, task in zip(items, order.tasks, strict=True)
        ]
        if self.collate_fn is None and pipelines.reason is None:
            inputs = [as_kernel_input(item.x) for item in items]
            if all(isinstance(x, ImageRecord) for x in inputs) and not moves_labels(ys, pipelines):
                refuse_plain_mask(inputs[0], ys[0], pipelines)
                finished = not self.for_gpu or pipelines.has_noise
                x, table = render_batch(inputs, order.keys, order.groups, pipelines, finished)
                return Delivery(x, _collate(ys), torch.tensor(tasks), table)
        rows = transformers(
            items, ys, order.keys, order.groups, pipelines, self.collate_fn is not None
        )
        if self.collate_fn is None:
            pairs = [row.pair(item.x, y) for row, item, y in zip(rows, items, ys, strict=True)]
            xs, ys = fields.padded([x for x, _ in pairs], [y for _, y in pairs])
            return Delivery(_collate(xs), _collate(ys), torch.tensor(tasks))
        width = 2 if all(item.task is None for item in items) else 3
        samples = [
            row.for_collate(item, y, task, width)
            for row, item, y, task in zip(rows, items, ys, tasks, strict=True)
        ]
        seed_generators(keys[0] ^ 1)
        collated = self.collate_fn(samples)
        if not isinstance(collated, tuple | list) or len(collated) not in (2, 3):
            raise InputError("collate_fn must return (x, y) or (x, y, task).")
        return Delivery(collated[0], collated[1], torch.tensor(tasks))

    def _read_all(self, samples: list[Any], keys: list[int]) -> list[Sample]:
        """The views of a stored image share one read. A user's dataset may augment, so does not."""
        read: dict[int, Sample] = {}
        for sample, key in zip(samples, keys, strict=True):
            if id(sample) not in read:
                read[id(sample)] = self._read(sample, key)
        return [read[id(sample)] for sample in samples]

    def _read(self, sample: Any, key: int) -> Sample:
        if isinstance(sample, Row):
            source = self._mailbox.open(sample.source)
            seed_generators(key ^ 2, getattr(source, "generators", {}))  # it may augment by itself
            try:
                return source.sample(sample.row)
            except UnusualKeysError as error:
                if self.collate_fn is None:
                    raise
                return WholeRow(error.row, None)
        if isinstance(sample, Sample):
            return sample
        return Sample(sample if isinstance(sample, ImageRecord) else sample.read(), None)


def _targets(items: list[Sample], order: Order) -> list[Any]:
    """Each row's y: the label that was known in advance, or else what its sample brought."""
    ys = [
        item.y if label == UNREAD or (order.has_own_targets and item.y is not None) else label
        for item, label in zip(items, order.targets, strict=True)
    ]
    return _alike(ys) if UNREAD in order.targets or order.has_own_targets else ys


def _alike(ys: list[Any]) -> list[Any]:
    """Labels that were known in advance are ints, which torch cannot stack with tensors."""
    like = next((y for y in ys if type(y) is torch.Tensor and y.numel() == 1), None)
    if like is None:
        return ys
    return [torch.full(like.shape, y) if type(y) is int else y for y in ys]


def _task(item: Sample) -> int:
    task = 0 if item.task is None else whole(item.task)
    if task is None:
        raise InputError(
            f"A sample's third value is {item.task!r}. It is taken as the task, which must be a "
            "whole number from 0. Return ((x, other), y), or a dict with a collate_fn."
        )
    return task


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(part)


def _shared(delivery: Delivery) -> Delivery:
    """Move a worker's batch to shared memory. Left to the queue's thread, a failure would hang."""
    if not get_worker_info():
        return delivery
    is_usual = type(delivery.x) is torch.Tensor and type(delivery.y) is torch.Tensor
    if not is_usual and not is_plain_data(delivery):
        raise InputError(
            "A batch cannot be pickled, so cannot leave its worker. Make it of tensors, numbers, "
            "strings, lists and dicts, or set workers to 0."
        )
    for tensor in tensors_in(delivery):
        if tensor.requires_grad and not tensor.is_leaf:
            raise InputError("A batch has a gradient, so cannot leave its worker. Detach it.")
        if tensor.layout is torch.strided:
            tensor.share_memory_()
    return delivery


def _collate(xs: list[Any]) -> Any:
    shapes = {x.shape for x in xs if isinstance(x, torch.Tensor)}
    if len(shapes) > 1:
        examples = [str(tuple(shape)) for shape in sorted(shapes)[:2]]
        raise InputError(
            f"Samples of the shapes {' and '.join(examples)} cannot share a "
            "batch. Resize them in the transform, or pass a collate_fn. Sequences are padded if "
            "x is a dict with an attention_mask."
        )
    return default_collate(xs)
