"""The steps of a transform that change pixels, and leave the image's size as it is.

Each is a function of (step, form). It refuses what the kernels cannot do with the same meaning, and
returns an `Effect`. To fuse another step, write such a function and list it here.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from cltoolkit.augment.effects import choices, motions, photometric, policies, timm_policies
from cltoolkit.augment.effects.base import Effect, Form, NotFusedError
from cltoolkit.augment.transforms import describe, library_name, steps_of


def effect_of(step: Any, form: Form) -> Effect:
    """Of one step, or of a `Compose` of them."""
    effects = []
    for part in steps_of(step):
        if library_name(part) not in EFFECTS:
            raise NotFusedError(f"it holds {describe(part)}")
        effects.append(EFFECTS[library_name(part)](part, form))
    return partial(choices.in_turn, effects)


EFFECTS: dict[str | None, Callable[[Any, Form], Effect]] = {
    "ColorJitter": photometric.color_jitter,
    "GaussianBlur": photometric.gaussian_blur,
    "RandomAdjustSharpness": photometric.adjust_sharpness,
    "RandomAutocontrast": photometric.autocontrast,
    "RandomEqualize": photometric.equalize,
    "RandomGrayscale": photometric.grayscale,
    "RandomInvert": photometric.invert,
    "RandomPosterize": photometric.posterize,
    "RandomSolarize": photometric.solarize,
    "RandomAffine": motions.random_affine,
    "RandomRotation": motions.random_rotation,
    "AutoAugment": policies.auto_augment,
    "RandAugment": policies.rand_augment,
    "TrivialAugmentWide": policies.trivial_augment,
    "timm.RandAugment": timm_policies.rand_augment,
    "RandomApply": partial(choices.random_apply, effect_of),
    "RandomChoice": partial(choices.random_choice, effect_of),
}
