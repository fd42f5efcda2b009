"""torchvision's steps that move an image inside its frame."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cltoolkit.augment.effects.base import Draws, Effect, Form, require
from cltoolkit.augment.kernels import warp
from cltoolkit.augment.kernels.calls import calls_of
from cltoolkit.augment.kernels.warp import Motion

_KERNELS = {"nearest": warp.nearest, "bilinear": warp.bilinear, "bicubic": warp.bicubic}
_PILLOW_FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic"}


def filter_name(interpolation: Any) -> str:
    """Of torchvision's enum, its name, or Pillow's number."""
    name = getattr(interpolation, "value", interpolation)
    return _PILLOW_FILTERS.get(name, name)


class Resampler(NamedTuple):
    """How a moved image is sampled, and what shows where it has left."""

    filter: str
    edge: int
    fill: tuple[float, ...]  # for each of three channels

    @classmethod
    def of(cls, interpolation: Any, fill: Any, form: Form) -> "Resampler":
        name = filter_name(interpolation)
        is_known = name in _KERNELS and (form.is_pil or name != "bicubic")
        require(is_known, f"its interpolation is {name}")
        require(not isinstance(fill, dict), "its fill is a dict")
        levels = np.ravel(0 if fill is None else fill) * form.levels_per_unit
        require(len(levels) in (1, 3), "its fill is not for 1 or 3 channels")
        require(levels.min() >= 0 and levels.max() <= 255, "its fill is outside the image's range")
        edge = warp.FADED if fill is None else warp.FADED_TO_FILL
        if form.is_pil:
            edge = warp.CUT
            levels = np.trunc(levels)
        return cls(name, edge, tuple(np.broadcast_to(levels, 3).tolist()))

    def calls(self, motion: Motion, count: int) -> np.ndarray:
        return calls_of(_KERNELS[self.filter], count, *motion, self.edge, *self.fill)


def about_middle(draws: Draws, **fields: warp.Numbers) -> Motion:
    return Motion(draws.widths / 2, draws.heights / 2, **fields)


class _Ranges(NamedTuple):
    """What a motion is drawn from."""

    center: Sequence[float] | None
    angle: Sequence[float]
    shift: Sequence[float] = (0, 0)  # the most, as shares of the width and the height
    scale: Sequence[float] = (1, 1)
    shear_x: Sequence[float] = (0, 0)
    shear_y: Sequence[float] = (0, 0)


def random_rotation(step: Any, form: Form) -> Effect:
    require(not step.expand, "it has expand")
    clockwise = [-angle for angle in step.degrees]
    painter = Resampler.of(step.interpolation, step.fill, form)
    return partial(_move, _Ranges(step.center, clockwise), painter)


def random_affine(step: Any, form: Form) -> Effect:
    shears = [*(step.shear or ()), 0, 0, 0, 0]
    ranges = _Ranges(
        center=step.center,
        angle=step.degrees,
        shift=step.translate or (0, 0),
        scale=step.scale or (1, 1),
        shear_x=shears[:2],
        shear_y=shears[2:4],
    )
    return partial(_move, ranges, Resampler.of(step.interpolation, step.fill, form))


def _move(ranges: _Ranges, painter: Resampler, draws: Draws) -> list[np.ndarray]:
    motion = about_middle(
        draws,
        angle=draws.uniform(*ranges.angle),
        shift_x=np.round(draws.uniform(-1, 1) * ranges.shift[0] * draws.widths),
        shift_y=np.round(draws.uniform(-1, 1) * ranges.shift[1] * draws.heights),
        scale=draws.uniform(*ranges.scale),
        shear_x=draws.uniform(*ranges.shear_x),
        shear_y=draws.uniform(*ranges.shear_y),
    )
    if ranges.center is not None:
        motion = motion._replace(center_x=ranges.center[0], center_y=ranges.center[1])
    return [painter.calls(motion, len(draws))]
