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
from cltoolkit.data.images.records import ImageRecord
from cltoolkit.data.source import Sample
from cltoolkit.data.user_code.samples import DictItem
from cltoolkit.data.user_code.seeding import seed_generators


class WholeRow(Sample):
    """Its `x` is a dict with keys of its own, for a collate_fn. A transform gets all of it."""


class _Fused(NamedTuple):
    """An image after the fused steps. If a tail follows, it is uint8 [height, width, channels]."""

    image: torch.Tensor
    form: forms.Form | None  # in which the user's dataset gave it


class Transformer(NamedTuple):
    """Transforms one row of a batch."""

    key: int
    pipeline: Pipeline
    pipelines: Pipelines
    fused: _Fused | None

    def pair(self, x: Any, y: Any) -> tuple[Any, Any]:
        pipeline = self.pipeline
        if self.fused is not None and not pipeline.tail:
            return self.fused.image, y
        if pipeline.steps:
            seed_generators(self.key, pipeline.generators)
        if self.fused is not None:
            return pipeline.run_tail(self.fused.image.numpy(), self.fused.form), y
        if pipeline.steps and annotations.moves_with_image(y):
            return annotations.run_together(pipeline.steps, x, y)
        refuse_plain_mask(x, y, self.pipelines)
        return transforms.as_tensor(transforms.run(pipeline.steps, x)), y

    def for_collate(self, item: Sample, y: Any, task: int, width: int) -> Any:
        """A tuple of `width` values, or a dict that keeps all its fields."""
        if isinstance(item, WholeRow):
            return self.pair(item.x, None)[0]
        if not isinstance(item, DictItem):
            return (*self.pair(item.x, y), task)[:width]
        if not self.pipeline.steps:
            return {**item.row, item.y_key: y}
        x, rest = self.pair(item.row[item.x_key], _rest_of(item, y))
        return {item.x_key: x, **rest}


def _rest_of(item: Any, y: Any) -> dict[str, Any]:
    """A dict row's fields but its input."""
    return {key: value for key, value in {**item.row, item.y_key: y}.items() if key != item.x_key}


def moves_labels(ys: list[Any], pipelines: Pipelines) -> bool:
    return any(one.steps for one in pipelines.each) and any(map(annotations.moves_with_image, ys))


def refuse_plain_mask(x: Any, y: Any, pipelines: Pipelines) -> None:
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


def as_kernel_input(x: Any) -> Any:
    """`x` as a Sample if it is an image for the kernels."""
    sample = None if isinstance(x, ImageRecord) else forms.as_record(x)
    return x if sample is None else sample


def render_batch(
    samples: list[ImageRecord],
    keys: np.ndarray,
    groups: np.ndarray,
    pipelines: Pipelines,
    finished: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The finished images, or else uint8 [rows, height, width, channels] and their work table."""
    plan = _planned(samples, keys, groups, pipelines)
    channels, height, width = planning.shape_of(plan.table, pipelines)
    as_float = finished and pipelines.is_float
    shape = (channels, height, width) if as_float else (height, width, channels)
    x = torch.empty(len(samples), *shape, dtype=torch.float32 if as_float else torch.uint8)
    planning.set_output(
        plan.table, x.data_ptr(), x[0].nbytes, pipelines.normalisation if as_float else None
    )
    rendering.run(plan.with_views_together())
    if finished:
        return x if as_float else x.permute(0, 3, 1, 2), None
    return x, torch.from_numpy(plan.table)


def _render_each(
    samples: list[ImageRecord], keys: np.ndarray, groups: np.ndarray, pipelines: Pipelines
) -> list[torch.Tensor]:
    """Each image at its own size, as `_Fused` holds it."""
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


def transformers(
    items: list[Sample],
    ys: list[Any],
    keys: np.ndarray,
    groups: np.ndarray,
    pipelines: Pipelines,
    has_collate: bool,
) -> list[Transformer]:
    """The fused steps run here, on all the images that need them at once."""
    own = [pipelines.each[place] for place in pipelines.of_groups(groups)]
    samples = {}
    for row, (item, y, pipeline) in enumerate(zip(items, ys, own, strict=True)):
        is_whole_row = has_collate and isinstance(item, DictItem)
        label = _rest_of(item, y) if is_whole_row else y
        if pipeline.steps and annotations.moves_with_image(label):
            continue
        if (pipeline.steps or not is_whole_row) and isinstance(
            x := as_kernel_input(item.x), ImageRecord
        ):
            refuse_plain_mask(x, label, pipelines)
            samples[row] = x
    chosen = list(samples)
    images = _render_each([*samples.values()], keys[chosen], groups[chosen], pipelines)
    fused = {
        row: _Fused(image, forms.form_of(samples[row]))
        for row, image in zip(chosen, images, strict=True)
    }
    return [
        Transformer(key, pipeline, pipelines, fused.get(row))
        for row, (key, pipeline) in enumerate(zip(keys.tolist(), own, strict=True))
    ]
