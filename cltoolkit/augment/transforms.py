"""Reading and running users' torchvision transforms, v1 or v2."""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image

from cltoolkit.base.errors import InputError
from cltoolkit.data import digests
from cltoolkit.data.dataset import Dataset
from cltoolkit.data.images import forms
from cltoolkit.data.images.decoding import ImageFile, pixels_of
from cltoolkit.data.images.forms import Form, as_tensor
from cltoolkit.data.images.records import ImageRecord
from cltoolkit.data.user_code import isolation
from cltoolkit.data.user_code.samples import require_input, with_record
from cltoolkit.data.user_code.seeding import draws_in, generators_of, seeded

Value = TypeVar("Value")
Transform = Callable[[Any], Any]
Transforms = Transform | Sequence[Transform | None] | None  # a list has one for each group

FROM_PIL = {"ToTensor", "PILToTensor", "ToImage"}
TIMM_FROM_PIL = {"timm.MaybeToTensor", "timm.MaybePILToTensor"}  # they pass a tensor by, unscaled
_TENSORS_ONLY = {"ToDtype", "ConvertImageDtype", "Normalize", "ToPILImage", "RandomErasing"}
CONVERSIONS = FROM_PIL | _TENSORS_ONLY
_FIXED = FROM_PIL | (_TENSORS_ONLY - {"RandomErasing"})
_FIXED |= {"Resize", "CenterCrop", "Pad", "Grayscale", "RGB", "ToPureTensor", "Identity"}
# Augmentations that keep an image's size and type, so that evaluation can leave them out.
_OPTIONAL = {
    *("RandomHorizontalFlip", "RandomVerticalFlip", "RandomRotation", "RandomAffine"),
    *("RandomPerspective", "ElasticTransform", "RandomErasing", "ColorJitter", "RandomGrayscale"),
    *("GaussianBlur", "GaussianNoise", "RandomInvert", "RandomPosterize", "RandomSolarize"),
    *("RandomAdjustSharpness", "RandomAutocontrast", "RandomEqualize", "RandomPhotometricDistort"),
    *("RandomChannelPermutation", "JPEG", "RandomApply"),
    *("RandAugment", "AutoAugment", "TrivialAugmentWide", "AugMix"),
}
# Those among them whose parameters may leave nothing to chance, with the attributes that hold their
# ranges, and the value in each that changes nothing.
_RANGES: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("RandomHorizontalFlip", "RandomVerticalFlip", "RandomGrayscale")},
    **{name: {} for name in ("RandomInvert", "RandomPosterize", "RandomSolarize")},
    **{name: {} for name in ("RandomAdjustSharpness", "RandomAutocontrast", "RandomEqualize")},
    "RandomRotation": {"degrees": 0},
    "RandomAffine": {"degrees": 0, "scale": 1},
    "ColorJitter": {"brightness": 1, "contrast": 1, "saturation": 1, "hue": 0},
    "GaussianBlur": {"sigma": None},
    "JPEG": {"quality": None},
}
_MOVES = re.compile("Flip|Crop|Pad|Rotation|Affine|Perspective|Elastic|Aug|Zoom|Mix")
CENTER_CROP_SHARE = 0.875  # 224 of 256
_TRIALS = 8  # runs of a transform, to see what it does only at times


def name_of(step: Any) -> str | None:
    """The class name of a stock torchvision step. A subclass may do anything, so has none."""
    return type(step).__name__ if type(step).__module__.startswith("torchvision.") else None


def library_name(step: Any) -> str | None:
    """As `name_of`, and for a step of timm's, "timm." and its class name."""
    if type(step).__module__.startswith("timm.data."):
        return f"timm.{type(step).__name__}"
    return name_of(step)


def has_own_code(steps: Sequence[Any]) -> bool:
    """Whether any step, or one inside it, is neither torchvision's nor timm's."""
    return any(
        library_name(step) in (None, "Lambda") or has_own_code(getattr(step, "transforms", ()))
        for step in steps
    )


def steps_of(transform: Transform | None) -> list[Any]:
    """The steps of `transform`, with nested `Compose` and `Sequential` laid flat."""
    if transform is None:
        return []
    if name_of(transform) == "Compose" or type(transform) is torch.nn.Sequential:
        inner: Any = getattr(transform, "transforms", transform)
        return [step for part in inner for step in steps_of(part)]
    if not callable(transform):
        raise InputError(f"The transform {transform!r} is not callable. Pass a torchvision one.")
    if isinstance(transform, type) and transform.__module__.startswith("torchvision."):
        name = transform.__name__
        raise InputError(f"The transform {name} is a class. Make one of it, as in {name}().")
    if type(transform).__module__.startswith("albumentations."):
        raise InputError(
            "An Albumentations transform takes its image by name, as an array. Wrap it: "
            'lambda image: transform(image=numpy.asarray(image))["image"].'
        )
    return [transform]


def _first_conversion(steps: Sequence[Any]) -> str | None:
    conversions = CONVERSIONS | TIMM_FROM_PIL
    return next((name for name in map(library_name, steps) if name in conversions), None)


def starts_as_tensor(steps: Sequence[Any]) -> bool:
    """Whether the first conversion takes a tensor, and leaves it one."""
    return _first_conversion(steps) in _TENSORS_ONLY - {"ToPILImage"}


def is_fixed(transform: Transform | None) -> bool:
    """Whether it is sure to do the same to an image each time."""
    return all(name_of(step) in _FIXED or _is_constant(step) for step in steps_of(transform))


def moves_pixels(step: Any) -> bool:
    """Whether a stock step may take a pixel to another place. A plain resize keeps the layout."""
    name = library_name(step)
    if name in ("RandomApply", "RandomChoice", "RandomOrder", "Compose"):
        return any(map(moves_pixels, step.transforms))
    return name is not None and bool(_MOVES.search(name))


def run(steps: Sequence[Any], x: Any) -> Any:
    for step in steps:
        x = step(x)
    return x


def tried(steps: Sequence[Any], trial: Callable[[], Value]) -> Value:
    """Return the result of a trial of `steps`, which leaves no trace in steps of the user's own."""
    return isolation.call(trial) if has_own_code(steps) else trial()


class PixelSteps:
    """Runs steps on uint8 [height, width, channels], in a form that they take.

    If they never convert the image, the result is in [0, 1].
    """

    def __init__(self, steps: Sequence[Any]) -> None:
        self.steps = steps
        self._conversion = _first_conversion(steps)
        self._chosen: dict[Form | None, Form] = {}

    def __call__(self, pixels: np.ndarray, given: Form | None) -> Any:
        """`given` is the form in which the user's dataset gave the image."""
        return as_tensor(run(self.steps, self.form_for(pixels, given)(pixels)))

    def form_for(self, pixels: np.ndarray, given: Form | None) -> Form:
        """Once, not for each sample: a second try after a failure would favour other draws."""
        if given not in self._chosen:
            self._chosen[given] = tried(self.steps, partial(self._choose, pixels, given))
        return self._chosen[given]

    def _choose(self, pixels: np.ndarray, given: Form | None) -> Form:
        usual = forms.tensor if self._conversion in _TENSORS_ONLY else forms.pil
        first = given if given and self._depends_on_form(pixels, given) else usual
        for form in dict.fromkeys([first, usual, forms.pil, forms.tensor, forms.array]):
            if not any(self._failures(pixels, form)):
                return form
        return given or usual  # whose error the user should see

    def _depends_on_form(self, pixels: np.ndarray, given: Form) -> bool:
        """Whether code of the user's must see the image as the dataset gave it."""
        if all(name_of(step) not in (None, "Lambda") for step in self.steps):
            return False  # torchvision's steps do the same to any form they take
        starts_with_stock = name_of(self.steps[0]) not in (None, "Lambda", *CONVERSIONS)
        if starts_with_stock and given in (forms.array, forms.plane):  # it would pass an array by
            return False
        if self._conversion is not None or any(self._failures(pixels, forms.pil)):
            return True
        with seeded(0, generators_of(self.steps)):  # a PIL image at the end is ours to convert
            return not isinstance(run(self.steps, forms.pil(pixels)), Image.Image)

    def _failures(self, pixels: np.ndarray, form: Form) -> Iterator[bool]:
        own = generators_of(self.steps)
        for key in range(_TRIALS):
            try:
                with seeded(key, own):
                    run(self.steps, form(pixels))
            except Exception:  # if every form fails, the user sees the error at the first batch
                yield True
            else:
                yield False


def without_augmentation(transform: Transform | None, examples: Dataset | None) -> Transform | None:
    """The transform for test images that goes with `transform`, where that is plain."""
    steps = steps_of(transform)
    if not steps:
        return None
    from torchvision.transforms import v2

    kept: list[Any] = []
    for step in _without_certain_wrappers(steps):
        name = name_of(step)
        if _is_constant(step):
            kept.append(step)
        elif name == "RandomResizedCrop":
            side = round(max(step.size) / CENTER_CROP_SHARE)
            kept += [v2.Resize(side, step.interpolation), v2.CenterCrop(step.size)]
        elif name == "RandomCrop":
            kept.append(v2.CenterCrop(step.size))
        elif name not in _OPTIONAL:
            kept.append(step)
        elif _never_gives_the_plain_image(step):
            raise InputError(
                f"The transform's step {name} never leaves an image as it is, so test images "
                "without it would be unlike all training images. Pass eval_transform."
            )
    varying = [step for step in kept if not _is_constant(step)]
    unknown = [step for step in varying if name_of(step) not in _FIXED]
    if unknown and (not examples or _draws_at_random(varying, examples)):
        raise InputError(
            f"The transform's step {describe(unknown[0])} may be random, and test images are "
            "never augmented. Pass eval_transform."
        )
    if kept == steps:
        return transform
    return v2.Compose(kept) if kept else None


def _without_certain_wrappers(steps: Sequence[Any]) -> Iterator[Any]:
    for step in steps:
        if name_of(step) == "RandomApply" and step.p == 1:
            inner = [part for transform in step.transforms for part in steps_of(transform)]
            yield from _without_certain_wrappers(inner)
        else:
            yield step


def _ranges_of(step: Any) -> list[tuple[Any, float]] | None:
    """For a step that always acts: each range that it draws from, and the value with no effect."""
    name = name_of(step) or ""
    if name not in _RANGES or getattr(step, "p", 1) != 1:
        return None
    found = ((getattr(step, key), neutral) for key, neutral in _RANGES[name].items())
    ranges = [(given, neutral) for given, neutral in found if given is not None]
    if name == "RandomAffine":
        shear = step.shear or []
        ranges += [(shear[first : first + 2], 0) for first in range(0, len(shear), 2)]
        ranges += [((-share, share), 0) for share in step.translate or ()]
    return ranges


def _is_constant(step: Any) -> bool:
    """Whether a step of a random kind does the same to every image, as a flip with p=1 does."""
    ranges = _ranges_of(step)
    if ranges is None or (name_of(step) == "ColorJitter" and len(ranges) > 1):  # in random order
        return False
    return all(least == most for (least, most), _ in ranges)


def _never_gives_the_plain_image(step: Any) -> bool:
    """As a rotation by 80 to 100 degrees."""
    ranges = _ranges_of(step) or []
    return any(n is not None and not least <= n <= most for (least, most), n in ranges)


def describe(step: Any) -> str:
    return getattr(step, "__name__", type(step).__name__)


def run_on_first(steps: Sequence[Any], examples: Dataset) -> Any:
    """Return an example after `steps`. This leaves them, and the generators, as they were."""
    run_once = _runner(steps, examples)
    with seeded(0, generators_of(steps)):
        return tried(steps, run_once)


def _runner(steps: Sequence[Any], examples: Dataset) -> Callable[[], Any]:
    """Return a function that runs `steps` on one of `examples`."""
    sample = with_record(require_input(examples.example_sample()))
    if isinstance(sample.x, ImageFile | ImageRecord):
        return partial(PixelSteps(steps), pixels_of(sample.x), sample.form)
    return lambda: as_tensor(run(steps, copy.deepcopy(sample.x)))  # a step may work in place


def _draws_at_random(steps: list[Any], examples: Dataset) -> bool:
    run_once = _runner(steps, examples)
    own = generators_of(steps)

    def trial() -> bool:
        with seeded(0, own):
            run_once()  # which chooses the image's form
            results = [draws_in(run_once, key, own) for key in range(_TRIALS)]
        differs = len({digests.of_value(result) for result, _ in results}) > 1
        return differs or any(has_drawn for _, has_drawn in results)

    return tried(steps, trial)
