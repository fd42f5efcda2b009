"""Translates torchvision's and timm's transforms into what the kernels run, as far as it can."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from cltoolkit.augment.effects import EFFECTS
from cltoolkit.augment.effects.base import Effect, Form, NotFusedError, require
from cltoolkit.augment.effects.motions import filter_name
from cltoolkit.augment.kernels import geometry
from cltoolkit.augment.transforms import (
    FROM_PIL,
    TIMM_FROM_PIL,
    PixelSteps,
    Transform,
    describe,
    library_name,
    name_of,
    starts_as_tensor,
    steps_of,
)
from cltoolkit.data.user_code.seeding import Generators, generators_of

_FILTERS = {"bilinear": geometry.BILINEAR, "bicubic": geometry.BICUBIC}
_PAD_MODES = {"constant": geometry.CONSTANT, "edge": geometry.EDGE, "reflect": geometry.REFLECT}


@dataclass
class Stage:
    """Crops, flips and at most one resize, which are rendered in one go; and then effects."""

    operations: list[tuple[float, ...]] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)
    cropped: tuple[int, int] | None = None
    padded: bool = False
    resized: bool = False


@dataclass(eq=False)
class Pipeline:
    """One transform: stages for the kernels, and the tail of steps that they cannot run."""

    steps: list[Any]
    stages: list[Stage] = field(default_factory=lambda: [Stage()])  # the last has no effects
    tail: list[Any] = field(default_factory=list)
    reason: str | None = None  # why there is a tail
    # What the fused steps make of the image so far.
    converted: bool = False
    is_float: bool = False
    scale: np.ndarray = field(default_factory=lambda: np.ones(3))
    shift: np.ndarray = field(default_factory=lambda: np.zeros(3))
    erase_value: np.ndarray = field(default_factory=lambda: np.zeros(3))
    channels: int = 1  # 3 if a step has a value for each of three channels
    erased: bool = False
    has_noise: bool = False  # in place of `erase_value`

    @property
    def stage(self) -> Stage:
        return self.stages[-1]

    def begin_stage(self) -> None:
        self.stages.append(Stage())

    @cached_property
    def generators(self) -> Generators:
        """The steps' own, which are seeded for each sample as the global ones are."""
        return generators_of(self.steps)

    @cached_property
    def run_tail(self) -> PixelSteps:
        return PixelSteps(self.tail)

    def __getstate__(self) -> dict[str, Any]:
        # A step's own __getstate__ may make new generators.
        return {name: value for name, value in vars(self).items() if name != "generators"}


def translate(transform: Transform | None) -> Pipeline:
    pipeline = Pipeline(steps_of(transform))
    tone_steps: list[Any] = []  # these commute with all else, so a tail can run them at its start
    for place, step in enumerate(pipeline.steps):
        try:
            _fuse(pipeline, step)
        except NotFusedError as why:
            pipeline.reason = f"{describe(step)} is not fused, as {why}"
            pipeline.tail = tone_steps + pipeline.steps[place:]
            pipeline.has_noise = False
            if pipeline.erased:
                pipeline.stage.operations.pop()
            break
        if library_name(step) in _TONE:
            tone_steps.append(step)
    if not pipeline.converted:
        _to_float(pipeline, scaled=True)
    return pipeline


def _fuse(pipeline: Pipeline, step: Any) -> None:
    name = library_name(step)
    require(name in _TONE or name in _GEOMETRY or name in EFFECTS, "there is no kernel for it")
    if name in _TONE:
        _TONE[name](pipeline, step)
        return
    require(not pipeline.erased, "it follows RandomErasing")
    if name in _GEOMETRY:
        _GEOMETRY[name](pipeline, step)
        return
    effect = EFFECTS[name](step, _form_of(pipeline))
    if len(pipeline.stages) == 1 or pipeline.stage.operations:
        pipeline.stages.append(Stage())
    pipeline.stages[-2].effects.append(effect)


def _form_of(pipeline: Pipeline) -> Form:
    is_unit = (pipeline.scale == 1 / 255).all() and not pipeline.shift.any()
    require(is_unit or not pipeline.is_float, "the image is normalised, or floats up to 255")
    return Form(is_pil=not _is_tensor(pipeline), is_float=pipeline.is_float)


def _is_tensor(pipeline: Pipeline) -> bool:
    """Whether torchvision would hold the image as a tensor by now, and not as a PIL image."""
    takes_pil = any(str(library_name(step)).startswith("timm.") for step in pipeline.steps)
    return pipeline.converted or (starts_as_tensor(pipeline.steps) and not takes_pil)


def _pair(size: Any) -> tuple[int, int]:
    sides = [size] if isinstance(size, int) else list(size)
    return int(sides[0]), int(sides[-1])


def _flip(pipeline: Pipeline, step: Any) -> None:
    code = geometry.MIRROR if name_of(step) == "RandomHorizontalFlip" else geometry.UPEND
    pipeline.stage.operations.append((code, step.p))


def _pad(pipeline: Pipeline, step: Any) -> None:
    sides = [step.padding] if isinstance(step.padding, int) else list(step.padding)
    if name_of(step) == "RandomCrop" and ".v2." in type(step).__module__:
        sides = [sides[0], sides[2], sides[1], sides[3]]  # it keeps left, right, top, bottom
    left, top, right, bottom = sides * (4 // len(sides))
    require(min(sides) >= 0, "its padding is negative")
    require(step.padding_mode in _PAD_MODES, f"it pads in {step.padding_mode} mode")
    require(isinstance(step.fill, int | float), "its fill is not one number")
    if step.padding_mode == "constant":
        require(not pipeline.shift.any(), "it pads after Normalize")
        require(step.fill == 0 or not pipeline.is_float, "it fills a float image")
    if pipeline.stage.cropped or pipeline.stage.padded:
        pipeline.begin_stage()
    pipeline.stage.padded = True
    mode = _PAD_MODES[step.padding_mode]
    pipeline.stage.operations.append((geometry.PAD, top, bottom, left, right, mode, step.fill))


def _random_crop(pipeline: Pipeline, step: Any) -> None:
    require(not step.pad_if_needed, "it has pad_if_needed")
    if step.padding is not None and np.any(step.padding):
        _pad(pipeline, step)
    pipeline.stage.cropped = _pair(step.size)
    pipeline.stage.operations.append((geometry.RANDOM_CROP, *pipeline.stage.cropped))


def _center_crop(pipeline: Pipeline, step: Any) -> None:
    size = _pair(step.size)
    stage = pipeline.stage
    if stage.cropped:
        require(min(np.subtract(stage.cropped, size)) >= 0, "it exceeds the crop before it")
    # It pads small images with zeros, which the kernels can only do to plain pixels.
    may_pad = not (stage.padded or pipeline.shift.any())
    stage.cropped = size
    stage.operations.append((geometry.CENTER_CROP, *size, may_pad))


def _begin_resize(pipeline: Pipeline, step: Any) -> int:
    """Returns its filter."""
    given = step.interpolation
    choices = given if isinstance(given, list | tuple) else [given]
    names = [filter_name(choice) for choice in choices]
    is_known = set(names) <= _FILTERS.keys()
    require(is_known, f"its interpolation is {' or '.join(map(str, names))}")
    is_antialiased = getattr(step, "antialias", True) is True or not _is_tensor(pipeline)
    require(is_antialiased, "it is not antialiased")
    if pipeline.stage.resized or pipeline.stage.padded:
        pipeline.begin_stage()
    pipeline.stage.resized = True
    pipeline.stage.cropped = None
    return _FILTERS[names[0]] if len(set(names)) == 1 else geometry.EITHER_FILTER


def _resize(pipeline: Pipeline, step: Any) -> None:
    require(step.size is not None and step.max_size is None, "it has max_size")
    shorter_side = isinstance(step.size, int) or len(step.size) == 1
    code = geometry.RESIZE_SHORTER if shorter_side else geometry.RESIZE
    kind = _begin_resize(pipeline, step)
    pipeline.stage.operations.append((code, *_pair(step.size), kind))


def _random_resized_crop(pipeline: Pipeline, step: Any) -> None:
    kind = _begin_resize(pipeline, step)
    size = _pair(step.size)
    pipeline.stage.operations.append((geometry.RESIZED_CROP, *size, kind, *step.scale, *step.ratio))


def _to_float(pipeline: Pipeline, scaled: bool) -> None:
    if scaled and not pipeline.is_float:
        pipeline.scale = pipeline.scale / 255
    pipeline.is_float = True


def _convert(pipeline: Pipeline, step: Any) -> None:
    name = library_name(step)
    if name in ("ToDtype", "ConvertImageDtype"):
        scaled = getattr(step, "scale", True)
        if step.dtype is not torch.uint8 or pipeline.is_float:
            require(step.dtype is torch.float32, "it does not give float32")
            _to_float(pipeline, scaled)
    elif name in ("ToTensor", "timm.MaybeToTensor") and not pipeline.converted:
        _to_float(pipeline, scaled=True)
    pipeline.converted = True


def _to_pil(pipeline: Pipeline, step: Any) -> None:
    require(not pipeline.is_float and step.mode is None, "it converts the pixels")
    pipeline.converted = False


def _per_channel(pipeline: Pipeline, values: Any) -> np.ndarray:
    array = np.asarray(values, float).reshape(-1)
    require(len(array) in (1, 3), "its values are not for 1 or 3 channels")
    pipeline.channels = max(pipeline.channels, len(array))
    return np.broadcast_to(array, 3)


def _normalize(pipeline: Pipeline, step: Any) -> None:
    require(pipeline.is_float, "the image is not float yet")
    require(not pipeline.has_noise, "it follows erasing with noise")
    mean = _per_channel(pipeline, step.mean)
    deviation = _per_channel(pipeline, step.std)
    require(deviation.all().item(), "its std is 0")
    pipeline.scale = pipeline.scale / deviation
    pipeline.shift = (pipeline.shift - mean) / deviation
    pipeline.erase_value = (pipeline.erase_value - mean) / deviation


def _erase(pipeline: Pipeline, step: Any) -> None:
    is_noise = step.value is None or isinstance(step.value, str)
    _add_erasing(pipeline, None if is_noise else step.value, step.p, *step.scale, *step.ratio)


def _erase_as_timm(pipeline: Pipeline, step: Any) -> None:
    require(step.min_count == step.max_count == 1, "it erases several rectangles")
    require(not step.rand_color, "it fills with one random colour")
    ranges = step.min_area, step.max_area, *map(math.exp, step.log_aspect_ratio)
    _add_erasing(pipeline, None if step.per_pixel else 0, step.probability, *ranges)


def _add_erasing(pipeline: Pipeline, value: Any, probability: float, *ranges: float) -> None:
    """A `value` of None is noise. `ranges` are those of the area's share, and of the ratio."""
    require(pipeline.is_float and not pipeline.erased, "it erases uint8 pixels, or twice")
    pipeline.erase_value = _per_channel(pipeline, 0 if value is None else value)
    pipeline.erased = True
    pipeline.has_noise = value is None
    pipeline.stage.operations.append((geometry.ERASE, probability, 0, 0, *ranges))


_Fuser = Callable[[Pipeline, Any], None]
_GEOMETRY: dict[str | None, _Fuser] = {
    "RandomHorizontalFlip": _flip,
    "RandomVerticalFlip": _flip,
    "Pad": _pad,
    "RandomCrop": _random_crop,
    "CenterCrop": _center_crop,
    "Resize": _resize,
    "RandomResizedCrop": _random_resized_crop,
    "timm.RandomResizedCropAndInterpolation": _random_resized_crop,
}
_TONE: dict[str | None, _Fuser] = {
    **dict.fromkeys([*FROM_PIL, *TIMM_FROM_PIL, "ToDtype", "ConvertImageDtype"], _convert),
    **dict.fromkeys(["ToPureTensor", "Identity"], lambda pipeline, step: None),
    "ToPILImage": _to_pil,
    "Normalize": _normalize,
    "RandomErasing": _erase,
    "timm.RandomErasing": _erase_as_timm,
}
