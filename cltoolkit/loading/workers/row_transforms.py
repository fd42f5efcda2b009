"""Transforms a worker's rows: in the kernels as far as they go, and then in Python."""

from typing import Any, NamedTuple

import numpy as np
import torch

from cltoolkit.augment import annotations, planning, rendering, transforms
from cltoolkit.augment.kernels.geometry import NORMALISATION, OUTPUT, PIPELINE
from cltoolkit.augment.pipelines import Pipelines
from cltoolkit.augment.translation import Pipeline
from cltoolkit.base.errors import InputError
from cltoolkit.data.images import forms
from cltoolkit.data.images.decoding import Encoding, ImageFile, checked
from cltoolkit.data.images.records import ImageRecord
from cltoolkit.data.source import Sample
from cltoolkit.data.user_code.samples import is_whole_row, with_record
from cltoolkit.data.user_code.seeding import seed_generators


class Rendered(NamedTuple):
    x: torch.Tensor  # the finished images, or else uint8 [rows, height, width, channels]
    table: torch.Tensor | None  # for those, their work table


def render_batch(
    samples: list[Sample],
    ys: list[Any],
    keys: np.ndarray,
    groups: np.ndarray,
    pipelines: Pipelines,
    finished: bool,
) -> Rendered | None:
    """Render a batch in one go, if the kernels can run the whole transform on it."""
    if pipelines.reason is not None or not pipelines.only_stacks:
        return None
    records = [with_record(sample).x for sample in samples]
    has_steps = any(one.steps for one in pipelines.each)
    if not all(isinstance(x, ImageRecord) for x in records) or (
        has_steps and any(map(annotations.moves_with_image, ys))
    ):
        return None
    _refuse_plain_mask(records[0], ys[0], pipelines)
    plan = _planned(records, keys, groups, pipelines)
    channels, height, width = planning.shape_of(plan.table, pipelines)
    as_float = finished and pipelines.is_float
    shape = (channels, height, width) if as_float else (height, width, channels)
    x = torch.empty(len(samples), *shape, dtype=torch.float32 if as_float else torch.uint8)
    normalisation = pipelines.normalisation if as_float else None
    planning.set_output(plan.table, x.data_ptr(), x[0].nbytes, normalisation)
    rendering.run(plan.with_views_together())
    if finished:
        return Rendered(x if as_float else x.permute(0, 3, 1, 2), None)
    return Rendered(x, torch.from_numpy(plan.table))


def transformed(
    samples: list[Sample], ys: list[Any], keys: np.ndarray, groups: np.ndarray, pipelines: Pipelines
) -> list[tuple[Any, Any]]:
    """Return each row's (x, y). The fused steps run first, on all images at once."""
    own = [pipelines.each[place] for place in pipelines.of_groups(groups)]
    images = {}
    for row, (sample, y, pipeline) in enumerate(zip(samples, ys, own, strict=True)):
        if not (pipeline.steps and annotations.moves_with_image(y)):
            image = with_record(sample)
            if isinstance(image.x, ImageRecord):
                _refuse_plain_mask(image.x, y, pipelines)
                images[row] = image
    chosen = list(images)
    records = [image.x for image in images.values()]
    fused = dict(
        zip(chosen, _render_each(records, keys[chosen], groups[chosen], pipelines), strict=True)
    )
    pairs = []
    for row, (key, sample, y, pipeline) in enumerate(
        zip(keys.tolist(), samples, ys, own, strict=True)
    ):
        if row in fused and not pipeline.tail:
            pairs.append((fused[row], y))
            continue
        if pipeline.steps:
            seed_generators(key, pipeline.generators)
        if row in fused:
            pairs.append((pipeline.run_tail(fused[row].numpy(), images[row].form), y))
        else:
            pairs.append(_in_python(sample.x, y, pipeline, pipelines))
    return pairs


def _in_python(x: Any, y: Any, pipeline: Pipeline, pipelines: Pipelines) -> tuple[Any, Any]:
    if pipeline.steps and annotations.moves_with_image(y):
        return annotations.run_together(pipeline.steps, x, y)
    _refuse_plain_mask(x, y, pipelines)
    return forms.as_tensor(transforms.run(pipeline.steps, x)), y


def transformed_rows(
    samples: list[Sample],
    ys: list[Any],
    tasks: list[int],
    keys: np.ndarray,
    groups: np.ndarray,
    pipelines: Pipelines,
) -> list[Any]:
    """Return the rows for a user's collate_fn: tuples, or dicts that keep all their fields."""
    places = pipelines.of_groups(groups)
    inputs = []
    targets = []  # what goes through the transform beside each input
    for sample, y, place in zip(samples, ys, places, strict=True):
        row = None if sample.row is None else _with_target(sample, y)
        is_untouched = not pipelines.each[place].steps and not isinstance(sample.x, ImageRecord)
        if row is None:
            inputs.append(sample)
            targets.append(y)
        elif is_whole_row(sample) or is_untouched:  # a transform gets all of such a dict
            inputs.append(Sample(row))
            targets.append(None)
        else:
            inputs.append(sample)
            targets.append({key: row[key] for key in row if key != sample.row.x_key})  # type: ignore[union-attr]
    width = 2 if all(sample.task is None for sample in samples) else 3
    rows: list[Any] = []
    pairs = transformed(inputs, targets, keys, groups, pipelines)
    for sample, (x, target), task in zip(samples, pairs, tasks, strict=True):
        if sample.row is None:
            rows.append((x, target, task)[:width])
        else:
            rows.append(x if target is None else {sample.row.x_key: x, **target})
    return rows


def _with_target(sample: Sample, y: Any) -> Any:
    """A scenario may have given a dict row another label."""
    assert sample.row is not None
    fields, _, y_key = sample.row
    return fields if y_key is None else {**fields, y_key: y}


def load_kernels(sample: Sample, pipelines: Pipelines, encoding: Encoding) -> None:
    """Run the fused steps on one image, and choose its form for the steps that follow."""
    image = with_record(sample)
    if isinstance(image.x, ImageFile | ImageRecord) and not annotations.moves_with_image(image.y):
        zero = np.zeros(1, np.int64)
        (pixels,) = _render_each([checked(image.x, encoding, once=True)], zero, zero, pipelines)
        if (pipeline := pipelines.each[0]).tail:
            pipeline.run_tail.form_for(pixels.numpy(), image.form)


def _refuse_plain_mask(x: Any, y: Any, pipelines: Pipelines) -> None:
    if getattr(y, "ndim", 0) < 2:
        return
    size = (x.height, x.width) if hasattr(x, "height") else getattr(x, "shape", ())[-2:]
    if isinstance(x, np.ndarray) and x.ndim == 3 and x.shape[2] <= 4:  # its channels come last
        size = x.shape[:2]
    if tuple(y.shape[-2:]) != tuple(size):
        return
    for step in (step for pipeline in pipelines.each for step in pipeline.steps):
        if transforms.moves_pixels(step):
            raise InputError(
                f"A sample's label has the size of its image, but is a plain tensor, so "
                f"{transforms.describe(step)} would move the image without it. Return "
                "tv_tensors.Mask(label)."
            )


def _render_each(
    samples: list[ImageRecord], keys: np.ndarray, groups: np.ndarray, pipelines: Pipelines
) -> list[torch.Tensor]:
    """Render each image at its own size: before a tail, as uint8 [height, width, channels]."""
    if not samples:
        return []
    plan = _planned(samples, keys, groups, pipelines)
    images = []
    for work in plan.table:
        pipeline = pipelines.each[work[PIPELINE]]
        channels, height, width = planning.shape_of(work[None], pipeline)
        if pipeline.is_float and not pipeline.tail:
            image = torch.empty(channels, height, width, dtype=torch.float32)
            work[NORMALISATION] = pipelines.normalisation[work[PIPELINE]].ctypes.data
        else:
            image = torch.empty(height, width, channels, dtype=torch.uint8)
        work[OUTPUT] = image.data_ptr()
        images.append(image if work[NORMALISATION] or pipeline.tail else image.permute(2, 0, 1))
    rendering.run(plan.with_views_together())
    return images


def _planned(
    samples: list[ImageRecord], keys: np.ndarray, groups: np.ndarray, pipelines: Pipelines
) -> planning.Plan:
    records = np.array([sample.record() for sample in samples], np.int64)
    return planning.plan(records, keys, groups, pipelines)
