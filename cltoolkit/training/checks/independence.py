"""Check that a sample's result does not depend on the others in its batch.

Padding, or a collate_fn, can make it so. Scores would then change with the batch size, and training
with the number of ranks, since each rank collates its own rows.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from cltoolkit.augment.pipelines import Pipelines
from cltoolkit.base.errors import InputError
from cltoolkit.data import digests, fields
from cltoolkit.data.collate import Collate, is_tokenised
from cltoolkit.data.dataset import Dataset
from cltoolkit.loading.batch import Job, sampled_pass
from cltoolkit.loading.engine import Engine
from cltoolkit.objectives.base import row_losses, row_weights
from cltoolkit.sampling.sampler import DistributedGroupSampler
from cltoolkit.strategies.rows import Columns, Context, Forward, Rows, Runner, Share
from cltoolkit.training.optim.trained import evaluating
from cltoolkit.training.setup import Setup

_MAX_ROWS = 16
_MAX_COMPARED = 4
_FIXED_LENGTH = "pad all rows to one length, with cltoolkit.data.Padded(length=...) in a Collate"


class _Result(NamedTuple):
    outputs: torch.Tensor
    losses: torch.Tensor
    normalised: dict[str, torch.Size]  # a row's shape in each BatchNorm layer that trains


def check_independence(
    data: Dataset,
    pipelines: Pipelines,
    engine: Engine,
    context: Context,
    runner: Runner,
    setup: Setup,
) -> None:
    """Run some samples together and alone. All ranks call this, and each runs the same rows."""
    if len(data) < 2 or not _may_depend_on_batch(data, pipelines):
        return
    count = min(len(data), _MAX_ROWS, max(setup.evaluation_rows, 2))
    some = data.take(np.linspace(0, len(data) - 1, count).astype(np.int64)).compact()
    (together,) = _batches(some, count, pipelines, engine)
    changed = [
        (row, alone)
        for row, alone in enumerate(_batches(some, 1, pipelines, engine))
        if _digest(alone) != _digest(together.take(slice(row, row + 1)))
    ]
    engine.close()  # its workers must start with the real batch size
    if not changed:
        return
    in_batch = _run(together, context, runner)
    tolerance = _tolerance(in_batch.outputs, setup)
    if _differs(in_batch.outputs, _run(together, context, runner).outputs, tolerance):
        return  # the model draws at random in evaluation mode, so nothing can be told
    for row, columns in changed[:_MAX_COMPARED]:
        _compare(_run(columns, context, runner), in_batch, row, tolerance)


def _may_depend_on_batch(data: Dataset, pipelines: Pipelines) -> bool:
    return not pipelines.only_stacks or (
        isinstance(pipelines.collate, Collate)
        and bool(data.user_sources)
        and is_tokenised(data.example_sample().x)
    )


def _batches(data: Dataset, size: int, pipelines: Pipelines, engine: Engine) -> list[Columns]:
    """Every row has the same key, so it is augmented alike wherever it stands."""
    sampler = DistributedGroupSampler([data], size, shuffle=False, num_replicas=1, rank=0)
    work = sampled_pass(data, pipelines, sampler, 0)

    def job(start: int, stop: int) -> Job:
        draw, positions = work.job(start, stop)
        return Job(draw._replace(key=np.zeros_like(draw.key)), positions)

    batches: Iterator[Any] = engine.batches(replace(work, job=job, global_job=None))
    return [Columns(batch.x, batch.y, batch.task, batch.index) for batch in batches]


def _digest(columns: Columns) -> int:
    return digests.of_value([columns.x, columns.y])


def _run(columns: Columns, context: Context, runner: Runner) -> _Result:
    shapes = {}
    with ExitStack() as stack:
        for name, layer in context.model.named_modules():
            if isinstance(layer, _BatchNorm) and layer.training:

                def note(_: nn.Module, inputs: Any, name: str = name) -> None:
                    shapes[name] = inputs[0].shape[1:]

                stack.enter_context(layer.register_forward_pre_hook(note))
        stack.enter_context(evaluating(context.model))
        count = fields.row_count(columns.task)
        rows = Rows(Forward(context, runner, columns), Share(count, 1, range(count)))
        has_weights = row_weights(context.objective, rows) is not None
        losses = row_losses(context.objective, rows.logits, rows, summed=has_weights)
        return _Result(rows.logits, losses, shapes)


def _tolerance(outputs: torch.Tensor, setup: Setup) -> float:
    """Kernels round otherwise for other shapes. A GPU may run float32 as TF32."""
    is_half = any(weight.itemsize < 4 for weight in setup.model.parameters())
    if setup.train.precision != "fp32" or is_half:
        return 0.1
    if outputs.dtype == torch.float64:
        return 1e-5  # some models compute parts in float32
    return 1e-2 if outputs.is_cuda else 1e-3


def _differs(first: torch.Tensor, second: torch.Tensor, tolerance: float) -> bool:
    first, second = (part.nan_to_num(0, 0, 0) for part in (first, second))
    return bool((first - second).abs().max() > tolerance * second.abs().max())


def _compare(alone: _Result, in_batch: _Result, row: int, tolerance: float) -> None:
    for name, shape in alone.normalised.items():
        if shape != in_batch.normalised.get(name, shape):
            raise InputError(
                f"The BatchNorm layer {name} would take its statistics over padding, whose length "
                f"depends on the batch and on the number of ranks. Use LayerNorm, or "
                f"{_FIXED_LENGTH}."
            )
    own = slice(row, row + 1)
    is_comparable = alone.outputs.shape == in_batch.outputs[own].shape
    is_changed = is_comparable and _differs(alone.outputs, in_batch.outputs[own], tolerance)
    if is_changed or _differs(alone.losses, in_batch.losses[own], tolerance):
        raise InputError(
            f"A sample's {'output' if is_changed else 'loss'} depends on the others in its batch, "
            "so results would change with the batch size and the number of ranks. If rows are "
            f"padded, let the model and the loss mask the padding, or {_FIXED_LENGTH}. If "
            "collate_fn mixes samples or draws at random, do that in the strategy's loss or in "
            "the transform."
        )
