"""What a worker of the `torch` backend does: reads, transforms and collates one batch."""

import os
import pickle
import signal
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.utils.data import get_worker_info

from cltoolkit.augment.pipelines import Pipelines
from cltoolkit.base.errors import STOP_SIGNALS, InputError
from cltoolkit.data import fields
from cltoolkit.data.dataset import target_of
from cltoolkit.data.images.decoding import Encoding, ImageFile, checked
from cltoolkit.data.images.forms import Form
from cltoolkit.data.source import UNREAD, Sample
from cltoolkit.data.user_code import inherited_files, object_graph
from cltoolkit.data.user_code.samples import require_input, whole
from cltoolkit.data.user_code.seeding import seed_generators
from cltoolkit.data.user_code.torch_dataset import TorchDataset
from cltoolkit.loading.workers.collating import collate_with_own
from cltoolkit.loading.workers.row_transforms import render_batch, transformed, transformed_rows
from cltoolkit.loading.workers.transfer import Reference, Registry, UnpicklingError


class Part(NamedTuple):
    """A batch's rows from one source."""

    places: list[int]  # in the batch
    rows: list[int]
    source: Reference | dict[int, Sample] | bytes  # what to read, or the samples, or their pickle
    form: Form | None


class BatchRequest(NamedTuple):
    parts: list[Part]
    keys: np.ndarray
    groups: np.ndarray
    labels: list[int]
    tasks: list[int]
    has_own_targets: bool
    pipelines: Reference
    alive: frozenset[int]  # the pickles that the sender still has


class BatchResult(NamedTuple):
    x: Any
    y: Any
    tasks: torch.Tensor
    table: torch.Tensor | None = None  # if set, x is uint8 pixels for the GPU to finish


class Failure(NamedTuple):
    """Sent in place of an error, into whose message the DataLoader would put a traceback."""

    message: str
    needs_new_workers: bool = False


@dataclass
class Worker:
    """The DataLoader's dataset. Its indices are requests."""

    registry: Registry
    encoding: Encoding
    for_gpu: bool
    closing: Any  # a shared flag
    open_files: list[inherited_files.OpenFile] = field(default_factory=list)  # at the fork
    _unread: WeakKeyDictionary[TorchDataset, Any] = field(default_factory=WeakKeyDictionary)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_unread": {}}  # for a spawned worker

    def start(self, _: int) -> None:
        """Ignore signals meant for the job. The main process decides when to stop, and saves."""
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: self.closing.value and os._exit(0))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        inherited_files.reopen(self.open_files)

    def __getitem__(self, request: BatchRequest) -> BatchResult | Failure:
        try:
            return _shared(self._make(request))
        except UnpicklingError as error:
            return Failure(f"they cannot unpickle a dataset or transform ({error})", True)
        except InputError as error:
            return Failure(str(error))
        except Exception as error:
            # The first would pass for the end of the data, and the second would never arrive.
            if isinstance(error, StopIteration) or (
                get_worker_info() and not _can_be_pickled(type(error))
            ):
                raise RuntimeError(f"A dataset or transform raised {error!r}.") from error
            if "</torch_" not in str(error):  # how torch names its files in shared memory
                raise
            return Failure(
                f"A batch does not fit in shared memory ({error}). Enlarge /dev/shm (docker run "
                "--shm-size), or lower loader.workers or loader.prefetch."
            )

    def _make(self, request: BatchRequest) -> BatchResult:
        self.registry.keep_only(request.alive)
        pipelines: Pipelines = self.registry.get(request.pipelines)
        samples = self._read(request)
        ys = [
            target_of(sample, label, request.has_own_targets)
            for sample, label in zip(samples, request.labels, strict=True)
        ]
        tasks = [
            _task(sample) if task == UNREAD else task
            for sample, task in zip(samples, request.tasks, strict=True)
        ]
        if pipelines.has_own_collate:
            rows = transformed_rows(samples, ys, tasks, request.keys, request.groups, pipelines)
            seed_generators(int(request.keys[0]) ^ 1)
            x, y = collate_with_own(rows, ys, pipelines)
            return BatchResult(x, y, torch.tensor(tasks))
        samples = list(map(require_input, samples))
        is_finished = not self.for_gpu or pipelines.has_noise
        rendered = render_batch(samples, ys, request.keys, request.groups, pipelines, is_finished)
        if rendered is not None:
            _, y = pipelines.collate([(None, y) for y in ys])
            return BatchResult(rendered.x, y, torch.tensor(tasks), rendered.table)
        x, y = pipelines.collate(transformed(samples, ys, request.keys, request.groups, pipelines))
        return BatchResult(x, y, torch.tensor(tasks))

    def _read(self, request: BatchRequest) -> list[Sample]:
        """The views of an image share one read. A user's dataset may augment, so they do not."""
        samples = [Sample(None)] * len(request.keys)
        keys = request.keys.tolist()
        for places, rows, source, form in request.parts:
            source = self.registry.get(source) if isinstance(source, Reference) else source
            source = pickle.loads(source) if isinstance(source, bytes) else source
            if isinstance(source, TorchDataset):
                for place, row in zip(places, rows, strict=True):
                    samples[place] = self._read_own(source, row, keys[place] ^ 2)
                continue
            read = {row: self._checked(source[row], form) for row in dict.fromkeys(rows)}
            for place, row in zip(places, rows, strict=True):
                samples[place] = read[row]
        return samples

    def _read_own(self, source: TorchDataset, row: int, key: int) -> Sample:
        """LMDB opens a file once in a process, and a worker serves all datasets.

        So where they clash, the worker's copies are set back to how they were before any read.
        """
        if source not in self._unread and source.has_code and get_worker_info():
            dicts = (part for _, part in object_graph.walk(source.dataset) if type(part) is dict)
            small = (part for part in dicts if len(part) <= object_graph.MAX_ENTRIES)
            self._unread[source] = [(part, dict(part)) for part in small]
        try:
            return source.read_seeded(row, key)
        except Exception as error:
            if "already open in this process" not in str(error) or len(self._unread) < 2:
                raise
        for attributes, unread in (pair for pairs in self._unread.values() for pair in pairs):
            attributes.clear()
            attributes.update(unread)
        return source.read_seeded(row, key)

    def _checked(self, sample: Sample, form: Form | None) -> Sample:
        if isinstance(sample.x, ImageFile):
            return Sample(checked(sample.x, self.encoding, once=True), form=form)
        return sample if form is None else sample._replace(form=form)


def _task(sample: Sample) -> int:
    task = 0 if sample.task is None else whole(sample.task)
    if task is None:
        raise InputError(
            f"A sample's third value is {sample.task!r}. It is taken as the task, which must be a "
            "whole number from 0. Return ((x, other), y), or a dict with a collate_fn."
        )
    return task


def _can_be_pickled(value: Any) -> bool:
    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True


def _shared(result: BatchResult) -> BatchResult:
    """Move a worker's batch to shared memory. Left to the queue's thread, a failure would hang."""
    if not get_worker_info():
        return result
    is_usual = type(result.x) is torch.Tensor and type(result.y) is torch.Tensor
    if not is_usual and not _can_be_pickled(_without_tensors(result)):
        raise InputError(
            "A batch cannot be pickled, so cannot leave its worker. Make it of tensors, numbers, "
            "strings, lists and dicts, define its classes at the top of a module, or set workers "
            "to 0."
        )
    for tensor in fields.tensors_in(result):
        if tensor.requires_grad and not tensor.is_leaf:
            raise InputError("A batch has a gradient, so cannot leave its worker. Detach it.")
        if tensor.layout is torch.strided:
            tensor.share_memory_()
    return result


def _without_tensors(value: Any) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray):
        return None
    struct = fields.struct_of(value)
    return value if struct is None else [type(value), *map(_without_tensors, struct.parts.values())]
